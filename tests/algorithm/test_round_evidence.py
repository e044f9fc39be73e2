import json

import numpy as np
import pytest

from cotrain.algorithm.round_evidence import assess_rounds
from cotrain.types import Predictions, normalised

ROW_COUNT = 500
GENERATOR = np.random.default_rng(0)
GOLD = (GENERATOR.random(ROW_COUNT) < 0.2).astype(int)
TOPICS = GENERATOR.integers(2, size=ROW_COUNT)
NOISE = GENERATOR.normal(size=(ROW_COUNT, 16))
FEATURES = NOISE + 6 * np.eye(16)[0] * GOLD[:, None] + 6 * np.eye(16)[1] * TOPICS[:, None]
TEACHER_NOISE = GENERATOR.normal(size=ROW_COUNT)


def create_teacher(logits):
    return Predictions(normalised(np.exp(np.c_[np.zeros(len(logits)), logits])))


BIASED_TEACHER = create_teacher(2 * GOLD + TEACHER_NOISE)


def test_rounds_are_accepted_if_they_correct_class_bias():
    evidence = assess_rounds(BIASED_TEACHER, FEATURES, GOLD, keeps_head=False)
    assert evidence.accepted and evidence.separation > 0.6 and evidence.retention > 0.9
    assert list(json.loads(json.dumps(evidence.measures))) == ["accepted", "separation", "retention", "kappa"]


def test_rounds_are_rejected_if_they_converge_on_topics():
    evidence = assess_rounds(BIASED_TEACHER, FEATURES, TOPICS, keeps_head=False)
    assert not evidence.accepted and evidence.separation > 0.6 and "drifted" in evidence.message


@pytest.mark.parametrize("threshold", [0.0, 1.0])
def test_split_of_one_gaussian_has_zero_separation(threshold):
    teacher = create_teacher(NOISE[:, 0] + TEACHER_NOISE)
    evidence = assess_rounds(teacher, NOISE, (NOISE[:, 0] > threshold).astype(int), keeps_head=False)
    assert abs(evidence.separation) < 0.1 and evidence.retention > 0.9
    assert not evidence.accepted and "not distinct clusters" in evidence.message


def test_retention_is_low_with_random_teacher():
    for seed in range(10):
        teacher = create_teacher(np.random.default_rng(seed + 1).normal(size=ROW_COUNT))
        assert assess_rounds(teacher, FEATURES, GOLD, keeps_head=False).retention < 0.6


def test_rounds_are_rejected_with_accurate_teacher():
    teacher = create_teacher(5 * GOLD - 2.5 + TEACHER_NOISE)
    evidence = assess_rounds(teacher, FEATURES, GOLD, keeps_head=False)
    assert not evidence.accepted and "changed few" in evidence.message


def test_retention_is_invariant_to_teacher_class_bias():
    first, second = (
        assess_rounds(create_teacher(GOLD + TOPICS + TEACHER_NOISE + bias), FEATURES, GOLD, keeps_head=False)
        for bias in (-2, 1)
    )
    assert 0.4 < first.retention < 0.8 and first.retention == pytest.approx(second.retention, abs=0.01)


def test_duplicates_and_abstentions_do_not_count_as_rows():
    rows = np.r_[np.arange(40).repeat(10), np.arange(100, ROW_COUNT)]
    teacher = BIASED_TEACHER[rows]
    teacher.probs[400:] = 0
    evidence = assess_rounds(teacher, FEATURES[rows], GOLD[rows], keeps_head=False)
    assert not evidence.accepted and "the pool has 40" in evidence.message


@pytest.mark.parametrize(
    ("features", "labels", "reason"),
    [(None, GOLD, "no features"), (FEATURES, np.zeros(ROW_COUNT, dtype=int), "one class")],
)
def test_unverifiable_rounds_are_accepted_only_with_pretrained_head(features, labels, reason):
    evidence = assess_rounds(BIASED_TEACHER, features, labels, keeps_head=False)
    assert not evidence.accepted and reason in evidence.message
    assert assess_rounds(BIASED_TEACHER, features, labels, keeps_head=True).accepted
