# @package _global_
defaults:
  - override /prompts: agnews
dataset:
  name: agnews
  limit: 6000  # of the hub's 120,000 rows
  text: [text]
  labels: [Business, Sci/Tech, Sports, World]
  hub:
    id: fancyzhx/ag_news
    revision: "eb185aade064a813bc0b7f42de02595523103ca4"
