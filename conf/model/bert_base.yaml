name: bert_base
layers: 12
hidden_size: 768
heads: 12
feed_forward_size: 3072
dropout: 0.1
default_lr: 2e-4
