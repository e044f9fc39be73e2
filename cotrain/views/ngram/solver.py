"""One-vs-rest linear SVMs with calibrated logits, in bounded time and memory."""

from collections.abc import Callable, Iterable
from itertools import pairwise

import numpy as np
from scipy import optimize, sparse, special
from sklearn.svm import LinearSVC

from cotrain.runtime.progress import track_progress

_MAX_MATRIX_ENTRIES = 20_000_000  # each takes 40 to 70 bytes, with its copies for liblinear
_MAX_ENTRY_VISITS = 2_000_000_000  # entries times classes, to which training time is proportional
_MIN_ROW_ENTRIES = 32
_MAX_WEIGHT_COUNT = 8_000_000
_CALIBRATION_SHARE = 0.2
_MIN_CALIBRATION_ROWS = 10
_DEFAULT_SCALE, _SCALE_BOUNDS = 3.0, (1.0, 50.0)  # the factor from margins to logits
_MIN_RELATIVE_PROBABILITY = 0.02  # a smaller share of a soft label is ignored
_ASSOCIATION_EXPONENT = 0.25  # of the G statistic, in a feature's scale
_ABSENT_CLASS_MARGIN = -10.0


def stack_training_rows(
    blocks: Iterable[sparse.csr_array], row_count: int, class_count: int
) -> sparse.csr_array:
    """Concatenate `blocks`. In a matrix that is too large to train on, rows keep their largest entries."""
    entry_budget = min(_MAX_MATRIX_ENTRIES, _MAX_ENTRY_VISITS // class_count)
    row_limit = max(_MIN_ROW_ENTRIES, entry_budget // row_count)
    pruned_blocks = []
    for block in blocks:
        for start, stop in pairwise(block.indptr):
            _keep_largest_entries(block.data[start:stop], row_limit)
        block.eliminate_zeros()
        pruned_blocks.append(block.copy())  # the copy releases the removed entries' memory
    matrix = sparse.vstack(pruned_blocks, format="csr", dtype=np.float64)
    matrix.indices, matrix.indptr = sparse.safely_cast_index_arrays(matrix)  # liblinear requires int32
    return matrix


def fit_linear_model(
    matrix: sparse.csr_array, probs: np.ndarray, row_weights: np.ndarray, penalty: float, seed: int
) -> tuple[sparse.csr_array, np.ndarray]:
    """Fit the (rows, classes) targets `probs`. Return the (features, classes) weight and bias of logits."""
    svm, labels = LinearSVC(C=1 / penalty, dual=True, tol=0.01, random_state=seed), probs.argmax(axis=1)
    order = np.random.default_rng(seed).permutation(len(labels))
    held_out, kept = np.split(order, [int(_CALIBRATION_SHARE * len(order))])
    held_out = held_out[np.isin(labels[held_out], labels[kept])]
    scale, is_calibrated = _DEFAULT_SCALE, len(held_out) >= _MIN_CALIBRATION_ROWS
    with track_progress("Training the n-gram model", probs.shape[1] * (1 + is_calibrated)) as advance:
        if is_calibrated:
            weight, bias = _fit_classes(svm, matrix, probs, row_weights, kept, advance)
            margins = (matrix[held_out].astype(np.float32) @ weight).toarray() + bias
            scale = _fit_scale(margins, labels[held_out])
        weight, bias = _fit_classes(svm, matrix, probs, row_weights, order, advance)
    return weight * np.float32(scale), bias * np.float32(scale)


def _fit_classes(
    svm: LinearSVC,
    matrix: sparse.csr_array,
    probs: np.ndarray,
    row_weights: np.ndarray,
    rows: np.ndarray,
    advance: Callable[[int], None],
) -> tuple[sparse.csr_array, np.ndarray]:
    """Fit one class at a time on `rows`, so that only its largest weights are kept in memory."""
    class_count = probs.shape[1]
    class_weights, bias = [], np.zeros(class_count, np.float32)
    for index, class_probs in enumerate(probs.T):
        # A row with a soft label is both a positive and a negative example, weighted by probability.
        min_probability = _MIN_RELATIVE_PROBABILITY * class_probs[rows].max()
        positives = rows[class_probs[rows] > min_probability]
        negatives = rows[class_probs[rows] < 1 - _MIN_RELATIVE_PROBABILITY]
        coefficients = np.zeros(matrix.shape[1], np.float32)
        if not len(positives):
            bias[index] = _ABSENT_CLASS_MARGIN
        elif len(negatives):
            indices = np.concatenate([positives, negatives])
            soft_counts = np.concatenate([class_probs[positives], 1 - class_probs[negatives]])
            class_matrix = matrix[indices]
            scales = _compute_feature_scales(class_matrix, soft_counts, len(positives))
            class_matrix.data *= scales[class_matrix.indices]
            is_positive = np.arange(len(indices)) < len(positives)
            svm.fit(class_matrix, is_positive, sample_weight=row_weights[indices] * soft_counts)
            coefficients[:], bias[index] = svm.coef_[0] * scales, svm.intercept_[0]
            _keep_largest_entries(coefficients, _MAX_WEIGHT_COUNT // class_count)
        class_weights.append(sparse.csr_array(coefficients[None]))
        advance(1)
    return sparse.vstack(class_weights, format="csr").T.tocsr(), bias


def _compute_feature_scales(
    matrix: sparse.csr_array, soft_counts: np.ndarray, positive_count: int
) -> np.ndarray:
    """Return a factor per feature that grows with its association with the first `positive_count` rows.

    Without it, the L2 penalty favours many rare n-grams over one frequent n-gram that decides the class.
    """
    class_counts = np.zeros((len(soft_counts), 2))
    class_counts[:positive_count, 0], class_counts[positive_count:, 1] = np.split(
        soft_counts, [positive_count]
    )
    presence = sparse.csr_array(
        (np.ones_like(matrix.data), matrix.indices, matrix.indptr), shape=matrix.shape
    )
    observed, totals = (presence.T @ class_counts).T, class_counts.sum(axis=0)
    expected = np.outer(totals / totals.sum(), observed.sum(axis=0))
    g_statistic = 2 * special.rel_entr(observed, expected).sum(axis=0)
    scales = (1 + g_statistic.clip(min=0)) ** _ASSOCIATION_EXPONENT
    scaled_norm = np.linalg.norm(matrix.data * scales[matrix.indices])
    return scales * (np.linalg.norm(matrix.data) / scaled_norm if scaled_norm else 1)


def _fit_scale(margins: np.ndarray, labels: np.ndarray) -> float:
    """Return the factor of `margins` that minimizes the cross-entropy on held-out rows."""
    rows, smoothing = np.arange(len(labels)), 1 / (len(labels) + 2)
    competitors = margins.copy()
    competitors[rows, labels] = -np.inf
    # As in Platt scaling, smoothed targets keep the factor finite if every held-out row is correct.
    target_margins = (1 - smoothing) * margins[rows, labels] + smoothing * competitors.max(axis=1)

    def compute_loss(scale: float) -> float:
        return float((special.logsumexp(np.float32(scale) * margins, axis=1) - scale * target_margins).mean())

    result = optimize.minimize_scalar(compute_loss, bounds=_SCALE_BOUNDS, options={"xatol": 0.01})
    return float(result.x)


def _keep_largest_entries(values: np.ndarray, keep_count: int) -> None:
    """Set all but the `keep_count` entries of largest magnitude to zero, in place."""
    if len(values) > keep_count:
        values[np.argpartition(np.abs(values), -keep_count)[:-keep_count]] = 0
