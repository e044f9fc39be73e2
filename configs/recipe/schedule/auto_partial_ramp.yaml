# @package _global_
# A strongly biased teacher needs more rounds to converge.
schedule: {rounds: 8, final: 0.9}
