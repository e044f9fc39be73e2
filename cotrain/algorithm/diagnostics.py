"""Checks of a run that use no gold labels, and the selection of the model to deliver."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

import numpy as np

from cotrain.algorithm.neighbours import find_nearest_rows
from cotrain.algorithm.steps import Step
from cotrain.algorithm.teacher_fit import TeacherFit
from cotrain.types import UNTRUSTED_STATUSES, Predictions

_MIN_SIGNAL = 0.15
_MIN_ROWS_FOR_SIGNAL = 100  # on fewer rows, a low signal is conclusive only together with a low fit
_MIN_ROWS_FOR_FIT = 50  # on fewer rows, an accurate teacher's fit is sometimes low by chance
_MIN_FIT = 0.3
_MAX_P_VALUE = 0.01
_MAX_UNANSWERED_FRACTION = 0.25
_NEIGHBOUR_COUNT = 20
_MAX_LOST_CLASS_FRACTION = 0.1  # one lost class of 77 does not justify discarding the later rounds
_PROMPT_HINT = "Check the prompts with `cotrain preview`, describe the classes, or use a stronger model."


@dataclass(frozen=True)
class ModelSelectionResult:
    delivered: Step
    status: str = "ok"
    warnings: list[str] = field(default_factory=list)

    def add_finding(self, status: str, warning: str) -> "ModelSelectionResult":
        """Return a copy with `warning`, and with `status` unless the current status is untrusted."""
        new_status = self.status if self.status in UNTRUSTED_STATUSES else status
        return replace(self, status=new_status, warnings=[*self.warnings, warning])


def compute_mean_kappa(
    labels: np.ndarray, features: np.ndarray | None, prompt_votes: np.ndarray | None
) -> float | None:
    """Return the mean of Cohen's kappa between the labels of nearest neighbours, and between prompts.

    `prompt_votes` is (rows, prompts). The result is None if neither kappa is defined.
    """
    answered, kappas = labels >= 0, []
    if features is not None and answered.any():
        # Duplicates get the same label regardless of the prompts' accuracy, so each counts once.
        points, rows = np.unique(features[answered], axis=0, return_index=True)
        # A small pool has few rows of each class, so its neighbourhoods are smaller too.
        if (neighbour_count := min(_NEIGHBOUR_COUNT, len(rows) // 5)) > 1:
            row_labels = labels[answered][rows]
            nearest = find_nearest_rows(points, neighbour_count)[1][:, 1:]
            kappas.append(_compute_kappa(row_labels.repeat(nearest.shape[1]), row_labels[nearest].ravel()))
    if prompt_votes is not None and prompt_votes.shape[1] > 1:
        kappas.append(fmean(_compute_kappa(*pair) for pair in itertools.combinations(prompt_votes.T, 2)))
    return fmean(kappas) if kappas else None


def _compute_kappa(first: np.ndarray, second: np.ndarray) -> float:
    # Import lazily: it takes about 1 s.
    from sklearn.metrics import cohen_kappa_score

    both_answered = (first >= 0) & (second >= 0)
    first, second = first[both_answered], second[both_answered]
    return float(cohen_kappa_score(first, second)) if len(np.union1d(first, second)) > 1 else 0.0


def is_signal_conclusive(fit: TeacherFit) -> bool:
    """Return whether a low `signal` on these rows is enough to reject the prompts."""
    return fit.row_count >= _MIN_ROWS_FOR_SIGNAL or (
        fit.row_count >= _MIN_ROWS_FOR_FIT and fit.score < _MIN_FIT
    )


def check_teacher_fit(
    result: ModelSelectionResult, classes: Sequence[str], fit: TeacherFit, keeps_head: bool
) -> ModelSelectionResult:
    """Add `underfit` or `unverified` to `result`, where the encoder cannot predict the prompts' labels.

    With `keeps_head` the encoder is pretrained on the task, and may be correct where the prompts are not.
    """
    if result.status in UNTRUSTED_STATUSES or result.delivered.round == 0:
        return result
    scores = {"the prompts' labels": fit.score}
    scores |= {
        f"which rows are {classes[a]} and which {classes[b]}": score
        for (a, b), score in fit.pair_scores.items()
    }
    subject, score = next(
        ((key, value) for key, value in scores.items() if value < _MIN_FIT), (None, fit.score)
    )
    if subject and not keeps_head and fit.row_count >= _MIN_ROWS_FOR_FIT:
        return result.add_finding(
            "underfit",
            f"Do not trust this result: on held-out rows the encoder cannot predict {subject} "
            f"(fit {score:.2f}, below {_MIN_FIT}). Either its input lacks the relevant features, such as "
            "emoji or text beyond encoder.max_tokens, or the labels are noise. Try another encoder, and "
            "check the prompts with `cotrain preview`.",
        )
    if fit.p_value > _MAX_P_VALUE and result.status == "ok":
        return result.add_finding(
            "unverified",
            f"On {fit.row_count:,} distinct rows, the encoder's fit to the prompts' labels is not "
            f"significant (p = {fit.p_value:.2f}). Train on more rows, or check the classifier with "
            "`cotrain evaluate`.",
        )
    return result


def check_prompt_agreement(result: ModelSelectionResult, signal: float | None) -> ModelSelectionResult:
    """Replace `ok` with `unverified` if the signal is low, in a run where that is not conclusive."""
    if result.status != "ok" or signal is None or signal >= _MIN_SIGNAL:
        return result
    warning = f"The prompts' answers may be noise (signal {signal:.3f}, below {_MIN_SIGNAL}). {_PROMPT_HINT}"
    return result.add_finding("unverified", warning)


def check_replies(
    result: ModelSelectionResult, missing_reply_count: int, unanswered_row_count: int
) -> ModelSelectionResult:
    """Add `incomplete` to `result` if replies are missing, or no prompt answered many of the pool's rows."""
    pool_size = len(result.delivered.pool)
    if missing_reply_count:
        return result.add_finding(
            "incomplete",
            f"{missing_reply_count:,} replies are missing, and {unanswered_row_count:,} of {pool_size:,} "
            "rows have no answer. Repeat the run's command: it requests only the missing replies, and "
            "trains again.",
        )
    if unanswered_row_count > _MAX_UNANSWERED_FRACTION * pool_size:
        return result.add_finding(
            "incomplete",
            f"No prompt gave an answer for {unanswered_row_count:,} of {pool_size:,} rows. {_PROMPT_HINT}",
        )
    return result


def select_final_model(
    classes: Sequence[str], rounds: Sequence[Step], distilled: Step, head: Step | None, signal: float | None
) -> ModelSelectionResult:
    """Select the last round's encoder, unless the signal is low or that encoder has lost classes.

    `head` is the encoder with its untrained NLI head, if it has one.
    """
    if signal is not None and signal < _MIN_SIGNAL:
        reason = (
            f"the prompts' answers are close to noise (signal {signal:.3f}, below {_MIN_SIGNAL}), "
            "or the encoder's features do not predict them"
        )
        if head:
            return check_class_coverage(
                classes, head, f"Delivering the encoder's untrained NLI head: {reason}. {_PROMPT_HINT}"
            )
        result = check_class_coverage(classes, rounds[-1])
        if result.status == "collapsed":
            return result
        return ModelSelectionResult(
            rounds[-1], "no_signal", [f"Do not trust this result: {reason}. {_PROMPT_HINT}"]
        )
    candidates = [*reversed(rounds), *([head] if head else []), distilled]
    max_class_count = max(len(_get_learned_classes(step)) for step in candidates)
    selected = next(
        step
        for step in candidates
        if len(_get_learned_classes(step)) > (1 - _MAX_LOST_CLASS_FRACTION) * max_class_count
    )
    if selected is rounds[-1]:
        return check_class_coverage(classes, selected)
    lost_classes = ", ".join(
        classes[index] for index in sorted(_get_learned_classes(selected) - _get_learned_classes(rounds[-1]))
    )
    name = {None: "the distilled encoder", 0: "the encoder's untrained NLI head"}.get(
        selected.round, f"the encoder of round {selected.round}"
    )
    return check_class_coverage(
        classes, selected, f"Delivering {name}: after it, co-training lost the class {lost_classes}."
    )


def check_class_coverage(
    classes: Sequence[str], delivered: Step, fallback_reason: str | None = None
) -> ModelSelectionResult:
    """Check that `delivered` predicts every class. `fallback_reason` says why it is not the last model."""
    learned = _get_learned_classes(delivered)
    missing = ", ".join(name for index, name in enumerate(classes) if index not in learned)
    if len(learned) < 2:
        warning = f"Do not trust this result: the model collapsed to one class, and never predicts {missing}."
        return ModelSelectionResult(delivered, "collapsed", [f"{warning} {_PROMPT_HINT}"])
    warnings = [f"No row was labelled {missing}, so the model has not learned that class."] if missing else []
    if fallback_reason:
        return ModelSelectionResult(delivered, "fallback", [fallback_reason, *warnings])
    return ModelSelectionResult(delivered, "incomplete" if missing else "ok", warnings)


def _get_learned_classes(step: Step) -> set[int]:
    """Return the classes that occur both in the step's training labels and in its pool predictions."""
    learned = set(step.pool.labels.tolist()) - {-1}
    if step.lesson:
        learned &= set(Predictions(step.lesson.probs[step.lesson.train]).labels.tolist())
    return learned
