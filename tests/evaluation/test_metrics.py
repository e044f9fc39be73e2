"""cotrain's metrics, against scikit-learn's."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics

from cotrain.evaluation.intervals import compute_class_metrics
from cotrain.evaluation.metrics import compute_confusion_matrix, compute_label_quality, compute_scores
from cotrain.types import Predictions, normalised

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # scikit-learn warns about absent classes
given_problem = given(row_count=st.integers(1, 40), class_count=st.integers(2, 6), seed=st.integers(0, 99))
hypothesis_settings = settings(max_examples=40, derandomize=True, deadline=None, database=None)


def create_problem(row_count, class_count, seed):
    """Return gold labels, and predictions of which about a fifth are abstentions."""
    generator = np.random.default_rng(seed)
    probabilities = normalised(generator.random((row_count, class_count)))
    probabilities[generator.random(row_count) < 0.2] = 0
    return generator.integers(class_count, size=row_count), Predictions(probabilities)


def replace_none_with_nan(values):
    return [np.nan if value is None else value for value in values]


@hypothesis_settings
@given_problem
def test_scores_match_scikit_learn(row_count, class_count, seed):
    y_true, predictions = create_problem(row_count, class_count, seed)
    scores, y_pred = compute_scores(y_true, predictions), predictions.labels
    present_classes = sorted({*y_true, *y_pred} - {-1})
    macro_f1 = metrics.f1_score(y_true, y_pred, labels=present_classes, average="macro")
    matrix = metrics.confusion_matrix(y_true, y_pred, labels=[*range(class_count), -1])
    assert scores["accuracy"] == pytest.approx(metrics.accuracy_score(y_true, y_pred))
    assert scores["macro_f1"] == pytest.approx(macro_f1)
    assert scores["balanced_accuracy"] == pytest.approx(metrics.balanced_accuracy_score(y_true, y_pred))
    assert scores["confusion"] == matrix[:-1].tolist()


@hypothesis_settings
@given_problem
def test_class_metrics_match_scikit_learn(row_count, class_count, seed):
    y_true, predictions = create_problem(row_count, class_count, seed)
    class_metrics = compute_class_metrics(compute_confusion_matrix(y_true, predictions.labels, class_count))
    expected = metrics.precision_recall_fscore_support(
        y_true, predictions.labels, labels=range(class_count), zero_division=np.nan
    )
    for key, expected_values in zip(("precision", "recall", "f1", "rows"), expected, strict=True):
        values = replace_none_with_nan(entry[key] for entry in class_metrics)
        np.testing.assert_allclose(values, expected_values)


@hypothesis_settings
@given_problem
def test_label_quality_matches_scikit_learn(row_count, class_count, seed):
    y_true, predictions = create_problem(row_count, class_count, seed)
    is_selected = predictions.answered & (np.arange(row_count) % 3 > 0)
    classes = list(map(str, range(class_count)))
    quality = compute_label_quality(y_true, predictions.labels, np.flatnonzero(is_selected), classes)
    y_pred = np.where(is_selected, predictions.labels, -1)
    for key, metric in ("precision", metrics.precision_score), ("recall", metrics.recall_score):
        expected = metric(y_true, y_pred, labels=range(class_count), average=None, zero_division=np.nan)
        np.testing.assert_allclose(replace_none_with_nan(quality[key].values()), expected)


def test_scores_count_abstention_as_error_and_skip_unlabelled_rows():
    predictions = Predictions(np.array([[0.75, 0.25], [0.75, 0.25], [0, 0], [0.1, 0.9]]))
    scores = compute_scores(np.array([0, 1, 1, -1]), predictions)
    assert scores["confusion"] == [[1, 0, 0], [1, 0, 1]]
    assert (scores["accuracy"], scores["ece"]) == pytest.approx((1 / 3, 0.5 / 3))
    assert compute_scores(np.full(4, -1), predictions) is None


def test_label_quality_is_none_for_zero_denominator():
    quality = compute_label_quality(
        np.array([0, 0, 1, 1]), np.array([0, 0, 0, 1]), np.array([0, 2]), ["a", "b"]
    )
    assert quality == {"precision": {"a": 0.5, "b": None}, "recall": {"a": 0.5, "b": 0}}
