"""How well an encoder's features predict its teacher's labels on held-out rows.

A classifier can memorise a small pool, so its agreement with the teacher on that pool is uninformative.
The scores here come from ridge regression, with each row left out in turn.
"""

import itertools
from dataclasses import dataclass

import numpy as np

_MAX_ROWS = 1000  # the solve is cubic in the row count
_PERMUTATION_COUNT = 199
_MIN_PAIR_CLASS_ROWS = 30
_MIN_PAIR_ROW_FRACTION = 1 / 3


@dataclass(frozen=True)
class TeacherFit:
    """Scores are Somers' D, which is 2 * AUC - 1: 0 by chance and 1 for a perfect ranking."""

    row_count: int  # distinct labelled rows, up to _MAX_ROWS
    score: float  # each class against the rest, weighted by the classes' row counts
    p_value: float  # of a score this high with permuted labels
    pair_scores: dict[tuple[int, int], float]  # one class against another, for the large pairs


def compute_teacher_fit(
    features: np.ndarray, initial_labels: np.ndarray, final_labels: np.ndarray
) -> TeacherFit:
    """Score `features` against the prompt model's labels before and after co-training, keeping the better.

    A label of -1 is an abstention. `p_value` uses only `initial_labels`, which the encoder did not affect.
    """
    generator = np.random.default_rng(0)
    rows = sample_distinct_rows(features, initial_labels, final_labels, generator)
    if len(rows) < 3:
        return TeacherFit(len(rows), 0.0, 1.0, {})
    weights = compute_leave_one_out_weights(features[rows])
    initial_labels, final_labels = initial_labels[rows], final_labels[rows]
    initial_score = _score_classes(weights, initial_labels)
    exceeding_count = sum(
        _score_classes(weights, generator.permutation(initial_labels)) >= initial_score
        for _ in range(_PERMUTATION_COUNT)
    )
    initial_pairs = _score_pairs(weights, initial_labels)
    pair_scores = {
        pair: max(score, initial_pairs.get(pair, score))
        for pair, score in _score_pairs(weights, final_labels).items()
    }
    score = max(initial_score, _score_classes(weights, final_labels))
    return TeacherFit(len(rows), score, (1 + exceeding_count) / (1 + _PERMUTATION_COUNT), pair_scores)


def sample_distinct_rows(
    features: np.ndarray, initial_labels: np.ndarray, final_labels: np.ndarray, generator: np.random.Generator
) -> np.ndarray:
    """Return the indices of up to `_MAX_ROWS` distinct rows that have both labels."""
    rows = generator.permutation(np.flatnonzero((initial_labels >= 0) & (final_labels >= 0)))
    # Duplicates predict each other regardless of the teacher's accuracy, so each counts once.
    distinct_rows = {(features[row].tobytes(), initial_labels[row]): row for row in rows[: 100 * _MAX_ROWS]}
    return np.array(list(distinct_rows.values())[:_MAX_ROWS], dtype=int)


def compute_leave_one_out_weights(features: np.ndarray, penalty: float = 1.0) -> np.ndarray:
    """Return W, (rows, rows), such that W @ targets is each row's ridge prediction from the other rows.

    `penalty` is relative to the mean squared norm of the centred features.
    """
    features = features.astype(np.float64)
    centred, row_count = features - features.mean(axis=0), len(features)
    gram = centred @ centred.T
    inverse = np.linalg.inv(gram / max(gram.diagonal().mean(), 1e-30) + penalty * np.eye(row_count))
    weights = -inverse / inverse.diagonal()[:, None]
    np.fill_diagonal(weights, 0)
    # With rows that sum to 0, the other rows' class counts do not reveal a row's own label.
    weights -= weights.sum(axis=1, keepdims=True) / (row_count - 1)
    np.fill_diagonal(weights, 0)
    return weights


def _score_classes(weights: np.ndarray, labels: np.ndarray) -> float:
    masks = labels == np.unique(labels)[:, None]
    if len(masks) < 2:
        return 0.0
    scores = [
        _compute_somers_d(values[mask], values[~mask])
        for values, mask in zip(masks @ weights.T, masks, strict=True)
    ]
    return float(np.average(scores, weights=masks.sum(axis=1)))


def _score_pairs(weights: np.ndarray, labels: np.ndarray) -> dict[tuple[int, int], float]:
    counts, scores = np.bincount(labels), {}
    for first, second in itertools.combinations(np.flatnonzero(counts >= _MIN_PAIR_CLASS_ROWS).tolist(), 2):
        if counts[first] + counts[second] >= _MIN_PAIR_ROW_FRACTION * len(labels):
            values = weights @ ((labels == first) / counts[first] - (labels == second) / counts[second])
            scores[first, second] = _compute_somers_d(values[labels == first], values[labels == second])
    return scores


def _compute_somers_d(positives: np.ndarray, negatives: np.ndarray) -> float:
    negatives = np.sort(negatives)
    ranks = np.searchsorted(negatives, positives, "left") + np.searchsorted(negatives, positives, "right")
    return float(ranks.mean() / len(negatives) - 1)
