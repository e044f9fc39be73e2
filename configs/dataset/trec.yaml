# @package _global_
defaults:
  - override /prompts: trec
dataset:
  name: trec
  limit: null
  text: [text]
  labels: [description, entity, abbreviation, human, number, location]
  hub:
    id: SetFit/TREC-QC
    revision: "0a34640b3cac3affef6f0abdfb81e3d0ecffcf92"
    label: label_coarse_original
    classes: {DESC: description, ENTY: entity, ABBR: abbreviation, HUM: human, NUM: number, LOC: location}
