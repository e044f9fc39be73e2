"""Tests of the label model and of the training loop."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from transformers.optimization import Adafactor

from cotrain.lm.sources import RecordedSource
from cotrain.types import UserError, normalised
from cotrain.views import training_loop as training_module
from cotrain.views.label_model import LabelModelView
from tests.factories import create_examples, create_lesson, create_training

POOL = create_examples(map(str, range(200)))
GENERATOR = np.random.default_rng(0)
GOLD = GENERATOR.integers(3, size=200)
CONTENT_FREE = np.array([[0.6, 0.3, 0.1], [0.2, 0.3, 0.5]])
NOISE = normalised(GENERATOR.random((200, 2, 6)))
INFORMATIVE_PHI = normalised(NOISE + np.eye(6)[GOLD + 3][:, None] * [[0], [1]])  # class in related tokens


def create_view(phi=INFORMATIVE_PHI, activation="log", **changes):
    return LabelModelView(activation, "content_free", 0.0, create_training(**changes)).bind_context(
        RecordedSource.from_examples(POOL, phi, CONTENT_FREE)
    )


@pytest.mark.parametrize(
    ("activation", "activation_function"),
    [("relu", lambda x: x), ("sigmoid", lambda x: 1 / (1 + np.exp(-x))), ("log", np.log)],
)
def test_initial_model_equals_calibrate_before_use(activation, activation_function):
    phi = normalised(NOISE + 0.1)
    logits = activation_function(phi[:, :, :3] / CONTENT_FREE).sum(axis=1) / (2 if activation == "log" else 1)
    probs = create_view(phi, activation).initial(POOL).predict(POOL).probs
    np.testing.assert_allclose(probs, normalised(np.exp(logits)), atol=1e-3)


@pytest.mark.parametrize("activation", ["log", "sigmoid"])
def test_label_model_learns_from_related_tokens(activation, tmp_path):
    view = create_view(activation=activation, lr=0.1, min_steps=300, batch_size=32)
    assert (view.initial(POOL).predict(POOL).labels == GOLD).mean() < 0.5
    model = view.fit(POOL, create_lesson(GOLD[:150], 3), 0, tmp_path)
    assert (model.predict(POOL).labels == GOLD)[150:].mean() > 0.95
    model.save(tmp_path)
    np.testing.assert_array_equal(view.load(tmp_path).predict(POOL).probs, model.predict(POOL).probs)


@pytest.mark.parametrize("smoothing", [1e-6, 0.05])
def test_checked_calibration_preserves_class_of_empty_text(smoothing):
    class_probs = normalised(np.eye(3) + smoothing)
    phi = normalised(class_probs[GOLD][:, None] * (1 + NOISE[:, :, :3]))
    source = RecordedSource.from_examples(POOL, phi, class_probs[[2, 2]])
    plain, checked = (
        LabelModelView("log", kind, 0.0, create_training())
        .bind_context(source)
        .initial(POOL)
        .predict(POOL)
        .labels
        for kind in ("content_free", "checked")
    )
    assert (plain == GOLD).mean() < 0.9 and (checked == GOLD).all()


def test_checked_calibration_removes_bias_present_in_pool():
    bias = CONTENT_FREE[[0, 0]]
    source = RecordedSource.from_examples(POOL, normalised((np.eye(3)[GOLD][:, None] + 1) * bias), bias)
    raw, checked = (
        LabelModelView("log", kind, 0.0, create_training())
        .bind_context(source)
        .initial(POOL)
        .predict(POOL)
        .labels
        for kind in ("none", "checked")
    )
    assert (raw == GOLD).mean() < 0.9 and (checked == GOLD).all()


def test_row_without_answers_is_abstention():
    phi = NOISE.copy()
    phi[0], phi[1, 0] = 0, 0
    assert create_view(phi).initial(POOL).predict(POOL).answered[:2].tolist() == [False, True]


def test_keep_best_restores_initial_weights_if_validation_score_drops(tmp_path):
    view = create_view(NOISE, lr=1.0, keep_best=True)
    initial = view.initial(POOL).predict(POOL)
    lesson = create_lesson(np.r_[initial.labels[:50], (initial.labels[50:] + 1) % 3], 3, held_out=50)
    np.testing.assert_allclose(
        view.fit(POOL, lesson, 0, tmp_path).predict(POOL).probs, initial.probs, atol=1e-5
    )


def test_non_finite_loss_raises_error_with_step(tmp_path):
    with pytest.raises(UserError, match=r"label model's loss is not finite at step \d"):
        create_view(lr=1e30).fit(POOL, create_lesson(GOLD, 3), 0, tmp_path)


@pytest.mark.parametrize(
    "optimizer",
    [partial(torch.optim.AdamW, lr=0.1, fused=True), partial(Adafactor, lr=0.1, relative_step=False)],
)
def test_resumed_training_matches_uninterrupted_training(optimizer, tmp_path, monkeypatch, captured_log):
    monkeypatch.setattr(training_module, "SECONDS_BETWEEN_SAVES", 0)
    view, lesson = (
        create_view(optimizer=optimizer, min_steps=12, keep_best=True),
        create_lesson(GOLD, 3, held_out=50),
    )
    uninterrupted = view.fit(POOL, lesson, 0, tmp_path / "uninterrupted")
    zero_grad, calls = torch.optim.Optimizer.zero_grad, iter(range(100))

    def raise_on_seventh_call(self):
        if next(calls) == 6:
            raise KeyboardInterrupt
        zero_grad(self)

    monkeypatch.setattr(torch.optim.Optimizer, "zero_grad", raise_on_seventh_call)
    with pytest.raises(KeyboardInterrupt):
        view.fit(POOL, lesson, 0, tmp_path / "killed")
    resumed = view.fit(POOL, lesson, 0, tmp_path / "killed")
    assert "from training step 6" in captured_log.text and next(calls) == 13
    torch.testing.assert_close(resumed.state_dict(), uninterrupted.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(("dataset", "published"), [("rte", 62.8), ("cb", 76.8), ("trec", 77.2)])
def test_initial_accuracy_matches_published_accuracy(public_data, cotrain, workdir, dataset, published):
    settings = "lm=gpt3_recorded", "recipe=authors", "schedule.rounds=0", "run_dir=run"
    assert cotrain("run", f"dataset={dataset}", *settings).status == 0
    summary = json.loads((workdir / "run/summary.json").read_text())
    assert round(100 * summary["test"]["prompt_initial"]["accuracy"], 1) == published
