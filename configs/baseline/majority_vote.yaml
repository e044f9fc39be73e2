# @package _global_
# The calibrated prompts' majority vote, in the row prompt_initial.
baseline: majority_vote
label_model: {_target_: cotrain.MajorityVoteView}
schedule: {rounds: 0}
