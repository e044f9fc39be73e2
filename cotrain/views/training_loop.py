"""The training loop of the label model, the encoders and the adapters."""

import itertools
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from cotrain.runtime.batching import double_split_count
from cotrain.runtime.hardware import use_deterministic_kernels
from cotrain.runtime.progress import log, track_progress
from cotrain.runtime.random_state import preserve_torch_random_state
from cotrain.storage.files import write_atomically
from cotrain.types import Lesson, UserError, normalised
from cotrain.views.training import Training, compute_row_weights

SECONDS_BETWEEN_SAVES = 60
_SORTED_BATCH_COUNT = 8  # batches whose rows are sorted by length together


class Trainable(Protocol):
    """A model in training. Rows are indices into the pool."""

    name: str
    parameters: dict[str, torch.Tensor]

    def get_parameter_groups(self) -> list[dict[str, Any]]:
        """Return the optimizer's parameter groups. A group's `lr_multiplier` scales its learning rate."""
        ...

    def compute_losses(
        self, rows: np.ndarray, targets: torch.Tensor
    ) -> Iterator[tuple[np.ndarray, torch.Tensor]]:
        """Yield micro-batches: their indices into `rows`, and the loss of each of those rows."""
        ...

    def compute_logits(self, rows: np.ndarray) -> torch.Tensor: ...


def run_training(
    settings: Training,
    student: Trainable,
    lesson: Lesson,
    seed: int,
    scratch: Path,
    row_lengths: np.ndarray | None = None,
    soft_labels: bool = False,
) -> float | None:
    """Train `student` in place, and return its validation score if `settings.keep_best` computes one.

    An interrupted call resumes from the checkpoint in `scratch`. With `row_lengths`, each batch has rows
    of similar length. With `soft_labels`, the targets are probabilities and not class indices.
    """
    labels = lesson.probs.argmax(axis=1)
    targets = torch.from_numpy(normalised(lesson.probs) if soft_labels else labels)
    weights = torch.from_numpy(compute_row_weights(labels, lesson.train, settings.balance)).float()
    step_count = settings.count_steps(len(lesson.train))
    check_interval = settings.check_every or settings.count_batches(len(lesson.train))
    optimizer = settings.optimizer(student.get_parameter_groups())
    peak_rates = [group["lr"] * group.get("lr_multiplier", 1) for group in optimizer.param_groups]
    is_validated = settings.keep_best and len(lesson.validation) > 0

    @torch.no_grad()
    def compute_validation_score() -> float:
        y_pred = student.compute_logits(lesson.validation).argmax(dim=1).cpu().numpy()
        return compute_balanced_accuracy(labels[lesson.validation], y_pred)

    state = _TrainingState(student.parameters, optimizer, scratch / "training.safetensors")
    if not state.restore_checkpoint() and is_validated:
        state.update_best(compute_validation_score())  # the untrained model is a candidate too
    batches = iter_shuffled_batches(lesson.train, settings.batch_size, seed, row_lengths)
    device, split_count = next(iter(student.parameters.values())).device, 1

    def accumulate_gradients(rows: np.ndarray) -> None:
        for split in np.array_split(rows, min(split_count, len(rows))):
            for indices, losses in student.compute_losses(split, targets[split]):
                loss = (losses * weights[split[indices]].to(losses.device)).sum() / len(rows)
                loss.backward()
                if not loss.isfinite():
                    raise UserError(
                        f"The {student.name}'s loss is not finite at step {state.step + 1}. "
                        "Lower its learning rate."
                    )

    with (
        use_deterministic_kernels(device),
        preserve_torch_random_state(),
        track_progress(f"Training the {student.name}", step_count - state.step) as advance,
    ):
        for rows in itertools.islice(batches, state.step, step_count):
            if state.step % check_interval == 0:
                _seed_generators(device, seed + state.step)  # so a checkpoint needs no generator state
            for group, peak_rate in zip(optimizer.param_groups, peak_rates, strict=True):
                group["lr"] = peak_rate * _compute_rate_factor(settings, state.step, step_count)
            while True:
                try:
                    accumulate_gradients(rows)
                    break
                except torch.OutOfMemoryError:
                    optimizer.zero_grad()
                    split_count = double_split_count(split_count, math.ceil(len(rows) / split_count))
            if settings.clip:
                torch.nn.utils.clip_grad_norm_(student.parameters.values(), settings.clip)
            optimizer.step()
            optimizer.zero_grad()
            state.step += 1
            advance(1)
            if state.step % check_interval == 0 or state.step == step_count:
                if is_validated:
                    state.update_best(compute_validation_score())
                    if state.step - state.best_step >= (settings.patience or math.inf) * check_interval:
                        break
                state.save_periodically()
    if not is_validated:
        return None
    log.debug("Kept step %d of %d: %.3f on validation.", state.best_step, state.step, state.best_score)
    assign_parameters(student.parameters, state.best_parameters)
    return state.best_score


def _seed_generators(device: torch.device, seed: int) -> None:
    # torch.manual_seed also seeds every accelerator, and records a stack trace for each uninitialized one.
    (torch.default_generator.manual_seed if device.type == "cpu" else torch.manual_seed)(seed)


def _compute_rate_factor(settings: Training, step: int, step_count: int) -> float:
    warmup = settings.warmup * step_count if settings.warmup < 1 else settings.warmup
    if step < warmup:
        return min(1, (step + 1) / warmup)
    return (step_count - step) / (step_count - warmup) if settings.decay else 1


def compute_balanced_accuracy(y_true: np.ndarray, y_pred: np.ndarray) -> float:
    """Return the mean recall of the classes that occur in `y_true`."""
    counts = np.bincount(y_true)
    return float((np.bincount(y_true, y_true == y_pred)[counts > 0] / counts[counts > 0]).mean())


def copy_parameters(parameters: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: value.detach().to("cpu", copy=True).contiguous() for name, value in parameters.items()}


@torch.no_grad()
def assign_parameters(parameters: dict[str, torch.Tensor], values: dict[str, torch.Tensor]) -> None:
    for name, parameter in parameters.items():
        parameter.copy_(values[name])


def iter_shuffled_batches(
    rows: Sequence[int] | np.ndarray, batch_size: int, seed: int, row_lengths: np.ndarray | None = None
) -> Iterator[np.ndarray]:
    """Yield batches endlessly, reshuffling `rows` for each epoch."""
    generator, batch_count = np.random.default_rng(seed), math.ceil(len(rows) / batch_size)
    while True:
        shuffled = generator.permutation(rows)
        if row_lengths is None:
            yield from np.array_split(shuffled, batch_count)
            continue
        windows = np.array_split(shuffled, math.ceil(batch_count / _SORTED_BATCH_COUNT))
        windows = [window[row_lengths[window].argsort(kind="stable")] for window in windows]
        batches = np.array_split(np.concatenate(windows), batch_count)
        yield from (batches[index] for index in generator.permutation(batch_count))


class _TrainingState:
    """The step count, the best parameters so far, and the checkpoint file that also holds the optimizer."""

    def __init__(
        self, parameters: dict[str, torch.Tensor], optimizer: torch.optim.Optimizer, path: Path
    ) -> None:
        self.parameters, self.optimizer, self.path = parameters, optimizer, path
        self.step, self.best_step, self.best_score = 0, 0, -1.0
        self.best_parameters: dict[str, torch.Tensor] = {}
        self._save_time = time.monotonic()

    def update_best(self, score: float) -> None:
        # The untrained model loses a tie: a zero head scores the same as one that predicts the majority.
        if score > self.best_score or (score == self.best_score and not self.best_step):
            self.best_step, self.best_score = self.step, score
            self.best_parameters = copy_parameters(self.parameters)

    def save_periodically(self) -> None:
        if time.monotonic() - self._save_time < SECONDS_BETWEEN_SAVES:
            return
        groups = {
            "now": copy_parameters(self.parameters),
            "best": self.best_parameters,
            **self.optimizer.state_dict()["state"],
        }
        tensors = {
            f"{prefix}/{name}": torch.as_tensor(value)
            for prefix, group in groups.items()
            for name, value in group.items()
        }
        tensors["at/"] = torch.tensor([self.step, self.best_step, self.best_score], dtype=torch.float64)
        with write_atomically(self.path) as temporary:
            save_file(tensors, temporary)
        self._save_time = time.monotonic()

    def restore_checkpoint(self) -> bool:
        """Return whether a checkpoint exists, after loading it."""
        try:
            tensors = load_file(self.path)
        except (FileNotFoundError, SafetensorError):
            return False
        groups: dict[str, dict[str, torch.Tensor]] = {"best": {}}
        for key, tensor in tensors.items():
            prefix, name = key.split("/")
            groups.setdefault(prefix, {})[name] = tensor
        step, best_step, self.best_score = groups.pop("at")[""].tolist()
        self.step, self.best_step, self.best_parameters = int(step), int(best_step), groups.pop("best")
        assign_parameters(self.parameters, groups.pop("now"))
        moments = {int(index): values for index, values in groups.items()}
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": moments})
        log.info("Resuming from training step %d.", self.step)
        return True
