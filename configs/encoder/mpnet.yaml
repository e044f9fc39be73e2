_target_: cotrain.EncoderView
_defaults_: cotrain.views.encoder.settings.EncoderSettings
