# @package _global_
# One prompt with four demonstrations: prompt_raw is without calibration, prompt_initial with it.
baseline: k_shot
prompts: {count: 1, shots: 4}
label_model: {calibration: content_free}
schedule: {rounds: 0}
