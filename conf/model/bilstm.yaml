defaults:
  - bilstm_mini
