# @package _global_
# Snorkel's label model over the calibrated prompts' votes, in the row prompt_initial. Needs the extra `snorkel`.
baseline: snorkel
label_model:
  _target_: cotrain.SnorkelView
  _defaults_: cotrain.views.settings.SnorkelSettings
schedule: {rounds: 0}
