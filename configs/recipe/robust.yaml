# @package _global_
defaults:
  - shared/plain

recipe: robust
