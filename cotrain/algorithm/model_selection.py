"""Selecting the student on held-out teacher labels, and choosing each pool row's label."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import softmax

from cotrain.algorithm.pseudo_labeling import draw_validation_mask
from cotrain.types import Example, Lesson, Predictions, UserError, View, normalised

FitFunction = Callable[[str | None, View, Sequence[Example], Lesson], Predictions]
"""Fits a view on examples and a lesson as a resumable step, and returns its predictions for those examples.

The first argument is a candidate's name, or None for the final student.
"""

_VALIDATION_SHARE = 0.2
_MIN_VALIDATION_ROWS = 10
_WEAK_TEACHER_GAIN = 0.15
_INVERSE_TEMPERATURES = np.geomspace(0.125, 16, 29)


@dataclass(frozen=True)
class CandidateScore:
    """A candidate's scores against the teacher, on validation rows that it was not trained on."""

    agreement: float  # the share of equal labels
    brier_score: float  # at the best temperature


@dataclass(frozen=True)
class StudentSelection:
    name: str
    scores: Mapping[str, CandidateScore]  # empty if nothing was compared
    validation_row_count: int
    predictions: Predictions  # the final student's, for the pool

    def create_summary(self) -> dict[str, Any]:
        return {
            "selected": self.name,
            "validation_rows": self.validation_row_count,
            "candidates": {name: vars(score).copy() for name, score in self.scores.items()},
        }


def select_student(
    pool: Sequence[Example],
    teacher_probs: np.ndarray,
    candidates: Mapping[str, View],
    fit: FitFunction,
    seed: int = 0,
    held_out_indices: np.ndarray | None = None,
    has_weak_teacher: bool = False,
    fallback_names: Collection[str] = (),
) -> StudentSelection:
    """Compare `candidates` on a validation split of the labelled rows, and refit the best on all of them.

    Args:
        pool: All rows. Candidates receive only the labelled ones, so their cost does not grow with the pool.
        teacher_probs: (pool, classes) probabilities, with zeros for a row without a label.
        candidates: Views by name. The first is kept unless another's agreement is a standard error higher.
        fit: Trains one view.
        seed: The seed of the validation split.
        held_out_indices: Rows whose labels are used neither for training nor for selection.
        has_weak_teacher: Whether the first candidate is kept unless another agrees far more with the teacher.
            A small gain in agreement can then come from learning the teacher's errors.
        fallback_names: Candidates that are selected only if they gain over two standard errors.
    """
    if not candidates:
        raise UserError("candidates is empty. Give at least one student to select from.")
    teacher_probs = normalised(teacher_probs)
    if held_out_indices is not None:
        teacher_probs[held_out_indices] = 0
    indices = np.flatnonzero(teacher_probs.any(axis=1))
    if not len(indices):
        raise UserError("The language model gave a usable answer for no training row. Check the prompts.")

    examples, probs = [pool[index] for index in indices.tolist()], teacher_probs[indices]
    is_validation = draw_validation_mask(examples, _VALIDATION_SHARE, seed)
    lesson = Lesson(np.flatnonzero(~is_validation), np.flatnonzero(is_validation), probs)
    name, scores = next(iter(candidates)), {}
    if len(candidates) > 1 and len(lesson.validation) >= _MIN_VALIDATION_ROWS:
        for candidate_name, view in candidates.items():
            predictions = fit(candidate_name, view, examples, lesson)
            scores[candidate_name] = score_candidate(predictions.probs[is_validation], probs[is_validation])
        name = _choose_candidate(scores, len(lesson.validation), has_weak_teacher, fallback_names)
    predictions = fit(None, candidates[name], pool, Lesson(indices, indices[:0], teacher_probs))
    return StudentSelection(name, scores, len(lesson.validation) if scores else 0, predictions)


def _choose_candidate(
    scores: Mapping[str, CandidateScore],
    row_count: int,
    has_weak_teacher: bool,
    fallback_names: Collection[str],
) -> str:
    """Apply the one-standard-error rule for the first candidate, then take the lowest Brier score."""
    # Of a paired difference in agreement, for models that differ on a quarter of the rows.
    standard_error = 0.5 / np.sqrt(row_count)
    first_name = next(iter(scores))
    min_agreement = scores[first_name].agreement + (
        _WEAK_TEACHER_GAIN if has_weak_teacher else standard_error
    )
    ranking = sorted(
        (name for name, score in scores.items() if name == first_name or score.agreement >= min_agreement),
        key=lambda name: scores[name].brier_score,
    )
    preferred_name = next((name for name in ranking if name not in fallback_names), ranking[0])
    gain = scores[ranking[0]].agreement - scores[preferred_name].agreement
    return ranking[0] if gain > 2 * standard_error else preferred_name


def score_candidate(student_probs: np.ndarray, teacher_probs: np.ndarray) -> CandidateScore:
    """The Brier score varies less than accuracy. Temperature scaling removes differences in calibration."""
    logits = np.log(student_probs.astype(np.float64) + 1e-12)
    brier_score = min(
        np.square(softmax(factor * logits, axis=1) - teacher_probs).sum(axis=1).mean()
        for factor in _INVERSE_TEMPERATURES
    )
    agreement = np.mean(Predictions(student_probs).labels == teacher_probs.argmax(axis=1))
    return CandidateScore(float(agreement), float(brier_score))


def merge_pool_labels(student: Predictions, teacher_probs: np.ndarray) -> tuple[Predictions, np.ndarray]:
    """Return the best probabilities for each pool row, and a boolean per row: they are the teacher's.

    A row with a reply gets the teacher's probabilities, unless another class has a higher mean of the two
    models' probabilities. This presumes a teacher that is about as accurate as its student, or more.
    """
    teacher = Predictions(normalised(teacher_probs))
    totals = teacher.probs + student.probs
    is_from_teacher = teacher.answered & (
        totals[np.arange(len(totals)), teacher.labels] == totals.max(axis=1)
    )
    probs = np.where(is_from_teacher[:, None], teacher.probs, student.probs)
    return Predictions(probs, student.features), is_from_teacher
