# @package _global_
defaults: [authors_full_ia3]
