from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cotrain.algorithm.diagnostics import (
    ModelSelectionResult,
    check_teacher_fit,
    compute_mean_kappa,
    select_final_model,
)
from cotrain.algorithm.steps import Step
from cotrain.algorithm.teacher_fit import compute_teacher_fit
from cotrain.types import Predictions

CLASSES = "bug", "billing", "other"


def create_step(round_number, labels, class_count=3):
    output = Predictions(np.eye(class_count)[labels])
    return Step(Path(), "encoder", round_number, None, 0, output, output, None)


def create_clusters(seed, row_count=400):
    generator = np.random.default_rng(seed)
    gold = generator.choice(3, row_count, p=[0.7, 0.2, 0.1])
    return generator, gold, 4 * np.eye(3, 8)[gold] + generator.normal(size=(row_count, 8))


@given(st.integers(0, 10**6))
def test_signal_is_low_for_imbalanced_noise_and_high_for_noisy_gold_labels(seed):
    generator, gold, features = create_clusters(seed)
    noise = generator.permutation(gold)
    assert abs(compute_mean_kappa(noise, features, None)) < 0.1
    assert (
        compute_mean_kappa(np.where(generator.random(len(gold)) < 0.25, noise, gold), features, None) > 0.25
    )


def test_signal_ignores_duplicate_rows():
    generator, gold, features = create_clusters(0)
    assert compute_mean_kappa(generator.permutation(gold).repeat(30), features.repeat(30, axis=0), None) < 0.1


def test_signal_ignores_abstentions():
    generator, gold, _ = create_clusters(0)
    partial_votes = np.where(generator.random(len(gold)) < 0.5, -1, gold)
    assert compute_mean_kappa(gold, None, np.stack([gold, partial_votes], axis=1)) == pytest.approx(1)
    assert compute_mean_kappa(gold, None, np.stack([gold, generator.permutation(gold)], axis=1)) < 0.15


def test_signal_needs_features_or_several_prompts():
    _, gold, features = create_clusters(0)
    assert compute_mean_kappa(gold[:50], features[:50], None) > 0.5
    assert compute_mean_kappa(gold, None, gold[:, None]) is None


def test_selection_delivers_last_round_with_all_classes():
    distilled, complete_rounds = create_step(None, [0, 1, 2]), [create_step(t, [0, 1, 2]) for t in (1, 2, 3)]
    result = select_final_model(CLASSES, complete_rounds, distilled, None, 0.5)
    assert (result.delivered.round, result.status, result.warnings) == (3, "ok", [])
    result = select_final_model(
        CLASSES, [*complete_rounds[:2], create_step(3, [0, 1, 1])], distilled, None, 0.5
    )
    assert (result.delivered.round, result.status) == (2, "fallback")
    assert "round 2" in result.warnings[0] and "other" in result.warnings[0]
    result = select_final_model(CLASSES, [create_step(1, [0, 0, 0])], distilled, None, None)
    assert result.delivered is distilled and "billing, other" in result.warnings[0]


def test_selection_keeps_last_round_with_one_of_many_classes_lost():
    names, all_labels = [f"c{index}" for index in range(30)], list(range(30))
    rounds = [create_step(1, all_labels, 30), create_step(2, all_labels[:-1], 30)]
    result = select_final_model(names, rounds, create_step(None, all_labels, 30), None, 0.5)
    assert (result.delivered.round, result.status) == (2, "incomplete") and "c29" in result.warnings[0]


def test_low_signal_selects_nli_head_or_reports_no_signal():
    head, rounds, distilled = (
        create_step(0, [0, 1, 2]),
        [create_step(1, [0, 1, 2])],
        create_step(None, [0, 1, 2]),
    )
    result = select_final_model(CLASSES, rounds, distilled, head, 0.02)
    assert result.delivered is head and result.status == "fallback"
    result = select_final_model(CLASSES, rounds, distilled, None, 0.02)
    assert result.status == "no_signal" and "Do not trust" in result.warnings[0]


def check_fit(features, labels):
    fit = compute_teacher_fit(features, labels, labels)
    return check_teacher_fit(ModelSelectionResult(create_step(1, labels)), CLASSES, fit, keeps_head=False)


@pytest.mark.parametrize("row_count", [8, 30, 60, 200])
def test_random_labels_are_rarely_ok_at_any_pool_size(row_count):
    statuses = []
    for seed in range(20):
        generator, gold, features = create_clusters(seed, row_count)
        statuses.append(check_fit(features, generator.permutation(gold)).status)
    assert statuses.count("ok") <= 1  # the test's significance level is 1%


@pytest.mark.parametrize("row_count", [60, 200])
def test_noisy_but_informative_labels_are_ok(row_count):
    for seed in range(10):
        generator, gold, features = create_clusters(seed, row_count)
        labels = np.where(generator.random(row_count) < 0.15, generator.permutation(gold), gold)
        assert check_fit(features, labels).status == "ok"


def test_underfit_warning_names_inseparable_classes():
    generator = np.random.default_rng(0)
    labels = generator.choice(3, 300)
    result = check_fit(4 * (labels == 2)[:, None] + generator.normal(size=(300, 8)), labels)
    assert result.status == "underfit" and "which rows are bug and which billing" in result.warnings[0]
