defaults:
  - rnn_mini
