"""Confidence intervals and per-class metrics of a confusion matrix."""

import numpy as np

from cotrain.evaluation.metrics import compute_rates

_RESAMPLE_COUNT = 4000
_TAIL_PROBABILITY = 0.025


def compute_intervals(matrix: np.ndarray, seed: int = 0) -> dict[str, tuple[float, float]]:
    """Return a 95% interval for each metric of `compute_rates`, from a Bayesian bootstrap of `matrix`.

    The lower bound is sampled with one extra incorrect observation, and the upper bound with one extra
    correct one. An error-free sample thus has a non-zero width, and accuracy gets the Clopper-Pearson
    interval.
    """
    generator = np.random.default_rng(seed)
    nonzero_indices, has_support = np.nonzero(matrix), matrix.any(axis=1)
    is_correct = np.eye(len(matrix), len(matrix) + 1, dtype=np.bool_)
    # The extra observation must not add a class, which would change the terms of the macro averages.
    is_allowed = np.outer(has_support, np.append(has_support, True) | matrix.any(axis=0))

    def sample_rates(extra_cell_mask: np.ndarray) -> list[dict[str, float]]:
        samples = []
        for row, column in generator.choice(np.argwhere(extra_cell_mask), _RESAMPLE_COUNT):
            weights = np.zeros(matrix.shape)
            weights[nonzero_indices] = generator.gamma(matrix[nonzero_indices])
            weights[row, column] += generator.exponential()
            samples.append(compute_rates(weights))
        return samples

    lower_samples = sample_rates(is_allowed & ~is_correct)
    upper_samples = sample_rates(is_allowed & is_correct)
    return {
        name: (
            min(value, float(np.quantile([sample[name] for sample in lower_samples], _TAIL_PROBABILITY))),
            max(value, float(np.quantile([sample[name] for sample in upper_samples], 1 - _TAIL_PROBABILITY))),
        )
        for name, value in compute_rates(matrix).items()
    }


def compute_class_metrics(matrix: np.ndarray) -> list[dict[str, float | None]]:
    """Return each class's support, precision, recall and F1. A metric with a zero denominator is None."""
    counts = np.diag(matrix).tolist(), matrix.sum(axis=1).tolist(), matrix.sum(axis=0)[:-1].tolist()
    return [
        {
            "rows": support,
            "precision": true_positives / predicted if predicted else None,
            "recall": true_positives / support if support else None,
            "f1": 2 * true_positives / (support + predicted) if support + predicted else None,
        }
        for true_positives, support, predicted in zip(*counts, strict=True)
    ]
