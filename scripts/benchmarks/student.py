"""From labelled rows to a trained MiniLM classifier, against SetFit, at equal or better test accuracy.

The pseudo-labels are simulated: a fifth of the gold labels are replaced by random ones. SetFit trains on
two pairs for each row, the minimum that `num_iterations` allows; its default is every pair of rows.
On many rows a frozen encoder is less accurate than SetFit, so there cotrain trains two layers.
"""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.agreement import compare_accuracy
from benchmarks.comparison import ATTENTION_IMPLEMENTATIONS, BenchmarkCase, list_powers_of_two, run_cases
from benchmarks.flops import count_matmul_flops
from benchmarks.jobs import (
    create_lesson,
    create_temporary_directory,
    get_peer_arguments,
    join_texts,
    plan_job,
)
from benchmarks.peer_process import Peer, start_peer
from benchmarks.timing import Measurement, OutputReader, time_job

_SIZES = {"trec": (100, 1000), "boolq": (16, 96)}
_TRIAL_ROWS = {"trec": 32, "boolq": 8}
_BATCH_SIZES = {"trec": list_powers_of_two(8, 64), "boolq": list_powers_of_two(2, 16)}
_TEST_ROWS = {"trec": 500, "boolq": 200}
_LABEL_NOISE, _PAIRS_PER_ROW = 0.2, 2
_MIN_FINE_TUNING_ROWS = 500
_FINE_TUNING_OVERRIDES = (
    *("encoder.pooling=head", "encoder.trained_layers=2", "encoder.train.optimizer.lr=5e-4"),
    *("encoder.train.epochs=2", "encoder.train.min_steps=0", "encoder.train.batch_size=16"),
)


def measure_student_training(work_directory: Path, scale: float) -> dict[str, Any]:
    with start_peer("set_fit") as setfit:
        return run_cases(partial(_prepare_case, work_directory, setfit), _SIZES, scale)


def _prepare_case(work_directory: Path, setfit: Peer, dataset: str, row_count: int) -> BenchmarkCase:
    data = f"dataset={dataset}", f"dataset.limit={row_count}", f"dataset.test_limit={_TEST_ROWS[dataset]}"
    create_plan = partial(
        plan_job,
        work_directory,
        *data,
        "encoder=minilm",
        "lm=flan_t5_small",
        *_FINE_TUNING_OVERRIDES * (row_count >= _MIN_FINE_TUNING_ROWS),
    )
    plan = create_plan()
    task, encoder = plan.experiment.task, plan.experiment.training.encoder.view.encoder
    generator, gold = np.random.default_rng(0), task.pool.gold
    random_labels = generator.integers(len(task.classes), size=len(gold))
    labels = np.where(generator.random(len(gold)) < _LABEL_NOISE, random_labels, gold)
    lesson = create_lesson(labels, len(task.classes))

    def run_ours(read_output: bool = True) -> Measurement:
        view, checkpoint_directory = (
            create_plan().experiment.training.encoder.view,
            create_temporary_directory(work_directory),
        )

        def train_student() -> OutputReader:
            model = view.fit(task.pool.examples, lesson, 0, checkpoint_directory)
            return lambda: model.predict(task.test.examples).labels if read_output else None

        return time_job(train_student)

    def run_peer(rows: list[tuple[str, int]], test: list[str], **settings: Any) -> Measurement:
        job = {"rows": rows, "pairs": _PAIRS_PER_ROW * len(rows), "max_tokens": encoder.max_tokens}
        model = get_peer_arguments(encoder.checkpoint.directory, plan.hardware)
        return setfit("train_student", test=test, **job, **model, **settings)

    labelled = list(zip(join_texts(task.pool), labels.tolist(), strict=True))
    return BenchmarkCase(
        run_ours=run_ours,
        run_peer=partial(run_peer, labelled, join_texts(task.test)),
        run_trial=partial(run_peer, labelled[: _TRIAL_ROWS[dataset]], []),
        choices={"attention": ATTENTION_IMPLEMENTATIONS, "batch_size": _BATCH_SIZES[dataset]},
        compare_outputs=partial(compare_accuracy, task.test.gold),
        count_flops=partial(count_matmul_flops, partial(run_ours, read_output=False)),
        hardware=plan.hardware,
    )
