"""The hyperparameters of the training loop."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from cotrain.component import Component, LazyPartial


def configure_adamw(**keywords: Any) -> LazyPartial:
    """Return a factory of torch's AdamW, without importing torch."""
    return LazyPartial("torch.optim.AdamW", keywords)


@dataclass
class Training(Component):
    """How a view trains. The defaults are the encoder's; each view has its own in its `train` parameter.

    Args:
        optimizer: A function from parameter groups to an optimizer, such as
            `functools.partial(torch.optim.AdamW, lr=1e-4)`.
        batch_size: Rows in each step.
        epochs: Passes over the selected rows, within `min_steps` and `max_steps`.
        min_steps: The lower bound on the step count.
        max_steps: The upper bound on the step count, or None.
        warmup: The steps of learning rate warm-up; a value below 1 is a fraction of all steps.
        decay: Whether the learning rate decays linearly to zero after the warm-up.
        clip: The maximum gradient norm, or None.
        balance: The exponent of inverse class frequency in the loss: 0 weights rows equally, 1 classes.
        check_every: Steps between validations; None is one epoch.
        keep_best: Whether to keep the weights with the best balanced accuracy on the validation rows.
        patience: Validations without improvement before stopping early, or None.
    """

    optimizer: Callable[..., Any] = field(
        default_factory=lambda: configure_adamw(lr=2e-5, weight_decay=0.01, fused=True)
    )
    batch_size: PositiveInt = 32
    epochs: NonNegativeFloat = 3
    min_steps: NonNegativeInt = 300
    max_steps: PositiveInt | None = 5000
    warmup: NonNegativeFloat = 0.1
    decay: bool = True
    clip: PositiveFloat | None = None
    balance: NonNegativeFloat = 0.5
    check_every: PositiveInt | None = None
    keep_best: bool = False
    patience: PositiveInt | None = None

    def count_batches(self, row_count: int) -> int:
        """Return the number of steps in one epoch."""
        return math.ceil(row_count / self.batch_size)

    def count_steps(self, row_count: int) -> int:
        step_count = max(math.ceil(self.epochs * self.count_batches(row_count)), self.min_steps)
        return min(step_count, self.max_steps or step_count)


def compute_row_weights(labels: np.ndarray, train: np.ndarray, balance: float) -> np.ndarray:
    """Return each row's class frequency in `train` to the power -`balance`, with mean 1 over `train`."""
    counts = np.bincount(labels[train], minlength=labels.max() + 1).clip(min=1)
    weights = (counts ** -float(balance))[labels]
    return weights / weights[train].mean()
