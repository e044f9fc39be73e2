_target_: cotrain.algorithm.selectors.CutStatistic
by_class: true  # apply the coverage to each predicted class apart
neighbours: 20
