import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cotrain.algorithm import schedules
from cotrain.algorithm.pseudo_labeling import PseudoLabeler, draw_validation_mask
from cotrain.algorithm.selectors import ConfidenceSelector, CutStatisticSelector, compute_cut_statistic
from cotrain.types import Predictions, UserError, normalised
from tests.factories import create_examples


def create_random_predictions(row_count, class_count, seed):
    generator = np.random.default_rng(seed)
    return Predictions(
        normalised(generator.random((row_count, class_count))), generator.normal(size=(row_count, 5))
    )


def test_blockwise_cut_statistic_matches_formula(monkeypatch):
    monkeypatch.setattr("cotrain.algorithm.neighbours._MAX_BLOCK_DISTANCES", 400)
    predictions = create_random_predictions(60, 3, 0)
    points, labels, expected = predictions.features + 100, predictions.labels, []
    for point, label in zip(points, labels, strict=True):
        distances = np.linalg.norm(points - point, axis=1)
        nearest = distances.argsort()[:20]
        w, p = 1 / (1 + distances[nearest]), (labels == label).mean()
        expected.append((w @ (labels[nearest] != label) - (1 - p) * w.sum()) / math.sqrt(p * (1 - p) * w @ w))
    np.testing.assert_allclose(compute_cut_statistic(points, labels, 20), expected, atol=5e-3)


def test_cut_statistic_excludes_flipped_labels():
    gold = np.arange(200) % 2
    features = np.random.default_rng(0).normal(size=(200, 4)) + 5 * gold[:, None]
    labels = np.r_[1 - gold[:20], gold[20:]]
    assert CutStatisticSelector(20, False)(Predictions(np.eye(2)[labels], features), 0.9).tolist() == list(
        range(20, 200)
    )


def test_cut_statistic_is_zero_for_one_class_and_identical_rows():
    assert compute_cut_statistic(np.ones((3, 2)), np.zeros(3, dtype=int), 20).tolist() == [0, 0, 0]


def test_confidence_selector_reserves_best_row_of_each_class():
    first = np.array([0.9, 0.99, 0.45, 0.8, 0.4, 0.95])
    predictions = Predictions(np.c_[first, 1 - first])
    assert ConfidenceSelector(0, False)(predictions, 0.5).tolist() == [0, 1, 5]
    assert ConfidenceSelector(0.01, False)(predictions, 0.5).tolist() == [1, 4, 5]


def test_tie_breaking_is_independent_of_row_order():
    selected = ConfidenceSelector(0, True)(Predictions(np.tile([1.0, 0.0], (1000, 1))), 0.2)
    assert 400 < selected.mean() < 600


@given(st.integers(1, 60), st.integers(2, 5), st.floats(0.01, 1), st.booleans(), st.integers(0, 99))
def test_selections_have_expected_size_and_are_nested_by_coverage(
    row_count, class_count, coverage, by_class, seed
):
    predictions = create_random_predictions(row_count, class_count, seed)
    counts = np.unique(predictions.labels, return_counts=True)[1] if by_class else [row_count]
    for selector in (ConfidenceSelector(0, by_class), CutStatisticSelector(20, by_class)):
        selected = selector(predictions, coverage)
        assert (
            len(set(selected))
            == len(selected)
            == sum(max(1, int(count * coverage + 1e-9)) for count in counts)
        )
        assert set(selector(predictions, coverage / 2)) <= set(selected)
        assert selector(predictions, 1).tolist() == list(range(row_count))


@given(st.lists(st.sampled_from(["a", "A ", "b", "c", "d", "e", "f"]), min_size=1), st.integers(0, 99))
def test_validation_mask_keeps_duplicates_in_one_split(texts, seed):
    is_held_out = draw_validation_mask(create_examples(texts), 0.4, seed)
    names = np.array([text.strip().lower() for text in texts])
    assert not set(names[is_held_out]) & set(names[~is_held_out]) and not is_held_out.all()


@pytest.mark.parametrize("redraw", [False, True])
def test_pseudo_labeler_selects_in_each_split_and_excludes_abstentions(redraw):
    pool, predictions = create_examples(map(str, range(100))), create_random_predictions(100, 2, 0)
    predictions.probs[:10] = 0
    first, second = (
        PseudoLabeler(ConfidenceSelector(0, False), 0.2, redraw)(pool, predictions, 1, (0, n)) for n in (1, 2)
    )
    assert sorted([*first.train, *first.validation]) == list(range(10, 100))
    assert (first.validation.tolist() != second.validation.tolist()) == redraw


def test_schedules_return_expected_coverages():
    assert schedules.LinearSchedule(5, 0.5, 0.1).bind_context() == [0.5, 0.6, 0.7, 0.8, 0.9]
    assert schedules.RampSchedule(3, 0.2, 0.9, None).bind_context() == [0.2, 0.55, 0.9]
    assert (
        schedules.ListSchedule([0.3, 1], None).bind_context() == [0.3, 1]
        and schedules.LinearSchedule(0, 0.5, 0.1).bind_context() == []
    )
    with pytest.raises(UserError, match=r"1\.1 in round 7"):
        schedules.LinearSchedule(7, 0.5, 0.1).bind_context()


def run_labeler_with_output(output):
    def custom_selector(predictions, coverage):
        return output

    labeler = PseudoLabeler(custom_selector, 0.0, False)
    return labeler(create_examples("abcde"), create_random_predictions(5, 2, 0), 0.5, (0, 0)).train.tolist()


@pytest.mark.parametrize(
    "output", [[1, 3], (1, 3), range(1, 4, 2), np.uint8([1, 3]), np.arange(5) % 2 == 1, (np.array([1, 3]),)]
)
def test_selector_may_return_indices_or_boolean_mask(output):
    assert run_labeler_with_output(output) == [1, 3]


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (None, "returned None"),
        (3, "type int"),
        ({1, 2}, "type set"),
        ([[1], [2, 3]], "type list"),
        ([0, 1, 1, 0, 1], "a mask of 0s and 1s"),
        ([2, 2], "duplicate indices"),
        ([0, 5], "the index 5"),
        ([-1], "the index -1"),
        ([0.0, 1.0], "float64"),
        ([True, False], "bool with shape"),
        ([[0, 1], [2, 3]], r"shape \(2, 2\)"),
        ([], "selected none of 5 rows"),
    ],
)
def test_invalid_selector_output_is_refused_with_selector_name(output, message):
    with pytest.raises(UserError, match=f"custom_selector .*{message}"):
        run_labeler_with_output(output)
