# Keys, types and defaults come from src/bertmill/config/schema.py; docs/configuration.md documents them.
defaults:
  - schema
  - corpus: null
  - vocab: wordpiece
  - objective: mlm_nsp
  - model: bert_base
  - task: classify
  - cluster: gpu
  - _self_
  - pipeline@_global_: null
