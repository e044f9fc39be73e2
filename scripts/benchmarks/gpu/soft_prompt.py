"""One soft-prompt step on 32 RTE rows at T0-3B's shape, against peft with Seq2SeqTrainer."""

import itertools
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from benchmarks.comparison import ATTENTION_IMPLEMENTATIONS
from benchmarks.gpu.models import create_random_model
from benchmarks.peers import prompt_tuning
from benchmarks.soft_prompt import prepare_training
from cotrain.runtime.hardware import disable_cudnn_attention

_BATCH_SIZE, _STEP_COUNT = 32, 16


def measure_training_step(work_directory: Path, models_directory: Path) -> dict[str, Any]:
    model = create_random_model("t0_3b", models_directory)
    overrides = f"lm.model={model}", "lm.max_tokens=256", f"adapter.train.batch_size={_BATCH_SIZE}"

    @disable_cudnn_attention()
    def run_peer(function: str, **arguments: Any) -> Any:
        return getattr(prompt_tuning, function)(**arguments)()

    case = prepare_training(work_directory, run_peer, "rte", _BATCH_SIZE * _STEP_COUNT, *overrides)
    ours_seconds, ours = _time_optimizer_steps(case.run_ours)
    peers = {
        f"{attention}, {size} rows": _time_optimizer_steps(
            partial(case.run_peer, attention=attention, batch_size=size)
        )
        for attention, size in itertools.product(ATTENTION_IMPLEMENTATIONS, (_BATCH_SIZE // 2, _BATCH_SIZE))
    }
    peer_seconds, peer = min(peers.values(), key=lambda result: result[0])
    return {
        "ours_s": ours_seconds,
        "peer_s": peer_seconds,
        "ratio": peer_seconds / ours_seconds,
        "peer_settings": {name: seconds for name, (seconds, _) in peers.items()},
        "first_losses": [ours.output[0], peer[0]],
    }


def _time_optimizer_steps(train: Callable[[], Any]) -> tuple[float, Any]:
    """Return the median interval between optimizer steps, and the result of `train`."""
    timestamps = []

    def record_timestamp(*_: Any) -> None:
        torch.cuda.synchronize()
        timestamps.append(time.perf_counter())

    with register_optimizer_step_post_hook(record_timestamp):
        result = train()
    return statistics.median(np.diff(timestamps)), result
