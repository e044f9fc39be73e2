# All layers train. Set encoder.model to fine-tune another encoder.
_target_: cotrain.FineTunedEncoderView
_defaults_: cotrain.views.encoder.settings.FineTunedEncoderSettings
