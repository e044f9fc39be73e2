# @package _global_
defaults: [authors_partial_cb]
