name: bert_large
layers: 24
hidden_size: 1024
heads: 16
feed_forward_size: 4096
dropout: 0.1
default_lr: 1e-4
