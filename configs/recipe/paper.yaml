# @package _global_
# The paper's text, and the released code where the text could not be checked.
defaults:
  - shared/plain
  - shared/published
  - override /schedule: linear
  - override /selector@selection.label_model: confidence

recipe: paper
selection: {validation: 0.1, redraw: false}
