"""The fine-tuned encoder, the n-gram model and chunked rows, at the level of their views."""

import json
from dataclasses import replace
from itertools import islice, product

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer

from cotrain import EncoderView, FineTunedEncoderView, NgramView
from cotrain.runtime.hardware import Hardware
from cotrain.types import Example, Lesson, UserError
from cotrain.views import training_loop
from cotrain.views.encoder import fine_tuning
from cotrain.views.encoder.network import Encoder
from cotrain.views.ngram import reference, solver
from tests.factories import create_examples, create_lesson, create_training
from tests.tiny_models import MINILM

CLASSES = "billing", "delivery", "account"
GREETING = "Hello team, I hope that you are having a pleasant week and that the weather is fine. "
ITEMS = [
    " ".join(words) for words in product(["red", "old", "tiny", "cheap"], ["lamp", "sofa", "hat", "pen"])
]


@pytest.fixture
def pool(messages):
    return create_examples([text for text, _ in messages])


@pytest.fixture
def lesson(messages):
    return create_lesson([CLASSES.index(name) for _, name in messages], 3)


@pytest.fixture
def bind_encoder(tmp_path):
    def bind_context(view, dtype="float32", fast_paths=True):
        return view.bind_context(
            CLASSES, Hardware.select_device("cpu", dtype, fast_paths), tmp_path / "cache"
        )

    return bind_context


@pytest.fixture
def create_fine_tuned_view(bind_encoder, get_tiny_model):
    def create(name="bert", dtype="float32", fast_paths=True, step_count=6, **settings):
        train = create_training(lr=0.003, min_steps=step_count, batch_size=12, check_every=3)
        view = FineTunedEncoderView(
            str(get_tiny_model(name)), train=train, head_train=create_training(min_steps=30)
        )
        return bind_encoder(view.set_params(**settings), dtype, fast_paths)

    return create


def compute_accuracy(model, examples, lesson):
    return (model.predict(examples).labels == lesson.probs.argmax(axis=1)).mean()


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("bert", "float32"), ("mpnet", "bfloat16"), ("deberta", "bfloat16"), ("t5", "float32")],
)
def test_fine_tuning_outperforms_frozen_head_and_reloads(
    create_fine_tuned_view, pool, lesson, tmp_path, name, dtype
):
    view = create_fine_tuned_view(name, dtype, step_count=150)
    model = view.fit(pool, lesson, 0, tmp_path)
    frozen_accuracy = compute_accuracy(view.frozen_view.fit(pool, lesson, 0, tmp_path), pool, lesson)
    assert compute_accuracy(model, pool, lesson) > 0.9 > frozen_accuracy
    model.save(tmp_path)
    np.testing.assert_array_equal(view.load(tmp_path).predict(pool).probs, model.predict(pool).probs)


def test_fine_tuning_updates_every_weight_except_token_embeddings(
    create_fine_tuned_view, pool, lesson, tmp_path
):
    view = create_fine_tuned_view()
    generator_state = torch.get_rng_state()
    tuned = view.fit(pool, lesson, 0, tmp_path).encoder.load_pretrained().state_dict()
    assert torch.get_rng_state().equal(generator_state)
    pretrained = view.initial(pool).encoder.load_pretrained().state_dict()
    unchanged = {name for name in tuned if tuned[name].equal(pretrained[name]) and "key.bias" not in name}
    assert unchanged == {"embeddings.word_embeddings.weight", "pooler.dense.weight", "pooler.dense.bias"}


def test_trained_layers_limits_fine_tuning_to_last_layers(create_fine_tuned_view, pool, lesson, tmp_path):
    view = create_fine_tuned_view("mpnet", trained_layers=2)
    model = view.fit(pool, lesson, 0, tmp_path)
    prefixes = {name[: len("0.encoder.layer.1")] for name in model.encoder.tuned_weights}
    assert prefixes == {"0.encoder.layer.1", "0.encoder.layer.2"}
    model.save(tmp_path)
    np.testing.assert_array_equal(view.load(tmp_path).predict(pool).probs, model.predict(pool).probs)


def test_fine_tuned_fast_path_matches_transformers(create_fine_tuned_view, pool, lesson, tmp_path):
    model = create_fine_tuned_view().fit(pool, lesson, 0, tmp_path)
    model.save(tmp_path)
    expected = create_fine_tuned_view(fast_paths=False).load(tmp_path).predict(pool).probs
    np.testing.assert_allclose(model.predict(pool).probs, expected, atol=1e-4)


def test_interrupted_fine_tuning_resumes_to_same_weights(
    create_fine_tuned_view, pool, lesson, tmp_path, monkeypatch, captured_log
):
    view = create_fine_tuned_view(dropout=True)
    expected = view.fit(pool, lesson, 0, tmp_path / "first").predict(pool).probs
    monkeypatch.setattr(training_loop, "SECONDS_BETWEEN_SAVES", 0)
    remaining_steps, compute_losses = [None] * 4, fine_tuning._FineTuningTask.compute_losses
    with monkeypatch.context() as patch, pytest.raises(IndexError, match="empty list"):
        patch.setattr(
            fine_tuning._FineTuningTask,
            "compute_losses",
            lambda *arguments: remaining_steps.pop() or compute_losses(*arguments),
        )
        view.fit(pool, lesson, 0, tmp_path / "second")
    np.testing.assert_array_equal(
        view.fit(pool, lesson, 0, tmp_path / "second").predict(pool).probs, expected
    )
    assert "Resuming from training step 3." in captured_log.text


def test_fine_tuning_reads_only_training_rows_within_token_budget(
    create_fine_tuned_view, pool, lesson, tmp_path, monkeypatch
):
    row_ids, token_counts = set(), []
    tokenize, run_rows = Encoder.tokenize, fine_tuning._FineTuningTask._run_rows
    monkeypatch.setattr(
        Encoder, "tokenize", lambda self, rows: row_ids.update(row.id for row in rows) or tokenize(self, rows)
    )
    monkeypatch.setattr(
        fine_tuning._FineTuningTask,
        "_run_rows",
        lambda self, rows: token_counts.append(self.token_counts[rows].sum()) or run_rows(self, rows),
    )
    lesson = Lesson(np.arange(20, 44), np.arange(5), lesson.probs)
    create_fine_tuned_view(step_count=500, token_budget=3000).fit(pool, lesson, 0, tmp_path)
    assert row_ids - {-1} == set(range(20, 44))  # -1 is a class name
    assert sum(token_counts) == pytest.approx(3000, rel=0.15)


def test_soft_labels_are_fitted_as_probabilities(create_fine_tuned_view, pool, tmp_path):
    lesson = Lesson(np.arange(60), np.arange(0), np.tile(np.float32([0.6, 0.3, 0.1]), (60, 1)))
    model = create_fine_tuned_view(step_count=60, soft_labels=True).fit(pool, lesson, 0, tmp_path)
    np.testing.assert_allclose(model.predict(pool).probs.mean(axis=0), [0.6, 0.3, 0.1], atol=0.05)


def test_fine_tuning_can_keep_best_validation_step(create_fine_tuned_view, pool, lesson, tmp_path):
    view = create_fine_tuned_view(step_count=150, train__keep_best=True)
    model = view.fit(pool, replace(lesson, validation=lesson.train[::-1].copy()), 0, tmp_path)
    assert compute_accuracy(model, pool, lesson) > 0.9


def test_length_sorted_batches_cover_each_epoch_with_little_padding():
    lengths = np.random.default_rng(0).integers(1, 100, 1000)
    batches = list(islice(training_loop.iter_shuffled_batches(np.arange(1000), 32, 0, lengths), 64))
    first_epoch, second_epoch = np.concatenate(batches[:32]), np.concatenate(batches[32:])
    assert sorted(first_epoch) == sorted(second_epoch) == list(range(1000))
    assert first_epoch.tolist() != second_epoch.tolist()
    assert sum(lengths[batch].max() * len(batch) for batch in batches) < 1.2 * 2 * lengths.sum()


def test_chunked_embedding_is_mean_of_chunk_embeddings(bind_encoder):
    parts = [f"the {word} " * 4 for word in ("parcel", "bill", "account", "door", "price")]  # 8 tokens each
    rows = create_examples([parts[0], "".join(parts[:2]), "".join(parts), "x " * 10**5 + parts[4]])
    model = bind_encoder(EncoderView(MINILM, max_tokens=16, max_chunks=2)).initial(rows)
    embeddings = SentenceTransformer(MINILM, device="cpu").encode([*parts, "x " * 8])
    expected = [embeddings[indices].mean(axis=0) for indices in ([0], [0, 1], [0, 4], [5, 4])]
    predictions, truncated = model.predict_with_truncation(rows)
    np.testing.assert_allclose(predictions.features, expected, atol=1e-5)
    np.testing.assert_allclose(predictions.probs, model.predict(rows).probs, atol=1e-4)
    assert truncated.tolist() == [False, False, True, True]
    assert model.predict_with_truncation([])[0].probs.shape == (0, 3)


def test_each_chunk_of_pair_keeps_shorter_field(bind_encoder):
    encoder = bind_encoder(EncoderView(MINILM, max_tokens=24, max_chunks=4)).encoder
    chunks = encoder.split_rows([Example(0, {"question": "why not", "passage": "a b c d " * 7})])
    assert [row.texts[0] for row in chunks.examples] == ["why not"] * 2
    assert " ".join(row.texts[1] for row in chunks.examples) == ("a b c d " * 7).strip()


def test_chunks_with_trained_layers_are_refused(bind_encoder):
    with pytest.raises(UserError, match="encoder=fine_tuned_minilm"):
        bind_encoder(EncoderView(MINILM, trained_layers=1, max_chunks=2))


@pytest.mark.parametrize("view_class", [EncoderView, FineTunedEncoderView])
def test_message_after_long_shared_prefix_is_learned_from_chunks(
    bind_encoder, view_class, tmp_path, captured_log
):
    messages = (
        "I was charged twice for the {}.",
        "My {} was never delivered.",
        "I cannot log in to see my {}.",
    )
    rows = create_examples([GREETING * 2 + text.format(item) for item in ITEMS for text in messages])
    lesson = create_lesson([0, 1, 2] * len(ITEMS), 3, 18)
    view = bind_encoder(view_class(MINILM, max_tokens=32).set_params(train__min_steps=3, train__epochs=1))
    view.set_params(train__min_steps=100 if view_class is EncoderView else 3).check_pool(rows)
    assert "encoder.max_chunks is raised to 2" in captured_log.text
    assert compute_accuracy(view.fit(rows, lesson, 0, tmp_path), rows, lesson) == 1


@pytest.mark.parametrize(
    "templates",
    [
        ["Got the {} today 😍", "Got the {} today 😡", "Got the {} today 👎"],
        ["The {} is here.", "The {} is here?", "The {} is here!"],
        ["{}被重复扣款了", "{}还没有送到", "{}无法登录账户"],
        [GREETING * 40 + message for message in ("Refund the {}.", "Deliver the {}.", "Unlock the {}.")],
    ],
    ids=["emoji", "punctuation", "unspaced", "late_message"],
)
def test_ngram_model_generalizes_from_any_script_and_position(templates, tmp_path):
    rows = create_examples([template.format(item) for item in ITEMS for template in templates])
    lesson = create_lesson([0, 1, 2] * len(ITEMS), 3, 18)
    assert (
        compute_accuracy(NgramView().bind_context(CLASSES).fit(rows, lesson, 0, tmp_path), rows, lesson) == 1
    )


def test_ngram_model_learns_deciding_token_among_uninformative_text(messages, tmp_path):
    labels = np.random.default_rng(0).integers(3, size=180)
    rows = create_examples(
        [f"{messages[index % 60][0][:30]} {index} {'🙂😡😴'[label]}" for index, label in enumerate(labels)]
    )
    lesson = create_lesson(labels, 3, 50)
    assert (
        compute_accuracy(NgramView().bind_context(CLASSES).fit(rows, lesson, 0, tmp_path), rows, lesson)
        > 0.98
    )


def test_ngram_model_matches_scikit_learn_reference_and_reloads(pool, lesson, tmp_path):
    view = NgramView(max_features=600, max_characters=80).bind_context(CLASSES)
    model = view.fit(pool, lesson, 0, tmp_path)
    model.save(tmp_path)
    texts = [*(row.texts[0] for row in pool), "", "ＦＵＬＬ\u00a0width\tΟΔΟΣ İ", "cafe\u0301  😡😡", "a"]
    probs = view.load(tmp_path).predict(create_examples(texts)).probs
    np.testing.assert_allclose(probs, reference.predict_proba(tmp_path, texts), atol=1e-5)
    np.testing.assert_array_equal(probs[:60], view.fit(pool, lesson, 0, tmp_path).predict(pool).probs)
    assert model.predict([]).probs.shape == (0, 3)


def test_ngram_model_flags_truncated_and_unreadable_rows(pool, lesson, tmp_path):
    model = NgramView(max_characters=200).bind_context(CLASSES).fit(pool, lesson, 0, tmp_path)
    rows = create_examples(["a" * 200, "a" * 201, "พัสดุยังไม่มาถึงเลย", "Müller's invoice 😡 \ud83d"])
    assert model.predict_with_truncation(rows)[1].tolist() == [False, True, False, False]
    assert model.find_unreadable_rows(rows).tolist() == [False, False, True, False]


@pytest.mark.parametrize("labels", [[0, 2] * 30, [1] * 60, [2]])
def test_ngram_model_never_predicts_absent_class(pool, labels, tmp_path):
    model = NgramView().bind_context(CLASSES).fit(pool[: len(labels)], create_lesson(labels, 3), 0, tmp_path)
    assert np.delete(model.predict(pool).probs, labels, axis=1).max() < 0.001


def test_ngram_model_learns_from_soft_labels(tmp_path):
    rows = create_examples([f"{word} {item}" for item in ITEMS for word in ("parcel", "password")])
    lesson = Lesson(np.arange(32), np.arange(0), np.float32([[0.6, 0.35, 0.05], [0.6, 0.05, 0.35]] * 16))
    probs = NgramView().bind_context(CLASSES).fit(rows, lesson, 0, tmp_path).predict(rows).probs
    assert probs.argsort(axis=1).tolist() == lesson.probs.argsort(axis=1).tolist()


def test_ngram_confidence_tracks_label_noise(tmp_path):
    generator = np.random.default_rng(0)
    labels = generator.integers(3, size=900)
    rows = create_examples([f"{CLASSES[label]} {generator.choice(ITEMS)}" for label in labels])
    noisy_labels = np.where(generator.random(900) < 0.3, generator.integers(3, size=900), labels)
    model = NgramView().bind_context(CLASSES).fit(rows, create_lesson(noisy_labels, 3), 0, tmp_path)
    assert model.predict(rows).confidence.mean() == pytest.approx(0.8, abs=0.07)


def test_ngram_model_with_many_classes_stays_within_size_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(solver, "_MAX_ENTRY_VISITS", 100 * 400 * 40)
    monkeypatch.setattr(solver, "_MAX_WEIGHT_COUNT", 5000)
    entry_counts, fit_classes = [], solver._fit_classes
    monkeypatch.setattr(
        solver, "_fit_classes", lambda *args: entry_counts.append(args[1].nnz) or fit_classes(*args)
    )
    rows = create_examples([f"{GREETING}{ITEMS[index % 13]} code{index % 100}x" for index in range(500)])
    lesson = create_lesson(np.arange(500) % 100, 100, 100)
    model = NgramView().bind_context(list(map(str, range(100)))).fit(rows, lesson, 0, tmp_path)
    assert max(entry_counts) <= 400 * 40 and model.weight.nnz <= 5000
    assert compute_accuracy(model, rows, lesson) > 0.95


def test_only_new_layouts_are_stored_as_format_2(create_fine_tuned_view, pool, lesson, tmp_path):
    view = create_fine_tuned_view()
    models = [
        view.initial(pool),
        view.fit(pool, lesson, 0, tmp_path),
        create_fine_tuned_view(max_chunks=2).initial(pool),
        NgramView().bind_context(CLASSES).initial(pool),
    ]
    formats = []
    for model in models:
        model.save(tmp_path)
        formats.append(json.loads((tmp_path / "classifier.json").read_bytes())["format"])
    assert formats == [1, 2, 2, 2]
