# @package _global_
adapter:
  train:
    optimizer:
      _target_: transformers.optimization.Adafactor
      lr: 0.003
      relative_step: false
      scale_parameter: true
    batch_size: 8
    min_steps: 1000
    max_steps: 1000
    warmup: 0.06
    clip: 1.0
    balance: 0.0
    keep_best: false
encoder:
  train: {keep_best: false}
