# @package _global_
encoder:
  train: {epochs: 100}
