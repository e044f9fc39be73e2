"""Counting a job's matrix multiplication FLOPs, and measuring the machine's peak rate."""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.timing import time_job
from cotrain.runtime.hardware import Hardware

_TRIAL_COUNT = 10


def count_matmul_flops(job: Callable[[], object]) -> int:
    """Run `job` and return the FLOPs of its matrix multiplications, including padding."""
    packed = (
        {torch.ops.mkldnn._linear_pointwise: _count_packed_flops}
        if torch.backends.mkldnn.is_available()
        else {}
    )
    with FlopCounterMode(display=False, custom_mapping=packed) as counter:
        job()
    return counter.get_total_flops()


def _count_packed_flops(inputs: torch.Size, weight: torch.Size, *_: object, **__: object) -> int:
    return 2 * inputs.numel() * weight[0]


@cache
def measure_peak_flops(hardware: Hardware) -> float:
    """Return the highest FLOP/s over several sizes of square matrix multiplication."""
    rates = []
    for size in (512, 1024, 2048) if hardware.device.type == "cpu" else (4096, 8192):
        left, right = torch.randn(2, size, size, device=hardware.device, dtype=hardware.dtype)
        rates += [
            2 * size**3 / time_job(partial(_multiply_matrices, left, right)).seconds
            for _ in range(_TRIAL_COUNT)
        ]
    return max(rates)


def _multiply_matrices(left: torch.Tensor, right: torch.Tensor) -> None:
    (left @ right.T)[0, 0].item()  # reading a value synchronizes an accelerator
