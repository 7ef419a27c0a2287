name: bert_mini
layers: 4
hidden_size: 256
heads: 4
feed_forward_size: 1024
dropout: 0.0
default_lr: 1e-3
