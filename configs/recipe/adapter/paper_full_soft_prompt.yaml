# @package _global_
defaults: [authors_full_soft_prompt]
