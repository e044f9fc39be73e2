# @package _global_
# Adds the rows ceiling_prompt_model and ceiling_encoder: each model trained on the pool's gold labels.
baseline: ceiling
