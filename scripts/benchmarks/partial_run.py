"""RTE with the authors' recipe, the whole command from a cold cache, against their procedure."""

import math
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.environment import SCRIPTS_DIRECTORY
from benchmarks.timing import time_command

ENCODER = "FacebookAI/roberta-large-mnli"
RTE_POOL_ROWS, RTE_TEST_ROWS = 2490, 277


def measure_partial_run(work_directory: Path, scale: float) -> dict[str, float]:
    """The job is the paper's, so `scale` does not change it."""
    job = "dataset=rte", "lm=gpt3_recorded", "recipe=authors", "encoder=roberta_large_mnli"
    time_command(
        "run",
        *job,
        "schedule.rounds=0",
        f"cache_dir={work_directory}",
        f"run_dir={work_directory / 'download'}",
    )
    # Use a separate process, because a child inherits its parent's peak_gb memory.
    script = f"from {__name__} import estimate_released_seconds as run; print(run({str(work_directory)!r}))"
    peer = subprocess.run(
        [sys.executable, "-c", script], cwd=SCRIPTS_DIRECTORY, stdout=subprocess.PIPE, check=True
    )
    seconds, peak_gb = time_command(
        "run", *job, f"cache_dir={work_directory}", f"run_dir={work_directory / 'run'}"
    )
    return {"ours_s": seconds, "peer_s": float(peer.stdout), "ours_peak_gb": peak_gb}


def estimate_released_seconds(cache_dir: str) -> float:
    """Estimate the run time of the authors' code, by timing a few steps of each type.

    That code runs in float32 on rows padded to 128 tokens, runs the whole encoder at every training step,
    validates after each epoch, and labels one row at a time. Only the encoder is counted.
    """
    import torch

    from cotrain.runtime.checkpoints import find_checkpoint
    from cotrain.runtime.hardware import Hardware

    device = Hardware.select_device().device
    model = find_checkpoint(ENCODER, Path(cache_dir)).load(
        "AutoModelForSequenceClassification", dtype=torch.float32
    )
    model.to(device).roberta.requires_grad_(False).encoder.layer[-1].requires_grad_(True)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=1e-5)
    tokens = torch.randint(3, 50000, (32, 128), device=device)  # the time depends only on the shape

    def train_step() -> float:
        loss = model.train()(input_ids=tokens, labels=tokens[:, 0] % 2).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    @torch.no_grad()
    def predict_rows(row_count: int) -> float:
        return model.eval()(input_ids=tokens[:row_count]).logits.sum().item()

    predict_rows(1)
    coverages, epochs, validation_fraction = (0.5, 0.6, 0.7, 0.8, 0.9), 20, 0.2
    steps = epochs * sum(
        math.ceil(int(RTE_POOL_ROWS * (1 - validation_fraction) * coverage) / 32) for coverage in coverages
    )
    validation_rows = epochs * sum(
        int(RTE_POOL_ROWS * validation_fraction * coverage) for coverage in coverages
    )
    labelled_rows = 2 * len(coverages) * (RTE_POOL_ROWS + RTE_TEST_ROWS)  # for features, then for labels
    costs = [
        (steps, measure_median_seconds(train_step, 3), "training steps"),
        (validation_rows, measure_median_seconds(lambda: predict_rows(8), 3) / 8, "validation rows"),
        (labelled_rows, measure_median_seconds(lambda: predict_rows(1), 5), "one-row passes"),
    ]
    for count, seconds, name in costs:
        print(f"Released procedure: {count:,} {name} at {seconds:.2f} s", file=sys.stderr)
    return sum(count * seconds for count, seconds, _ in costs)


def measure_median_seconds(job: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        job()
        times.append(time.perf_counter() - started)
    return statistics.median(times)
