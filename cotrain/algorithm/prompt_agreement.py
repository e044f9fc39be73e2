"""Inter-prompt agreement, which indicates without gold labels whether one prompt per row is enough."""

import numpy as np

_MIN_AGREEMENT = 0.85
_DECISION_STANDARD_ERRORS = 2
_PRIMARY_PROMPT_TOLERANCE = 0.1


def compute_row_agreement(probs: np.ndarray) -> np.ndarray:
    """Return, per row, the probability that labels drawn from two different prompts are equal.

    `probs` is (rows, prompts, classes). A row with one answer is compared with that answer itself, and a
    row with none is omitted.
    """
    probs = probs[probs.any(axis=(1, 2))]
    answer_counts = probs.any(axis=2).sum(axis=1)
    self_products = np.square(probs).sum(axis=(1, 2))
    cross_products = np.square(probs.sum(axis=1)).sum(axis=1) - self_products
    pair_counts = answer_counts * (answer_counts - 1)
    return np.where(pair_counts > 0, cross_products / pair_counts.clip(min=1), self_products)


def is_consistent(row_agreement: np.ndarray) -> bool:
    return bool(len(row_agreement) and row_agreement.mean() >= _MIN_AGREEMENT)


def is_conclusive(row_agreement: np.ndarray) -> bool:
    """Return whether more rows are unlikely to change the result of `is_consistent`."""
    if len(row_agreement) < 2:
        return False
    standard_error = row_agreement.std(ddof=1) / np.sqrt(len(row_agreement))
    return bool(abs(row_agreement.mean() - _MIN_AGREEMENT) > _DECISION_STANDARD_ERRORS * standard_error)


def rank_prompts(probs: np.ndarray) -> np.ndarray:
    """Return the prompt indices in their own order, with those that often abstain or disagree last."""
    agreement = (probs * probs.mean(axis=1, keepdims=True)).sum(axis=2).mean(axis=0)
    return np.argsort(agreement < agreement.max() - _PRIMARY_PROMPT_TOLERANCE, kind="stable")
