"""Classification metrics against gold labels.

They are computed from a confusion matrix, because the bootstrap in `intervals` evaluates thousands of
weighted matrices. tests/evaluation/test_metrics.py checks them against scikit-learn.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cotrain.types import Predictions

_CALIBRATION_BIN_COUNT = 10


def compute_confusion_matrix(y_true: np.ndarray, y_pred: np.ndarray, class_count: int) -> np.ndarray:
    """Return counts of shape (class_count, class_count + 1). The last column counts abstentions (-1)."""
    column_count = class_count + 1
    flat_indices = y_true * column_count + y_pred % column_count
    return np.bincount(flat_indices, minlength=class_count * column_count).reshape(class_count, column_count)


def compute_rates(matrix: np.ndarray) -> dict[str, float]:
    """Return the accuracy, macro-F1 and balanced accuracy of a confusion `matrix`.

    Macro-F1 averages over the classes that are true or predicted, and balanced accuracy over the true ones.
    """
    true_positives, support, predicted = np.diag(matrix), matrix.sum(axis=1), matrix.sum(axis=0)[:-1]
    is_present = support + predicted > 0
    return {
        "accuracy": float(true_positives.sum() / support.sum()),
        "macro_f1": float((2 * true_positives[is_present] / (support + predicted)[is_present]).mean()),
        "balanced_accuracy": float((true_positives[support > 0] / support[support > 0]).mean()),
    }


def compute_scores(gold: np.ndarray | None, predictions: Predictions) -> dict[str, Any] | None:
    """Return all metrics on the rows with a `gold` label, or None without any. An abstention is an error."""
    if gold is None or not (labelled_indices := np.flatnonzero(gold >= 0)).size:
        return None
    gold, predictions = gold[labelled_indices], predictions[labelled_indices]
    matrix = compute_confusion_matrix(gold, predictions.labels, predictions.probs.shape[1])
    bin_indices = np.minimum(
        (predictions.confidence * _CALIBRATION_BIN_COUNT).astype(int), _CALIBRATION_BIN_COUNT - 1
    )
    row_counts, confidence_sums, correct_counts = (
        np.bincount(bin_indices, weights, _CALIBRATION_BIN_COUNT)
        for weights in (None, predictions.confidence, predictions.labels == gold)
    )
    return {
        **compute_rates(matrix),
        "ece": float(np.abs(confidence_sums - correct_counts).sum() / len(gold)),
        "confusion": matrix.tolist(),
        "calibration": {
            "rows": row_counts.tolist(),
            "confidence_sum": confidence_sums.tolist(),
            "right": correct_counts.tolist(),
        },
    }


def compute_label_quality(
    gold: np.ndarray | None, pseudo_labels: np.ndarray, selected_indices: np.ndarray, classes: Sequence[str]
) -> dict[str, dict[str, float | None]] | None:
    """Return each class's precision among the selected `pseudo_labels`, and their recall over the pool."""
    if gold is None or not (gold >= 0).any():
        return None
    indices = selected_indices[gold[selected_indices] >= 0]
    matrix = compute_confusion_matrix(gold[indices], pseudo_labels[indices], len(classes))
    denominators = {
        "precision": matrix.sum(axis=0),
        "recall": np.bincount(gold[gold >= 0], minlength=len(classes)),
    }
    return {
        metric: {
            name: float(matrix[index, index] / totals[index]) if totals[index] else None
            for index, name in enumerate(classes)
        }
        for metric, totals in denominators.items()
    }
