"""`cotrain.train` inside a host program."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import cotrain
from cotrain.types import UserError

# The host has its own Hydra application, whose config has the same name as cotrain's.
HOST_PROGRAM = """
import json, logging, os, random, signal, sys
from dataclasses import dataclass

import hydra, numpy, torch, transformers
import rich.style  # it draws one number from `random` when it is imported
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

@dataclass
class HostConfig:
    answer: int = 42

ConfigStore.instance().store("config", HostConfig)
OmegaConf.register_new_resolver("variable", lambda name: "the host's")
hydra.initialize(version_base="1.2")
OmegaConf.register_new_resolver("now", lambda pattern: "never", replace=True)

def get_state():
    loggers = map(logging.getLogger, ["", "cotrain", "httpx2", "transformers", "huggingface_hub"])
    prefixes = "HF_", "HYDRA", "TRANSFORMERS", "COTRAIN", "USE_HUB"
    return {
        "yaml": OmegaConf.to_container(OmegaConf.create("labels: [0, 1]")),
        "resolvers": OmegaConf.to_container(OmegaConf.create(["${variable:a}", "${now:%Y}"]), resolve=True),
        "hydra": [id(GlobalHydra.instance().hydra), str(hydra.version.getbase()), HydraConfig.initialized()],
        "config": OmegaConf.to_container(hydra.compose("config")),
        "logging": [[log.level, log.propagate, len(log.handlers + log.filters)] for log in loggers],
        "progress_bars": transformers.logging.is_progress_bar_enabled(),
        "environment": {name: value for name, value in os.environ.items() if name.startswith(prefixes)},
        "python_random": hash(random.getstate()[1]),
        "numpy_random": str(numpy.random.get_state()),
        "torch_random": hash(tuple(torch.get_rng_state().tolist())),
        "process": [os.getcwd(), sys.argv, str(signal.getsignal(signal.SIGTERM))],
    }

before = get_state()
import cotrain.api
imported = get_state()
model = cotrain.train(*json.loads(sys.argv[1]), force=True)
model.predict(["Where is my parcel?"])
print(json.dumps([before, imported, get_state()]))
"""


@pytest.fixture
def train_arguments(write_csv, messages, get_tiny_model):
    """Arguments of `cotrain.train`, with a teacher whose labels are unrelated to the texts."""
    write_csv("probs.csv", [("id", "p_a", "p_b"), *((i, i % 2, 0.5) for i in range(len(messages)))])
    overrides = "recipe=robust lm=precomputed lm.path=probs.csv schedule.rounds=1 encoder.train.min_steps=2"
    return [
        [text for text, _ in messages],
        ["a", "b"],
        *overrides.split(),
        "run_dir=run",
        f"encoder.model={get_tiny_model('bert')}",
    ]


def test_import_and_training_change_no_global_state(train_arguments):
    command = [sys.executable, "-c", HOST_PROGRAM, json.dumps(train_arguments)]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    before, imported, trained = json.loads(process.stdout.splitlines()[-1])
    assert before["yaml"] == {"labels": [0, 1]} and before["resolvers"] == ["the host's", "never"]
    assert imported == before
    assert {key: value for key, value in trained.items() if value != before[key]} == {}


def test_untrusted_run_raises_unless_forced(train_arguments):
    with pytest.raises(UserError, match="force"):
        cotrain.train(*train_arguments)
    assert json.loads(Path("run/summary.json").read_text())["status"] in ("collapsed", "no_signal")
    assert cotrain.train(*train_arguments, force=True).predict(["Where is my parcel?"])[0] in ("a", "b")
