# @package _global_
# The prompts provide only the initial labels. The encoder then trains on its own pseudo-labels, twice a round.
baseline: self_training
label_model: {_target_: cotrain.SelfTrainingView}
selection: {prompt_vote: 0.0}
