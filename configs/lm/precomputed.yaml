# Your own probabilities: a table with the columns id and p_<class>.
_target_: cotrain.Precomputed
_defaults_: cotrain.Precomputed
