"""Using a finished classifier: predict and export."""
