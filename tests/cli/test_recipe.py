"""Tests of the default recipe and its guard, with simulated teachers."""

import json
from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest

from cotrain import load

CLASSES = ["billing", "delivery", "technical problem", "account", "feedback"]


@pytest.fixture(scope="module")
def demo_rows():
    lines = (files("cotrain.data") / "demo/train.jsonl").read_text(encoding="utf-8").splitlines()
    return [json.loads(line) for line in lines]


@pytest.fixture
def run_with_teacher(cotrain, write_csv):
    """Return a function that runs on the teacher's `logits`, and returns the outcome and the summary."""

    def run(logits, *overrides, classes=CLASSES):
        rows = [(number, *probs) for number, probs in enumerate(np.exp(logits))]
        header = "id", *(f"p_{name}" for name in classes)
        write_csv("probs.csv", [header, *rows])
        write_csv("test.csv", [header, rows[0]])  # only the encoder's test scores are read
        teacher = "lm=precomputed", "lm.path=probs.csv", *["lm.test_path=test.csv"] * (classes == CLASSES)
        outcome = cotrain("run", *teacher, "run_dir=run", *overrides)
        return outcome, json.loads(Path("run/summary.json").read_text())

    return run


def test_cotraining_outperforms_distillation_with_biased_teacher(run_with_teacher, demo_rows):
    one_hot_gold = np.eye(5)[[CLASSES.index(row["label"]) for row in demo_rows]]
    logits = 2 * one_hot_gold + np.random.default_rng(0).normal(size=one_hot_gold.shape) + [1.5, 0, 0, 0, -1]
    outcome, summary = run_with_teacher(logits, "encoder=minilm")
    scores = {row: test["macro_f1"] for row, test in summary["test"].items()}
    assert outcome.status == 0 and summary["status"] == "ok"
    assert scores["encoder"] > max(0.8, scores["distilled"] + 0.1)


def test_random_teacher_gives_no_signal_status(run_with_teacher, demo_rows):
    noise = np.random.default_rng(0).normal(size=(len(demo_rows), 5))
    outcome, summary = run_with_teacher(noise, "encoder=minilm", "schedule.rounds=2")
    assert outcome.status == 3 and "Do not trust" in outcome.text and summary["status"] == "no_signal"


@pytest.mark.parametrize(
    ("guard", "delivered"), [("true", "rounds/0/encoder"), ("false", "rounds/1/encoder")]
)
def test_guard_delivers_untrained_nli_head_with_random_teacher(
    run_with_teacher, demo_rows, get_tiny_model, write_csv, guard, delivered
):
    classes, texts = ["entailment", "contradiction", "neutral"], [row["text"] for row in demo_rows[:200]]
    write_csv("texts.csv", [("text",), *zip(texts)])
    task = "dataset=file", "dataset.path=texts.csv", f"dataset.labels=[{','.join(classes)}]"
    settings = f"encoder.model={get_tiny_model('roberta')}", "schedule.rounds=1", "encoder.train.min_steps=20"
    noise = np.random.default_rng(0).normal(size=(len(texts), 3))
    outcome, summary = run_with_teacher(noise, *task, *settings, f"guard={guard}", classes=classes)
    assert summary["classifier"] == delivered and ("untrained NLI head" in outcome.text) == (guard == "true")
    written = np.loadtxt("run/predictions/pool.csv", delimiter=",", skiprows=1, usecols=(3, 4, 5))
    np.testing.assert_allclose(load("run").predict_proba(texts), written, atol=0.02)
