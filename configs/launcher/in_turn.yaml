# @package _global_
# Runs a sweep's jobs sequentially, in one process.
