"""Devices, batching, model downloads, progress and logging."""
