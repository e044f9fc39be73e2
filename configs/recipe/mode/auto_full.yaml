# @package _global_
defaults: [robust_full]
