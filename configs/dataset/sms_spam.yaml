# @package _global_
defaults:
  - override /prompts: sms_spam
dataset:
  name: sms_spam
  limit: null
  text: [text]
  labels: [ham, spam]
  hub:
    id: ucirvine/sms_spam
    revision: "cae486f927c250fe1d4a5b55f11357964ed1646c"
    columns: {text: sms}
    holdout: 0.2  # it has no test split
