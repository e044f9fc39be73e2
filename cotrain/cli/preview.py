"""Show a run's prompts, a few scored rows and its total request count, without starting it.

It takes the same overrides as `cotrain run`. The scores are cached, and the run reuses them.
"""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from rich import box
from rich.table import Table

from cotrain.cli.config import Composer, create_overrides_parser
from cotrain.cli.display import format_percentage, stdout_console
from cotrain.cli.sweep import compose_job
from cotrain.runtime.progress import log
from cotrain.runtime.redaction import redact_log
from cotrain.runtime.terminal import strip_control_characters
from cotrain.types import Example, Predictions, normalised

if TYPE_CHECKING:
    from cotrain.experiment.settings import Settings

_PREVIEW_ROW_COUNT = 5
_MIN_ANSWER_MASS = 0.2


def create_parser() -> argparse.ArgumentParser:
    return create_overrides_parser("preview", __doc__)


def main(arguments: Sequence[str]) -> int:
    options = create_parser().parse_intermixed_args(arguments)
    from cotrain.experiment.settings import Settings

    composed = compose_job(Composer.from_options(options), options.overrides)
    with redact_log(composed.settings):
        return _show_preview(Settings.from_config(composed.settings))


def _show_preview(settings: "Settings") -> int:
    from cotrain.experiment.planning import plan_run
    from cotrain.lm.sources import PromptedSource, build_questions

    plan = plan_run(settings, with_encoder=False)
    source, task = plan.source, plan.experiment.task
    row_indices = np.unique(
        np.linspace(0, len(task.pool) - 1, _PREVIEW_ROW_COUNT).astype(int)
    )  # a file may be sorted
    rows = task.pool[row_indices].examples
    if not isinstance(source, PromptedSource):
        _show_rows(rows, task.classes, source.phi(rows)[:, :, : len(task.classes)])
        stdout_console.print("These probabilities are precomputed, so the run queries no language model.")
        return 0

    for number, question in enumerate(build_questions(source.prompts, rows[:1]), start=1):
        stdout_console.rule(f"Prompt {number} of {len(source.prompts)}")
        stdout_console.print(strip_control_characters(source.lm.render(question)), soft_wrap=True)
    stdout_console.rule()
    stdout_console.print(strip_control_characters(f"Answer words: {', '.join(source.prompts[0].answers)}"))
    title = "Estimated total"
    if sampling := plan.experiment.sampling:
        source, title = replace(source, pool=sampling.list_preview_rows()), "At most"
    stdout_console.print(strip_control_characters(f"{title}: {source.lm.estimate(source.list_questions())}"))
    if settings.mode == "full":
        round_count = len(plan.experiment.training.schedule)
        stdout_console.print(f"Each of {round_count} rounds trains an adapter and scores all rows again.")
    replies = source.lm.ask(build_questions(source.prompts, rows))
    answers = np.array([reply.answers for reply in replies]).reshape(len(rows), len(source.prompts), -1)
    _show_rows(rows, task.classes, answers)
    answer_masses = answers.sum(axis=2).mean(axis=0)
    stdout_console.print(
        "Probability mass on the answer words, by prompt: "
        + ", ".join(f"{mass:.0%}" for mass in answer_masses)
    )
    if answer_masses.min() < _MIN_ANSWER_MASS and not settings.lm.get("length_normalise"):
        log.warning(
            "Prompt %d has only %.0f%% of the probability mass on its answer words. Change prompts.answers "
            "or prompts.templates.",
            answer_masses.argmin() + 1,
            100 * answer_masses.min(),
        )
    return 0


def _show_rows(rows: Sequence[Example], classes: Sequence[str], answers: np.ndarray) -> None:
    """Print each prompt's top class, before calibration. `answers` has shape (rows, prompts, classes)."""
    table = Table("id", "text", "each prompt's answer", box=box.SIMPLE_HEAD, leading=1)
    for row, probs in zip(rows, normalised(answers), strict=True):
        predictions = Predictions(probs)
        cells = [
            f"{classes[label]} {format_percentage(confidence)}%" if label >= 0 else "no answer"
            for label, confidence in zip(predictions.labels, predictions.confidence, strict=True)
        ]
        text = " | ".join(row.texts)
        truncated_text = text if len(text) <= 100 else f"{text[:99]}…"
        table.add_row(
            str(row.id), strip_control_characters(truncated_text), strip_control_characters("\n".join(cells))
        )
    stdout_console.print(table)
