"""The interface of a student: a classifier that is served and exported. This module does not import torch."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from cotrain.storage.files import require_format
from cotrain.types import Example, Model, Predictions

CLASSIFIER_FILE, WEIGHTS_FILE = "classifier.json", "weights.safetensors"
# Format 2 adds n-gram models, fine-tuned weights and chunks. Other classifiers are written as format 1.
CLASSIFIER_FORMAT = 2


@dataclass(frozen=True)
class InputLimits:
    """Phrases for the model card, and for messages about rows that a student cannot read in full."""

    length: str  # such as "256 tokens"
    truncation_advice: str
    unreadable_advice: str


@dataclass(frozen=True)
class ExportResult:
    card_metadata: list[str]  # lines of the model card's YAML header
    card_usage: list[str]  # Markdown blocks that show how to predict without cotrain
    probe_probabilities: dict[str, np.ndarray]  # by the library that computed them from the written files


@dataclass(frozen=True)
class StoredStudent:
    """The input of each student's `load_student` function."""

    root_directory: Path  # of the run or the export
    step_directory: Path | None  # None for an export
    description: dict[str, Any]  # the fields of an export's cotrain.json


class Student(Model, Protocol):
    @property
    def input_limits(self) -> InputLimits: ...

    def predict_with_truncation(self, examples: Sequence[Example]) -> tuple[Predictions, np.ndarray]:
        """Return the predictions, and a boolean per row that is true if part of its text was not read."""
        ...

    def find_unreadable_rows(self, examples: Sequence[Example]) -> np.ndarray:
        """Return a boolean per row that is true if the vocabulary does not cover its text."""
        ...

    def export(self, directory: Path, probes: Sequence[Example], onnx: bool) -> ExportResult:
        """Write files that load without cotrain into `directory`, and predict `probes` from those files."""
        ...


def read_classifier_settings(directory: Path) -> dict[str, Any]:
    settings = json.loads((directory / CLASSIFIER_FILE).read_bytes())
    require_format(directory, settings["format"], CLASSIFIER_FORMAT)
    return settings


def format_code_block(code: str) -> str:
    return f"```python\n{code}```"
