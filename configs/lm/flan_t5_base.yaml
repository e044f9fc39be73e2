_target_: cotrain.LocalModel
_defaults_: cotrain.lm.local.settings.LocalModelSettings
