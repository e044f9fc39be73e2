import sys

import numpy as np
import pytest

from cotrain.algorithm import neighbours
from cotrain.algorithm.neighbours import find_nearest_rows
from cotrain.algorithm.selectors import CutStatisticSelector
from cotrain.types import Predictions

POINTS = np.random.default_rng(0).normal(size=(1500, 24))


@pytest.fixture
def enable_faiss(monkeypatch):
    if sys.platform == "darwin":
        pytest.skip("faiss cannot share a process with torch on macOS")

    def force_approximate_search():
        monkeypatch.setattr(neighbours, "MAX_EXACT_ROWS", 0)
        monkeypatch.setattr(neighbours, "_HNSW_BLOCK_ROWS", 400)
        monkeypatch.delattr(neighbours, "_search_exact")

    return force_approximate_search


def test_faiss_selection_overlaps_exact_selection(enable_faiss):
    predictions = Predictions(np.eye(3)[POINTS[:, :3].argmax(axis=1)], POINTS)
    exact = CutStatisticSelector(20, True)(predictions, 0.3)
    enable_faiss()
    assert np.isin(exact, CutStatisticSelector(20, True)(predictions, 0.3)).mean() >= 0.95


def test_faiss_recall_is_high_within_dense_high_dimensional_clusters(enable_faiss):
    centres = 50 * np.eye(6)[np.arange(len(POINTS)) % 4]
    points = (centres + POINTS[:, :6]) @ np.random.default_rng(1).normal(size=(6, 200))
    exact = find_nearest_rows(points, 20)[1]
    enable_faiss()
    assert (exact[:, :, None] == find_nearest_rows(points, 20)[1][:, None]).any(axis=2).mean() >= 0.99


def test_faiss_result_is_independent_of_thread_count(enable_faiss, monkeypatch):
    import faiss

    enable_faiss()
    # A sparse graph has low recall, so a difference between two graphs changes the result.
    monkeypatch.setattr(neighbours, "_HNSW_M", 4)
    monkeypatch.setattr(neighbours, "_HNSW_EF_SEARCH", 1)
    monkeypatch.setattr(neighbours, "_CANDIDATES_PER_NEIGHBOUR", 1)
    original_thread_count, results = faiss.omp_get_max_threads(), []
    try:
        for thread_count in (1, 3):
            faiss.omp_set_num_threads(thread_count)
            results.append(find_nearest_rows(POINTS, 20))
    finally:
        faiss.omp_set_num_threads(original_thread_count)
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("approximate", [False, True])
@pytest.mark.parametrize("duplicate_count", [1, 100, 300])
def test_neighbours_are_distinct_and_include_query_row(enable_faiss, approximate, duplicate_count):
    if approximate:
        enable_faiss()
    points = np.tile(POINTS[: 300 // duplicate_count], (duplicate_count, 1))
    distances, nearest = find_nearest_rows(points, 20)
    assert all(row in indices and len(set(indices)) == 20 for row, indices in enumerate(nearest))
    assert nearest.min() >= 0
    np.testing.assert_allclose(
        distances, np.linalg.norm(points[nearest] - points[:, None], axis=2), atol=0.01
    )


def test_faiss_falls_back_to_exact_search_for_unreachable_rows(enable_faiss, monkeypatch):
    expected = np.sort(np.linalg.norm(POINTS[:200, None] - POINTS[:200], axis=2), axis=1)
    enable_faiss()
    monkeypatch.setattr(neighbours, "_HNSW_M", 2)
    monkeypatch.setattr(neighbours, "_HNSW_EF_CONSTRUCTION", 1)
    np.testing.assert_allclose(find_nearest_rows(POINTS[:200], 200)[0], expected, atol=0.01)


def test_faiss_is_never_imported_on_macos(monkeypatch):
    expected = find_nearest_rows(POINTS, 20)
    monkeypatch.setattr(neighbours, "MAX_EXACT_ROWS", 0)
    monkeypatch.setitem(sys.modules, "faiss", None)  # importing it now raises
    monkeypatch.setattr(sys, "platform", "darwin")
    np.testing.assert_array_equal(find_nearest_rows(POINTS, 20), expected)


def test_selector_repeats_search_only_for_changed_features(monkeypatch):
    searched_shapes = []

    def record_search(features, neighbour_count):
        searched_shapes.append(features.shape)
        return find_nearest_rows(features, neighbour_count)

    monkeypatch.setattr(neighbours, "find_nearest_rows", record_search)
    selector, points = CutStatisticSelector().bind_context(), POINTS[:200].copy()
    for column in range(3):
        predictions = Predictions(np.eye(2)[(points[:, column] > 0).astype(int)], points.copy())
        selector(predictions[np.arange(50)], 0.5)
        selected = selector(predictions, 0.5)
    assert searched_shapes == [(50, 24), (200, 24)]
    np.testing.assert_array_equal(selected, CutStatisticSelector()(predictions, 0.5))
    searched_shapes.clear()
    predictions.features[0, 0] += 1
    selector(predictions, 0.5)
    assert searched_shapes == [(200, 24)]
