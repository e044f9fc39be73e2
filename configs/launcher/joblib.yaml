# @package _global_
# Runs a sweep's jobs in parallel on this machine, with its cores and GPUs divided among them.
defaults:
  - override /hydra/launcher: joblib

hydra:
  launcher: {n_jobs: 2, batch_size: 1}
