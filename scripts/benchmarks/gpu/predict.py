"""Labelling 204,000 AG News rows at MPNet's shape, against sentence-transformers' embeddings alone."""

import itertools
import time
from pathlib import Path
from typing import Any

from sentence_transformers import SentenceTransformer

import cotrain
from benchmarks.gpu.models import create_random_model
from benchmarks.jobs import plan_job
from benchmarks.predict import export_classifier, generate_distinct_rows

_ROW_COUNT, _WARMUP_ROW_COUNT = 204_000, 2000
_BATCH_SIZES = 512, 2048


def measure_prediction(work_directory: Path, models_directory: Path) -> dict[str, Any]:
    directory, export = create_random_model("mpnet", models_directory), work_directory / "export"
    overrides = (
        "dataset=agnews",
        "dataset.limit=null",
        "schedule.rounds=0",
        "lm=local",
        f"lm.model={directory}",
    )
    task = plan_job(work_directory, *overrides).experiment.task
    export_classifier(work_directory, "agnews", task, export, f"encoder.model={directory}")
    texts = [
        text for (text,) in itertools.islice(generate_distinct_rows(task), _WARMUP_ROW_COUNT + _ROW_COUNT)
    ]
    warmup_texts, texts = texts[:_WARMUP_ROW_COUNT], texts[_WARMUP_ROW_COUNT:]

    classifier = cotrain.load(export, force=True)
    classifier.predict(warmup_texts)
    started = time.perf_counter()
    classifier.predict(texts)
    ours_seconds = time.perf_counter() - started

    peer = SentenceTransformer(str(directory), device="cuda", model_kwargs={"dtype": "bfloat16"})
    peer.max_seq_length = 256
    peer.encode(warmup_texts)
    peer_timings = {}
    for batch_size in _BATCH_SIZES:
        started = time.perf_counter()
        peer.encode(texts, batch_size=batch_size, convert_to_tensor=True).sum().item()
        peer_timings[batch_size] = time.perf_counter() - started
    peer_seconds = min(peer_timings.values())
    return {
        "ours_s": ours_seconds,
        "peer_s": peer_seconds,
        "ratio": peer_seconds / ours_seconds,
        "peer_settings": peer_timings,
    }
