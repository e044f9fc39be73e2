_target_: own_parts.NaiveBayesView
buckets: 2048
