name: bert_small
layers: 4
hidden_size: 512
heads: 8
feed_forward_size: 2048
dropout: 0.0
default_lr: 5e-4
