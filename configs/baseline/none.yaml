# @package _global_
# No baseline: co-training.
baseline: none
