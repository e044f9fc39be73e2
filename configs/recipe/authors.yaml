# @package _global_
# The authors' released code.
defaults:
  - shared/plain
  - shared/published
  - override /schedule: linear
  - override /selector@selection.label_model: cut_statistic

recipe: authors
selection: {validation: 0.2, redraw: true}
