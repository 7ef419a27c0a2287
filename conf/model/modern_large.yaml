defaults:
  - override /objective@_global_.objective: mlm
  - _self_

name: modern_large
kind: modernbert
layers: 28
hidden_size: 1024
heads: 16
feed_forward_size: 2624
max_positions: 8192
dropout: 0.0
default_lr: 3e-4
