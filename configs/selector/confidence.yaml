_target_: cotrain.ConfidenceSelector
_defaults_: cotrain.ConfidenceSelector
