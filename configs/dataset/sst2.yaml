# @package _global_
defaults:
  - override /prompts: sst2
dataset:
  name: sst2
  limit: null
  text: [text]
  labels: [negative, positive]
  hub:
    id: SetFit/sst2
    revision: "00ea8ccb7a54b4e3780a3e51aa3f80361ff849c0"
    label: label_text
