"""CoTrainClassifier under scikit-learn's conventions."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import clone, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_predict, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils import estimator_checks

import cotrain
from cotrain import CoTrainClassifier, EncoderView, Endpoint, UserError
from tests.estimator.conftest import CLASSES, MINILM


# scikit-learn's other checks fit on numeric arrays. The tests below repeat them on text.
@pytest.mark.parametrize(
    "check_name",
    [
        "check_do_not_raise_errors_in_init_or_set_params",
        "check_estimator_cloneable",
        "check_estimator_repr",
        "check_estimator_tags_renamed",
        "check_estimators_unfitted",
        "check_get_params_invariance",
        "check_mixin_order",
        "check_no_attributes_set_in_init",
        "check_parameters_default_constructible",
        "check_set_params",
        "check_valid_tag_types",
    ],
)
def test_sklearn_check_passes(check_name):
    getattr(estimator_checks, check_name)("CoTrainClassifier", CoTrainClassifier(CLASSES))


def test_clone_copies_components_and_set_params_reaches_nested_ones():
    original = CoTrainClassifier(CLASSES, Endpoint(model="a", base_url="not checked yet"), EncoderView())
    copy = clone(original).set_params(lm__model="b", encoder__train__epochs=7)
    assert (copy.lm.model, copy.encoder.train.epochs) == ("b", 7)
    assert (original.lm.model, original.get_params()["encoder__train__epochs"]) == ("a", 3)
    assert is_classifier(copy)
    with pytest.raises(ValueError, match="has no parameter train__epoch"):
        copy.set_params(encoder__train__epoch=1)


def test_fitted_model_predicts_consistently_and_pickles(create_classifier, texts, labels):
    model = create_classifier()
    parameters = pickle.dumps(model.get_params())
    with pytest.raises(NotFittedError):
        model.predict(texts)
    assert model.fit(texts) is model
    assert pickle.dumps(model.get_params()) == parameters
    assert not list(Path().iterdir())  # no run directory was requested

    probs = model.predict_proba(texts)
    assert model.classes_.tolist() == sorted(CLASSES)
    np.testing.assert_allclose(probs.sum(axis=1), 1)
    assert model.predict(texts).tolist() == model.classes_[probs.argmax(axis=1)].tolist()
    assert model.score(texts, labels) > 0.9
    series = pd.Series(texts, index=range(100, 160))
    for container in (
        np.array(texts),
        np.array(texts)[:, None],
        series,
        series.to_frame("body"),
        iter(texts),
    ):
        np.testing.assert_array_equal(model.predict_proba(container), probs)
    np.testing.assert_allclose(model.predict_proba(texts[9::-1]), probs[9::-1], atol=0.02)
    assert model.predict([texts[0], "", None]).tolist() == [labels[0], None, None]
    assert model.predict_proba([]).shape == (0, 3)

    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict_proba(texts), probs)
    assert cotrain.load(model.export("model")).predict(texts) == model.predict(texts).tolist()
    np.testing.assert_array_equal(clone(model).fit(series).predict_proba(texts), probs)


def test_pipeline_cross_validation_and_grid_search(create_classifier, texts, labels):
    frame = pd.DataFrame({"id": range(len(texts)), "body": texts})
    pipeline = make_pipeline(FunctionTransformer(lambda rows: rows["body"]), create_classifier())
    assert cross_val_score(pipeline, frame, labels, cv=2, scoring="f1_macro").min() > 0.7
    model = create_classifier(sorted(CLASSES))
    probs = cross_val_predict(model, frame, labels, cv=2, method="predict_proba")
    assert (np.array(sorted(CLASSES))[probs.argmax(axis=1)] == labels).mean() > 0.7
    encoder = EncoderView(MINILM).set_params(train__min_steps=20)
    model = create_classifier(None, encoder=encoder, settings={"label_model.train.min_steps": 10})
    search = GridSearchCV(
        model,
        {"encoder__name_start": np.array([0.0, 1.0])},
        scoring="neg_log_loss",
        refit=False,
        cv=[(range(40), range(40, 60))],
    )
    assert len(set(search.fit(texts, labels).cv_results_["mean_test_score"])) == 2


def test_given_labels_override_the_language_model(create_classifier, texts, labels):
    swapped = {"billing": "account", "account": "billing"}
    y = [swapped.get(label) for label in labels]
    assert create_classifier().fit(texts, y).score(texts, y) > 0.8


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([np.ones((5, 2))], "X holds numbers"),
        ([sparse.eye(5).tocsr()], "sparse"),
        (["one text"], "Pass a list"),
        ([pd.DataFrame({"id": [1, 2]})], "text_columns"),
        ([["a", "b"], ["billing"]], "X has 2 rows, but y has 1"),
        ([["a", "b"], [None, "refund"]], "'refund' in row 1"),
        ([["a", "b"], [0, 1]], "labels is not sorted"),
    ],
)
def test_invalid_input_raises_value_error(create_classifier, arguments, message):
    with pytest.raises(ValueError, match=message) as error:
        create_classifier().fit(*arguments)
    assert isinstance(error.value, UserError)
