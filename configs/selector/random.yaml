_target_: cotrain.RandomSelector
_defaults_: cotrain.RandomSelector
