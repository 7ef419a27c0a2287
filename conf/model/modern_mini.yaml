defaults:
  - override /objective@_global_.objective: mlm
  - _self_

name: modern_mini
kind: modernbert
layers: 4
hidden_size: 256
heads: 4
feed_forward_size: 384
max_positions: 8192
dropout: 0.0
default_lr: 2e-3
