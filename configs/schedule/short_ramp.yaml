# The default with full access, where each round scores the whole pool again.
defaults: [ramp]
rounds: 3
