# @package _global_
# What recipe=authors and recipe=paper share: the hyperparameters of the released code.
guard: false

selection:
  prompt_vote: 0.0
  encoder_vote: 0.0
  label_model: {by_class: false}
  adapter: {by_class: false}
  encoder: {by_class: false}

label_model:
  activation: sigmoid
  calibration: content_free
  anchor: 0.0
  train:
    optimizer: {lr: 0.1, weight_decay: 0.005}
    batch_size: 64
    epochs: 40
    min_steps: 0
    max_steps: null
    decay: false
    balance: 0.0
    keep_best: true

encoder:
  pooling: head
  trained_layers: 1
  max_tokens: 128
  keep_nli_head: false
  new_head_lr: null
  name_start: 0.0
  train:
    optimizer: {lr: 1.0e-5, weight_decay: 0.01}
    batch_size: 32
    epochs: 20
    min_steps: 0
    max_steps: null
    warmup: 500
    balance: 0.0
    keep_best: true
