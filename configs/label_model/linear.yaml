_target_: cotrain.LabelModelView
_defaults_: cotrain.views.settings.LabelModelSettings
