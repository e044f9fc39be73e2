# Also written as schedule=[0.5,0.7,0.9].
_target_: cotrain.ListSchedule
_defaults_: cotrain.ListSchedule
