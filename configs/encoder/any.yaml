# Any Hugging Face encoder, by hub name or directory.
_target_: cotrain.EncoderView
_defaults_: cotrain.views.encoder.settings.EncoderSettings
model: ???
