# @package _global_
defaults:
  - override /schedule: short_ramp

mode: full
