# bert_vs_lstm at the size of bert_mini, for GPUs. Its learning rates have not been tuned.
model:
  init: neighbours
train:
  steps: 20000
  batch_size: 128
task:
  seeds: 3
each:
  - model=bert_mini
  - model=bert_mini task.init=random
  - model=bilstm_mini
  - model=bilstm_mini task.init=random
  - model=lstm_mini
  - model=lstm_mini task.init=random
  - model=rnn_mini
  - model=rnn_mini task.init=random
  - model=bow task.init=random
