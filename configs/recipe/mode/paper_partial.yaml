# @package _global_
defaults: [authors_partial]
