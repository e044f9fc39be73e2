"""A module for each row of benchmark.py, and their shared functions."""
