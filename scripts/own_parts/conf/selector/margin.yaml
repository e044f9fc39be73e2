_target_: own_parts.Margin
least: 10
