# A recipe for a small compute budget, for any modern_* size. docs/recipes.md has the supporting measurements.
defaults:
  - override /model: modern_mini
  - _self_

model:
  window: 3
objective:
  mask_rate: 0.3
  final_mask_rate: 0.15
