name: bert_tiny
layers: 2
hidden_size: 128
heads: 2
feed_forward_size: 512
dropout: 0.0
default_lr: 3e-3
