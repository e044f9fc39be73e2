"""Run directories, caches, eviction and locks."""
