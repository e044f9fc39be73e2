_target_: cotrain.RampSchedule
_defaults_: cotrain.RampSchedule
