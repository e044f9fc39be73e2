"""Score SetFit's zero-shot recipe on the test rows of a `cotrain run`.

    python scripts/setfit_zero_shot.py DATASET... [--test-limit N] [--seed N] [--json FILE]

The recipe is that of https://huggingface.co/docs/setfit/how_to/zero_shot: one epoch, in batches of 32, on
eight copies of "This sentence is <class name>" for each class. It uses no row of the task. The encoder is
all-mpnet-base-v2, as in cotrain's default. An epoch's length is quadratic in the number of classes, so it
is truncated at --max-steps; the default covers a full epoch for up to six classes.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from benchmarks.jobs import get_peer_arguments, join_texts, plan_job
from benchmarks.peer_process import Peer, start_peer

from cotrain.evaluation.metrics import compute_scores
from cotrain.lm.prompts import resolve_answer_words
from cotrain.types import Predictions, UserError

_EXAMPLES_PER_CLASS, _BATCH_SIZE = 8, 32


def score_dataset(
    setfit: Peer, dataset: str, options: argparse.Namespace, work_directory: Path
) -> dict[str, Any]:
    limit_overrides = [] if options.test_limit is None else [f"dataset.test_limit={options.test_limit}"]
    plan = plan_job(work_directory, f"dataset={dataset}", "encoder=mpnet", *limit_overrides)
    task = plan.experiment.task
    if len(task.fields) > 1:
        raise UserError(
            f"dataset={dataset} has {len(task.fields)} text fields, and SetFit supports only one."
        )
    measurement = setfit(
        "train_zero_shot",
        names=resolve_answer_words(task.classes, {}),
        examples=_EXAMPLES_PER_CLASS,
        batch_size=_BATCH_SIZE,
        max_steps=options.max_steps,
        test=join_texts(task.test),
        seed=options.seed,
        **get_peer_arguments(
            plan.experiment.training.encoder.view.encoder.checkpoint.directory, plan.hardware
        ),
    )
    scores = compute_scores(task.test.gold, Predictions(np.array(measurement.output.pop("probs"))))
    rates = {name: scores[name] for name in ("macro_f1", "accuracy")}
    return rates | {"test_rows": len(task.test), **measurement.output, "train_cpu_s": measurement.cpu_seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("datasets", nargs="+", metavar="DATASET", help="as in `cotrain run dataset=`")
    parser.add_argument("--test-limit", type=int, metavar="N", help="as dataset.test_limit")
    parser.add_argument("--seed", type=int, default=0, metavar="N")
    parser.add_argument("--max-steps", type=int, default=60, metavar="N", help="default: %(default)s")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results to FILE")
    options, results = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as work_directory, start_peer("set_fit") as setfit:
        for dataset in options.datasets:
            try:
                result = results[dataset] = score_dataset(setfit, dataset, options, Path(work_directory))
            except UserError as error:
                sys.exit(str(error))
            print(
                f"{dataset}: macro-F1 {result['macro_f1']:.1%}, accuracy {result['accuracy']:.1%} on "
                f"{result['test_rows']:,} rows, after {result['steps']} of {result['epoch_steps']:,} steps",
                flush=True,
            )
            if options.json:
                options.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
