# The default for NLI datasets, which keep five rounds under recipe=auto: a pretrained head needs no more.
defaults: [ramp]
