# @package _global_
defaults:
  - override /prompts: rte
  - override /encoder: nli_deberta_base
  - override /schedule: nli_ramp
dataset:
  name: rte
  limit: null
  text: [premise, hypothesis]
  labels: [entailment, not_entailment]
  hub:
    id: aps/super_glue
    revision: "3de24cf8022e94f4ee4b9d55a6f539891524d646"
    config: rte
    test: validation  # the test split's labels are withheld
