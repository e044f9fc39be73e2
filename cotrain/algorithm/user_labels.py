"""Labels that the user gave for training. They are a class index for each pool row, or -1 for none."""

from dataclasses import replace

import numpy as np

from cotrain.types import Lesson, Predictions


def apply_user_labels(predictions: Predictions, user_labels: np.ndarray | None) -> Predictions:
    """Replace the probabilities of each labelled row with its label."""
    if user_labels is None:
        return predictions
    one_hot = user_labels[:, None] == np.arange(predictions.probs.shape[1])
    probs = np.where(user_labels[:, None] >= 0, one_hot, predictions.probs)
    return replace(predictions, probs=probs.astype(np.float32))


def add_user_rows(lesson: Lesson, user_labels: np.ndarray | None) -> Lesson:
    """Move every labelled row into the training split, whether or not it was selected."""
    if user_labels is None:
        return lesson
    rows = np.flatnonzero(user_labels >= 0)
    return Lesson(np.union1d(lesson.train, rows), np.setdiff1d(lesson.validation, rows), lesson.probs)
