"""Keeping a host program's random number generators unchanged."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def preserve_torch_random_state() -> Iterator[None]:
    """Restore torch's generators after the block: training seeds them, and creating a layer advances them."""
    device_indices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with torch.random.fork_rng(device_indices, device_type="cuda"):
        yield
