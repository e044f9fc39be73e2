# @package _global_
# Co-training with randomly sampled confident sets.
defaults:
  - override /selector@selection.label_model: random
  - override /selector@selection.adapter: random
  - override /selector@selection.encoder: random

baseline: random_selection
