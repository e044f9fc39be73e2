# @package _global_
defaults:
  - override /prompts: boolq
  - override /encoder: nli_deberta_base
dataset:
  name: boolq
  limit: null
  text: [passage, question]
  labels: ["False", "True"]
  hub:
    id: aps/super_glue
    revision: "3de24cf8022e94f4ee4b9d55a6f539891524d646"
    config: boolq
    test: validation  # the test split's labels are withheld
