"""The delivered classifier's agreement with the language model, on rows that it was not trained on."""

from collections.abc import Sequence
from typing import Any

import numpy as np


def compute_teacher_agreement(
    teacher_labels: np.ndarray, predicted_labels: np.ndarray, classes: Sequence[str]
) -> dict[str, Any] | None:
    """Return summary.json's `teacher_agreement`, or None if the teacher answered no row.

    `per_class` is keyed by the teacher's class, and omits a class that the teacher gave to no row.
    """
    is_equal = teacher_labels == predicted_labels
    if not (is_answered := teacher_labels >= 0).any():
        return None
    per_class = {
        classes[label]: _estimate_proportion(is_equal[teacher_labels == label])
        for label in np.unique(teacher_labels[is_answered]).tolist()
    }
    return _estimate_proportion(is_equal[is_answered]) | {"per_class": per_class}


def _estimate_proportion(outcomes: np.ndarray) -> dict[str, Any]:
    # Import lazily: it takes about 1 s.
    from scipy.stats import binomtest

    interval = binomtest(int(outcomes.sum()), len(outcomes)).proportion_ci(0.95, method="wilson")
    return {
        "row_count": len(outcomes),
        "estimate": float(outcomes.mean()),
        "interval": [float(interval.low), float(interval.high)],
    }
