# @package _global_
selection: {validation: 0.1, prompt_vote: 0.0}
