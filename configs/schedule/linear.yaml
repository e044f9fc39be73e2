# The paper's schedule.
_target_: cotrain.LinearSchedule
_defaults_: cotrain.LinearSchedule
