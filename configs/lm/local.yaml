# Any encoder-decoder or causal model, by hub name or directory.
_target_: cotrain.LocalModel
_defaults_: cotrain.lm.local.settings.LocalModelSettings
model: ???
