defaults:
  - override /objective@_global_.objective: mlm
  - _self_

name: modern_base
kind: modernbert
layers: 22
hidden_size: 768
heads: 12
feed_forward_size: 1152
max_positions: 8192
dropout: 0.0
default_lr: 5e-4
