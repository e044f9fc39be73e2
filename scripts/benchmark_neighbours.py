"""Time the cut statistic by exact search and through faiss, and compare what the two select.

    python scripts/benchmark_neighbours.py ROWS... [--features FILE.npy]

Each search runs in a separate process, whose peak memory includes its imports and the features.
"""

import argparse
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np

CLASS_COUNT, LABEL_NOISE, NEIGHBOUR_COUNT = 4, 0.1, 20
COVERAGES = 0.1, 0.3, 0.5, 0.9
FEATURE_COUNT, FACTOR_COUNT, CLUSTER_COUNT = 768, 64, 200


def make_features(row_count: int, file: Path | None) -> np.ndarray:
    """Sample rows from `file`, or else generate overlapping clusters in a low-dimensional subspace."""
    generator = np.random.default_rng(0)
    if file:
        stored = np.load(file)
        return stored[generator.choice(len(stored), row_count, replace=False)]
    factors = generator.standard_normal((row_count, FACTOR_COUNT), dtype=np.float32)
    factors += (
        generator.standard_normal((CLUSTER_COUNT, FACTOR_COUNT), dtype=np.float32)[
            np.arange(row_count) % CLUSTER_COUNT
        ]
        / 2
    )
    return (
        factors
        @ generator.standard_normal((FACTOR_COUNT, FEATURE_COUNT), dtype=np.float32)
        / FEATURE_COUNT**0.5
    )


def make_labels(features: np.ndarray) -> np.ndarray:
    """Return a linear classifier's labels, with a fraction replaced by random ones."""
    generator = np.random.default_rng(1)
    directions = features[generator.choice(len(features), CLASS_COUNT, replace=False)] - features.mean(axis=0)
    logits = features @ directions.T
    labels = (logits - logits.mean(axis=0)).argmax(axis=1)
    is_noisy = generator.random(len(labels)) < LABEL_NOISE
    return np.where(is_noisy, generator.integers(CLASS_COUNT, size=len(labels)), labels)


def measure_search(
    row_count: int, file: Path | None, exact: bool
) -> tuple[float, float, float, list[np.ndarray]]:
    """Return the seconds, CPU seconds, peak memory in GB, and the indices selected at each coverage."""
    from cotrain.algorithm import neighbours
    from cotrain.algorithm.selectors import compute_cut_statistic, select_lowest_scores

    neighbours.MAX_EXACT_ROWS = row_count if exact else 0
    features = make_features(row_count, file)
    labels = make_labels(features)
    started, cpu_started = time.perf_counter(), time.process_time()
    scores = compute_cut_statistic(features, labels, NEIGHBOUR_COUNT)
    seconds = time.perf_counter() - started, time.process_time() - cpu_started
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)
    return (
        *seconds,
        peak,
        [select_lowest_scores(scores, labels, coverage, by_class=True) for coverage in COVERAGES],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sizes", nargs="+", type=int, metavar="ROWS")
    parser.add_argument("--features", type=Path, metavar="FILE.npy", help="by default synthetic, 768 wide")
    parser.add_argument("--exact-up-to", type=int, default=200_000, metavar="ROWS", help="by default 200000")
    options = parser.parse_args()
    if options.features and max(options.sizes) > (
        available_rows := len(np.load(options.features, mmap_mode="r"))
    ):
        parser.error(f"{options.features} has only {available_rows:,} rows")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for row_count in options.sizes:
            selected = {}
            for name in ("exact", "faiss") if row_count <= options.exact_up_to else ("faiss",):
                job = pool.submit(measure_search, row_count, options.features, name == "exact")
                seconds, cpu, peak, selected[name] = job.result()
                print(f"{row_count:,} rows, {name}: {seconds:.1f} s, {cpu:.1f} s of CPU, peak {peak:.2f} GB")
            if "exact" in selected:
                for coverage, exact, approximate in zip(COVERAGES, *selected.values(), strict=True):
                    recall = np.isin(exact, approximate).mean()
                    print(f"  coverage {coverage}: {recall:.1%} of the exact selection")


if __name__ == "__main__":
    main()
