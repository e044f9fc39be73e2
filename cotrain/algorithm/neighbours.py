"""Nearest neighbour search: exact, or approximate with an HNSW index for large pools."""

import hashlib
import sys

import numpy as np
import torch

from cotrain.runtime.kernels import PackedLinear
from cotrain.runtime.progress import track_progress

MAX_EXACT_ROWS = 100_000  # exact search takes quadratic time

_MAX_BLOCK_DISTANCES = 2**24  # bounds the memory of exact search
_HNSW_BLOCK_ROWS = 8192  # rows added or queried between progress updates
_HNSW_M, _HNSW_EF_CONSTRUCTION, _HNSW_EF_SEARCH = 32, 40, 512
_PCA_COMPONENTS = 128  # each is quantised to 8 bits
_CANDIDATES_PER_NEIGHBOUR = 10
_MAX_CACHED_RESULTS = 2  # the train split and the validation split


class NeighbourCache:
    """The latest results of `find_nearest_rows`. A frozen encoder has the same features in every round."""

    def __init__(self) -> None:
        self._results: dict[tuple[object, ...], tuple[np.ndarray, np.ndarray]] = {}

    def find_nearest_rows(self, features: np.ndarray, neighbour_count: int) -> tuple[np.ndarray, np.ndarray]:
        digest = hashlib.sha256(np.ascontiguousarray(features).data).digest()
        key = digest, features.shape, features.dtype, neighbour_count
        if key not in self._results:
            if len(self._results) == _MAX_CACHED_RESULTS:
                del self._results[next(iter(self._results))]
            self._results[key] = find_nearest_rows(features, neighbour_count)
        return self._results[key]


def find_nearest_rows(features: np.ndarray, neighbour_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the Euclidean distances and indices of each row's nearest rows, itself included."""
    # On macOS the wheels of torch and faiss each bundle libomp, and a process that loads both crashes.
    is_exact = len(features) <= MAX_EXACT_ROWS or sys.platform == "darwin"
    search = _search_exact if is_exact else _search_approximate
    squared_distances, nearest = search(features, neighbour_count)
    # A row with more than `neighbour_count` duplicates may be missing from its own result.
    rows = np.arange(len(nearest))
    lacks_self = ~(nearest == rows[:, None]).any(axis=1)
    nearest[lacks_self, 0] = rows[lacks_self]
    return np.sqrt(squared_distances.clip(min=0)), nearest


def _search_exact(features: np.ndarray, neighbour_count: int) -> tuple[np.ndarray, np.ndarray]:
    points = torch.tensor(features, dtype=torch.float32)
    points -= points.mean(dim=0)  # small norms avoid catastrophic cancellation below
    norms = torch.einsum("nd,nd->n", points, points)
    squared_distances = torch.empty(len(points), neighbour_count)
    nearest = torch.empty(len(points), neighbour_count, dtype=torch.long)
    block_rows = max(1, _MAX_BLOCK_DISTANCES // len(points))
    compute_partial_distances = PackedLinear(points, norms)
    with track_progress("Finding neighbours", len(points)) as advance:
        for start in range(0, len(points), block_rows):
            block = slice(start, start + block_rows)
            partial_distances = compute_partial_distances(-2 * points[block])
            squared_distances[block], nearest[block] = partial_distances.topk(neighbour_count, largest=False)
            advance(len(partial_distances))
    return (squared_distances + norms[:, None]).numpy(), nearest.numpy()


def _search_approximate(features: np.ndarray, neighbour_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Retrieve candidates from an index of compressed rows, and rerank them by exact distance."""
    import faiss

    points = np.ascontiguousarray(features, dtype=np.float32)
    row_count, dimension = points.shape
    index = faiss.index_factory(dimension, f"PCAR{min(dimension, _PCA_COMPONENTS)},HNSW{_HNSW_M},SQ8")
    graph = faiss.downcast_index(index.index).hnsw
    candidate_count = _CANDIDATES_PER_NEIGHBOUR * neighbour_count
    graph.efConstruction, graph.efSearch = _HNSW_EF_CONSTRUCTION, max(_HNSW_EF_SEARCH, candidate_count)
    index.train(points[:: max(1, row_count // (4 * _HNSW_BLOCK_ROWS))])
    blocks = [slice(start, start + _HNSW_BLOCK_ROWS) for start in range(0, row_count, _HNSW_BLOCK_ROWS)]
    squared_distances = np.empty((row_count, neighbour_count), np.float32)
    nearest = np.empty((row_count, neighbour_count), np.int64)
    with track_progress("Finding neighbours", 2 * row_count) as advance:
        for block in blocks:
            index.add(points[block])
            advance(len(points[block]))
        for block in blocks:
            distances, candidates = index.search(points[block], candidate_count)
            arrays = map(faiss.swig_ptr, (distances, points[block], points, candidates))
            faiss.fvec_L2sqr_by_idx(*arrays, dimension, len(candidates), candidate_count)
            best = distances.argsort(axis=1, kind="stable")[:, :neighbour_count]
            squared_distances[block] = np.take_along_axis(distances, best, axis=1)
            nearest[block] = np.take_along_axis(candidates, best, axis=1)
            advance(len(candidates))
    # Fall back to exact search where the index returned too few rows, or missed the query row.
    has_failed = (nearest[:, -1] < 0) | (squared_distances[:, 0] > 0)
    if has_failed.any():
        squared_distances[has_failed], nearest[has_failed] = faiss.knn(
            points[has_failed], points, neighbour_count
        )
    return squared_distances, nearest
