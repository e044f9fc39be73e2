# @package _global_
# One round, on all of the initial prompt model's labels.
defaults:
  - override /schedule: constant

baseline: distillation
schedule: {rounds: 1, initial: 1.0}
selection: {prompt_vote: 0.0, encoder_vote: 0.0}
