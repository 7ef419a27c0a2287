# A recipe for one to eight GPUs. Set a budget, such as train.hours=4. docs/recipes.md has the supporting measurements.
defaults:
  - override /model: modern_base
  - _self_

model:
  default_lr: 1e-3
objective:
  mask_rate: 0.3
  final_mask_rate: 0.15
optim:
  name: muon
train:
  batch_size: 256
