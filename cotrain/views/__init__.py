"""The views and students, and their shared training loop."""
