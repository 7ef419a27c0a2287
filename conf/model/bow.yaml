defaults:
  - override /objective@_global_.objective: mlm
  - _self_

name: bow
kind: bow
layers: 1
hidden_size: 256
max_positions: 32768
dropout: 0.0
default_lr: 3e-3
