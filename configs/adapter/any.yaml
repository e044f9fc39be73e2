# Any peft adapter: `peft` holds the fields of its config.
_target_: cotrain.TunedView
_defaults_: cotrain.views.settings.TunedSettings
peft: ???
