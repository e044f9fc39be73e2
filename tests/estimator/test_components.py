"""Components from Python: their defaults, presets, model objects and custom objects."""

import inspect
import itertools
import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import cotrain as library
from cotrain import CutStatisticSelector, EncoderView, Training, UserError
from cotrain.cli.config import compose_config, resolve_config
from cotrain.experiment.presets import compose_presets, list_choices
from tests.estimator.conftest import CLASSES, MINILM

HOST_PROGRAM = """
import json, logging, os, random, sys, warnings
from cotrain import CoTrainClassifier, Endpoint
from cotrain.experiment.presets import compose_presets
compose_presets({})
assert "torch" not in sys.modules

import numpy, torch, transformers, openai
def get_state():
    loggers = map(logging.getLogger, ["", "cotrain", "httpx2", "transformers", "huggingface_hub"])
    return {
        "logging": [[log.level, log.propagate, len(log.handlers + log.filters)] for log in loggers],
        "environment": {name: value for name, value in os.environ.items() if "INDUCTOR" not in name},
        "python_random": hash(random.getstate()[1]),
        "numpy_random": str(numpy.random.get_state()),
        "torch_random": torch.get_rng_state().tolist(),
        "torch": [torch.get_num_threads(), torch.is_grad_enabled(), str(torch.get_default_dtype())],
    }

before = get_state()
labels, base_url, encoder, texts = json.loads(sys.argv[1])
lm = Endpoint(model="mock", base_url=base_url)
settings = {"encoder.train.min_steps": 20, "label_model.train.min_steps": 10}
CoTrainClassifier(labels, lm, encoder, schedule=[0.9], settings=settings).fit(texts).predict(texts)
assert not {"hydra", "omegaconf"} & sys.modules.keys()
changed = [key for key, value in get_state().items() if value != before[key]]
assert not changed, changed
"""


def test_fit_imports_no_hydra_and_changes_no_global_state(teacher_url, texts, workdir):
    arguments = json.dumps([CLASSES, teacher_url, MINILM, texts])
    process = subprocess.run([sys.executable, "-c", HOST_PROGRAM, arguments], capture_output=True, text=True)
    assert (process.returncode, process.stdout, process.stderr) == (0, "", ""), process.stderr


@pytest.mark.parametrize(
    ("recipe", "mode"), list(itertools.product(list_choices("recipe"), list_choices("mode")))
)
def test_presets_equal_hydra_composition(recipe, mode):
    for extra in (
        {"dataset": "file"},
        {"dataset": "cb", "adapter": "ia3", "selector@selection.encoder": "random"},
    ):
        choices = {"recipe": recipe, "mode": mode, **extra}
        expected = resolve_config(compose_config([f"{key}={name}" for key, name in choices.items()]))
        actual = compose_presets(choices)
        assert actual | {key: expected[key] for key in ("cache_dir", "data_dir")} == expected


@pytest.mark.parametrize("name", library.__all__)
def test_public_object_documents_its_parameters(name):
    public_object = getattr(library, name)
    if name != "UserError":
        documentation = " ".join(
            base.__doc__ or "" for base in getattr(public_object, "__mro__", [public_object])
        )
        assert [
            key for key in inspect.signature(public_object).parameters if f"{key}: " not in documentation
        ] == []


def test_command_finds_the_run_of_the_estimator(create_classifier, texts, cotrain, write_csv, teacher_url):
    encoder = EncoderView(MINILM, train=Training(partial(torch.optim.AdamW, lr=1e-3), min_steps=20))
    model = create_classifier(encoder=encoder, selector=CutStatisticSelector(5), run_dir="run", settings=None)
    assert model.fit(texts).summary_.items() <= json.loads(Path("run/summary.json").read_text()).items()
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    assert config["encoder"]["train"]["optimizer"]["lr"] == 1e-3
    write_csv("texts.csv", [["text"], *zip(texts)])
    replay = (
        "--config-dir=run",
        "--config-name=config",
        "dataset.path=texts.csv",
        f"lm.base_url={teacher_url}",
    )
    result = cotrain("run", *replay)
    assert result.status == 0 and "already finished" in result.text


def test_model_objects_are_used_with_their_current_weights(create_classifier, texts, get_tiny_model):
    import transformers
    from sentence_transformers import SentenceTransformer

    encoder = SentenceTransformer(MINILM, device="cpu")
    lm = transformers.AutoModelForCausalLM.from_pretrained(get_tiny_model("llama"))
    model = create_classifier(lm=lm, encoder=encoder, force=True, run_dir="run").fit(texts[:12])
    assert model.predict_proba(texts).shape == (60, 3)
    model.fit(texts[:12])  # the same weights identify the same run
    with torch.no_grad():
        lm.lm_head.weight.mul_(2)
    with pytest.raises(UserError, match="other settings"):
        model.fit(texts[:12])


def test_custom_objects_train_predict_and_identify_the_run(create_classifier, texts, labels, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts/own_parts")
    from own_parts import NaiveBayesView

    def create_selector(row_count):
        return lambda predictions, coverage: np.argsort(-predictions.confidence)[:row_count]

    view = NaiveBayesView(512, CLASSES)
    model = create_classifier(
        encoder=view, selector=create_selector(60), run_dir="run", settings=None, force=True
    )
    assert model.fit(texts).score(texts, labels) > 0.9
    model.set_params(selector=create_selector(60)).fit(texts)
    with pytest.raises(UserError, match="other settings"):
        model.set_params(selector=create_selector(30)).fit(texts)
    with pytest.raises(UserError, match="custom view"):
        model.export("model")


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"recipe": "best"}, "There is no recipe named best"),
        ({"mode": "full"}, "gives only probabilities"),
        ({"adapter": "lora"}, "adapter has no effect"),
        ({"encoder": EncoderView(trained_layers=-1)}, "encoder.trained_layers: input should be greater"),
        ({"schedule": [0.5, 2]}, "gives 2.0 in round 2"),
        ({"settings": {"dataset.limt": 5}}, "There is no setting dataset.limt"),
        ({"labels": None}, "Pass labels"),
    ],
)
def test_invalid_parameter_is_refused_by_fit(create_classifier, parameters, message):
    model = create_classifier(**parameters)
    with pytest.raises(UserError, match=message):
        model.fit(["one text", "another text"])
