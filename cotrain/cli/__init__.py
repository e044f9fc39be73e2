"""The subcommands of `cotrain`. No other package imports Hydra."""
