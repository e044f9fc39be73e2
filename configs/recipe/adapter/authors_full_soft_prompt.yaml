# @package _global_
adapter:
  train:
    optimizer:
      _target_: transformers.optimization.Adafactor
      lr: 0.3
      weight_decay: 1.0e-5
      relative_step: false
      scale_parameter: false
    batch_size: 32
    min_steps: 30000
    max_steps: 30000
    warmup: 0
    clip: null
    balance: 0.0
    check_every: null
