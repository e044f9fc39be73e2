"""One run, from its components to a finished run directory."""
