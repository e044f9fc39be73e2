"""The supervised ceiling: the only models that are trained on score-only labels."""

from dataclasses import replace

import numpy as np

from cotrain.algorithm.steps import PseudoLabelFunction, Step, StepRunner, ViewConfig
from cotrain.data.task import Task
from cotrain.types import Predictions, UserError


def encode_gold_labels(task: Task) -> Predictions:
    """Return the pool's gold labels as one-hot predictions. An unlabelled row is an abstention."""
    if task.pool.gold is None:
        raise UserError("baseline=ceiling trains on gold labels, and the pool has none. Set dataset.label.")
    return Predictions((task.pool.gold[:, None] == np.arange(len(task.classes))).astype(np.float32))


def train_ceilings(
    task: Task, views: list[ViewConfig], pseudo_labeler: PseudoLabelFunction, step_runner: StepRunner
) -> dict[str, Step]:
    """Train each of `views` on gold labels, for scoring only: none labels the pool or is delivered."""
    ceiling_views = [replace(view, name=f"ceiling_{view.name}") for view in views]
    return {
        view.name: step_runner.fit(view, None, pseudo_labeler, encode_gold_labels(task), 1.0)
        for view in ceiling_views
    }
