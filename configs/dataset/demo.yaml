# @package _global_
# Support messages to an invented shop, model-written and model-labelled. They ship in the package.
dataset:
  name: demo
  limit: null
  text: [text]
  labels: [billing, delivery, technical problem, account, feedback]
  question: What is this customer's message about?
