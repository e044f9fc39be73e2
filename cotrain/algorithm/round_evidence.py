"""A test, without gold labels, of whether co-training is likely to have improved on distillation.

The rounds move the pseudo-labels towards clusters of the encoder's features. That removes the prompts' bias
and noise if those clusters are the classes, and adds errors if they are something else, such as topics.
"""

from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from cotrain.algorithm.teacher_fit import compute_leave_one_out_weights, sample_distinct_rows
from cotrain.types import Predictions

_MIN_ROWS = 100  # on fewer distinct rows, the correlations are too noisy
_RIDGE_PENALTY = 3.0
_MIN_PROBABILITY = 1e-4
_MIN_PREDICTABLE_CORRELATION = 0.2  # a smaller denominator would make the retention mostly noise
_MAX_KAPPA = 0.85  # above it, the rounds can gain less than a better student does
_MIN_PRODUCT = 0.2  # of separation and retention
_HIGH_RETENTION = 0.9  # the rounds then mainly moved the class thresholds, so a lower separation suffices
_MIN_SEPARATION_AT_HIGH_RETENTION = 0.12


@dataclass(frozen=True)
class RoundEvidence:
    accepted: bool  # whether to deliver the co-trained encoder instead of a distilled one
    message: str
    separation: float | None = None  # 0 for a split of one Gaussian cluster, 1 for disjoint clusters
    retention: float | None = None  # 1 if the classes explain all that the features predict of the prompts
    kappa: float | None = None  # Cohen's, between the initial and the final labels

    @property
    def measures(self) -> dict[str, bool | float | None]:
        """The entry for summary.json."""
        return {name: value for name, value in vars(self).items() if name != "message"}


def assess_rounds(
    initial: Predictions, features: np.ndarray | None, final_labels: np.ndarray, keeps_head: bool
) -> RoundEvidence:
    """Decide whether to deliver the co-trained encoder. All arguments cover the same, uniformly sampled rows.

    Args:
        initial: The initial prompt model's predictions.
        features: The encoder's features before training; trained features separate any labels.
        final_labels: The co-trained encoder's class indices.
        keeps_head: Whether the encoder starts from a classifier that was pretrained on the task.
    """
    # Import lazily: it takes about 1 s.
    from sklearn.metrics import cohen_kappa_score

    if keeps_head:
        return RoundEvidence(True, "Co-training is used: the encoder's head is pretrained on this task.")
    if features is None:
        return RoundEvidence(False, "Co-training is not used: the encoder has no features to verify it with.")
    rows = sample_distinct_rows(features, initial.labels, final_labels, np.random.default_rng(0))
    if len(rows) < _MIN_ROWS:
        return RoundEvidence(
            False,
            f"Co-training is not used: verifying it takes {_MIN_ROWS} distinct answered rows, "
            f"and the pool has {len(rows)}.",
        )
    initial, final_labels = initial[rows], final_labels[rows]
    if len(np.unique(final_labels)) < 2:
        return RoundEvidence(False, "Co-training is not used: the rounds collapsed to one class.")
    separation, retention = _measure_classes(initial.probs, features[rows], final_labels)
    kappa = float(cohen_kappa_score(initial.labels, final_labels))
    accepted, reason = _apply_thresholds(separation, retention, kappa)
    message = (
        f"Co-training is {'used' if accepted else 'not used'}: {reason} "
        f"(separation {separation:.2f}, retention {retention:.2f}, kappa {kappa:.2f})."
    )
    return RoundEvidence(accepted, message, separation, retention, kappa)


def _apply_thresholds(separation: float, retention: float, kappa: float) -> tuple[bool, str]:
    """Return whether the rounds are accepted, and the reason."""
    if kappa > _MAX_KAPPA:
        return False, "the rounds changed few of the prompts' labels"
    if separation < _MIN_SEPARATION_AT_HIGH_RETENTION:
        return False, "its classes are not distinct clusters of the encoder's features"
    if retention < _HIGH_RETENTION and separation * retention < _MIN_PRODUCT:
        return False, "its classes drifted from the prompts' scores"
    return True, "its classes are clusters of the encoder's features that agree with the prompts' scores"


def _measure_classes(
    initial_probs: np.ndarray, features: np.ndarray, final_labels: np.ndarray
) -> tuple[float, float]:
    """Return the separation and the retention: means over the final classes, weighted by their row counts."""
    classes, row_counts = np.unique(final_labels, return_counts=True)
    fractions = row_counts / len(final_labels)
    indicators = (final_labels[:, None] == classes).astype(np.float64)  # (rows, classes)
    # A correlation with log-probabilities is unaffected by a bias of the prompts towards a class.
    scores = np.log(initial_probs.astype(np.float64) + _MIN_PROBABILITY)
    scores = (scores - scores.mean(axis=1, keepdims=True))[:, classes]
    weights = compute_leave_one_out_weights(features, _RIDGE_PENALTY)
    predicted_indicators, predicted_scores = weights @ indicators, weights @ scores

    r_squared = _correlate_columns(predicted_indicators, indicators).clip(min=0) ** 2
    null_r_squared = np.array([_compute_gaussian_r_squared(fraction) for fraction in fractions])
    separation = fractions @ ((r_squared - null_r_squared) / (1 - null_r_squared))

    retained = fractions @ _correlate_columns(predicted_indicators, scores)
    predictable = max(fractions @ _correlate_columns(predicted_scores, scores), _MIN_PREDICTABLE_CORRELATION)
    return float(separation), float(np.clip(retained / predictable, 0, 1))


def _compute_gaussian_r_squared(fraction: float) -> float:
    """Return R² between a Gaussian variable and the indicator of its top `fraction`: 2 / π for a half."""
    normal = NormalDist()
    return normal.pdf(normal.inv_cdf(fraction)) ** 2 / (fraction * (1 - fraction))


def _correlate_columns(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return Pearson's correlation of each pair of columns, or 0 where one is constant."""
    covariance = ((first - first.mean(axis=0)) * (second - second.mean(axis=0))).mean(axis=0)
    return np.asarray(covariance / np.maximum(first.std(axis=0) * second.std(axis=0), 1e-12))
