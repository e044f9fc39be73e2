"""The co-training loop, pseudo-labeling, selectors, schedules and diagnostics."""
