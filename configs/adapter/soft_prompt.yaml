_target_: cotrain.TunedView
_defaults_: cotrain.views.settings.TunedSettings
