# @package _global_
defaults:
  - override /prompts: cb
  - override /encoder: nli_deberta_base
dataset:
  name: cb
  limit: null
  text: [premise, hypothesis]
  labels: [entailment, contradiction, neutral]
  hub:
    id: aps/super_glue
    config: cb
    test: validation  # the test split's labels are withheld
