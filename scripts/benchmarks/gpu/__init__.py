"""The rows of benchmark_gpu.py."""
