# @package _global_
prompts: {count: 4, shots: 1}
