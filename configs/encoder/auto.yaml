# @package _global_
# MPNet is co-trained. If the rounds are not used, it is compared with the students on the teacher's labels.
# Text that is not English gets a multilingual model.
encoder:
  _target_: cotrain.EncoderView
  _defaults_: cotrain.views.encoder.settings.EncoderSettings
students:
  fine_tuned:
    _target_: cotrain.FineTunedEncoderView
    _defaults_: cotrain.views.encoder.settings.FineTunedEncoderSettings
  ngram:
    _target_: cotrain.NgramView
    _defaults_: cotrain.views.ngram.settings.NgramSettings
