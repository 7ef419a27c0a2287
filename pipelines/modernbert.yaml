# The schedule of ModernBERT-base (Warner et al., 2024). docs/schedules.md lists where bertmill differs.
# To scale it down, set a budget and a batch size for each length, as in
#   train.tokens=2e10 train.batch_size=512 phases.extension.batch_size=64
defaults:
  - override /model: modern_base
  - _self_

model:
  init: normal
examples:
  seq_len: 1024
objective:
  mask_rate: 0.3
optim:
  lr: 8e-4
  warmup_steps: 640
  schedule: constant
train:
  tokens: 2e12
  batch_size: 4608
  log_every: 100
  eval_every: 5000
  eval_examples: 4096
phases:
  - name: ramp
    share: 0.025
    initial_batch_share: 0.1667
    rope_theta: 10000
  - name: stable
  - name: extension
    share: 0.125
    seq_len: 8192
    batch_size: 576
    rope_theta: 160000
    lr: 3e-4
  # Give this phase its data mix, with more weight on your best sources: phases.decay.weights=[1,3]
  - name: decay
    share: 0.025
    schedule: wsd
    decay_fraction: 1
