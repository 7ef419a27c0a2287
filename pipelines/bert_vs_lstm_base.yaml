# bert_vs_lstm at the size of bert_base, for GPUs. Its learning rates have not been tuned.
model:
  init: neighbours
train:
  steps: 100000
  batch_size: 256
task:
  seeds: 3
each:
  - model=bert_base
  - model=bert_base task.init=random
  - model=bilstm_base
  - model=bilstm_base task.init=random
  - model=lstm_base
  - model=lstm_base task.init=random
  - model=rnn_base
  - model=rnn_base task.init=random
  - model=bow task.init=random
