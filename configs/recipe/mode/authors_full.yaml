# @package _global_
lm: {max_tokens: 256, any_case: false, length_normalise: true}
adapter: {calibration: none}
