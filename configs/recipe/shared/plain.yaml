# @package _global_
# Plain co-training: every prompt on every row of the pool, and the encoder of the rounds is delivered.
sampler: null
students: null
verify_rounds: false
pool_labels: classifier
prompts: {related_share: 0.25}
