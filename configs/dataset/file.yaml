# @package _global_
# A local file (dataset.path) or hub dataset (dataset.hub.id).
dataset:
  name: file
