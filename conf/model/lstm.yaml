defaults:
  - lstm_mini
