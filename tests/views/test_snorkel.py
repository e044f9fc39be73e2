import numpy as np
import pytest
from safetensors.numpy import load_file

from cotrain.lm.sources import RecordedSource
from cotrain.types import normalised
from cotrain.views.baselines import MajorityVoteView
from cotrain.views.snorkel import SnorkelView
from tests.factories import create_examples, create_training

ACCURACIES = np.array([0.95, 0.7, 0.55, 0.5])
ROWS = create_examples(map(str, range(5000)))


def simulate_prompts(class_count, abstention_rate=0.0):
    """Return gold labels, and φ of prompts with the given ACCURACIES and independent errors."""
    rng, shape = np.random.default_rng(0), (len(ROWS), len(ACCURACIES))
    gold = rng.integers(class_count, size=len(ROWS))
    errors = rng.integers(1, class_count, size=shape) * (rng.random(shape) > ACCURACIES)
    phi = normalised(np.eye(class_count)[(gold[:, None] + errors) % class_count] + 0.3)
    return gold, phi * (rng.random((*shape, 1)) >= abstention_rate)


def fit_model(phi, content_free=None, view=SnorkelView, **changes):
    source = RecordedSource.from_examples(
        ROWS, phi, normalised(np.ones(phi.shape[1:])) if content_free is None else content_free
    )
    options = {"steps": 1000, "lr": 0.01, "seed": 0} | changes if view is SnorkelView else {}
    return view("log", "content_free", 0.0, create_training(), **options).bind_context(source).initial(ROWS)


@pytest.mark.parametrize(("class_count", "abstention_rate"), [(3, 0.0), (3, 0.3), (10, 0.0)])
def test_snorkel_recovers_accuracies_and_outperforms_majority_vote(class_count, abstention_rate, tmp_path):
    gold, phi = simulate_prompts(class_count, abstention_rate)
    model = fit_model(phi)
    model.save(tmp_path)
    assert {path.suffix for path in tmp_path.iterdir()} == {".safetensors"}
    votes = load_file(tmp_path / "snorkel.safetensors")["conditionals"][:, 1:]
    np.testing.assert_allclose(votes.trace(axis1=1, axis2=2) / votes.sum(axis=(1, 2)), ACCURACIES, atol=0.04)
    majority = fit_model(phi, view=MajorityVoteView)
    assert (model.predict(ROWS).labels == gold).mean() > (majority.predict(ROWS).labels == gold).mean() + 0.02


def test_row_is_abstention_only_if_all_prompts_abstain():
    _, phi = simulate_prompts(3, abstention_rate=0.6)
    phi[:, 3] = 0
    predictions, answered = fit_model(phi).predict(ROWS), phi.any(axis=(1, 2))
    assert 0.5 < answered.mean() < 0.9
    np.testing.assert_allclose(predictions.probs.sum(axis=1), answered, atol=1e-6)


def test_votes_come_from_calibrated_prompts():
    _, phi = simulate_prompts(3)
    content_free = normalised(np.tile([20.0, 1, 1], (len(ACCURACIES), 1)))
    biased_phi = normalised(phi * content_free)
    assert (biased_phi.argmax(axis=2) == 0).all()
    np.testing.assert_array_equal(
        fit_model(biased_phi, content_free).predict(ROWS).probs, fit_model(phi).predict(ROWS).probs
    )


def test_seed_determines_initial_weights():
    _, phi = simulate_prompts(3)
    first, other, repeated = (fit_model(phi, steps=5, seed=seed).predict(ROWS).probs for seed in (0, 1, 0))
    assert np.array_equal(first, repeated) and not np.allclose(first, other)


def test_predictions_equal_those_of_snorkel():
    from snorkel.labeling.model import LabelModel

    model = fit_model(simulate_prompts(3, abstention_rate=0.3)[1], steps=50)
    votes = model.prompts.predict_prompt_votes(ROWS)
    reference = LabelModel(cardinality=3, verbose=False)
    settings = {"optimizer": "adam", "n_epochs": 50, "lr": 0.01, "seed": 0, "progress_bar": False}
    reference.fit(votes, class_balance=model.class_shares, **settings)
    has_vote = (votes >= 0).any(axis=1)
    expected = reference.predict_proba(votes)[has_vote]
    np.testing.assert_allclose(model.predict(ROWS).probs[has_vote], expected, atol=1e-5)


@pytest.mark.parametrize(("view_class", "options"), [(SnorkelView, (20, 0.01, 0)), (MajorityVoteView, ())])
def test_saved_model_loads_with_same_predictions(view_class, options, tmp_path):
    source = RecordedSource.from_examples(
        ROWS, simulate_prompts(3)[1], normalised(np.ones((len(ACCURACIES), 3)))
    )
    view = view_class("log", "content_free", 0.0, create_training(), *options).bind_context(source)
    model = view.initial(ROWS)
    model.save(tmp_path)
    np.testing.assert_array_equal(view.load(tmp_path).predict(ROWS).probs, model.predict(ROWS).probs)


def test_fit_preserves_global_random_state():
    np.random.seed(5)
    expected = np.random.random()
    np.random.seed(5)
    fit_model(simulate_prompts(3)[1], steps=1)
    assert np.random.random() == expected
