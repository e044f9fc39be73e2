"""A classifier that consists of an encoder's frozen layers and the trained layers above them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from cotrain.runtime.batching import batch_by_length, map_batches, pad_rows
from cotrain.runtime.hardware import Hardware
from cotrain.storage.files import write_json
from cotrain.types import Example, Predictions, UserError
from cotrain.views.encoder.chunking import average_chunks
from cotrain.views.encoder.export.exporter import export_classifier
from cotrain.views.encoder.network import Encoder
from cotrain.views.encoder.readability import find_fragmented_rows, find_unknown_rows
from cotrain.views.encoder.tokenization import TokenizedRows
from cotrain.views.encoder.trainable_layers import TrainableLayers
from cotrain.views.student import CLASSIFIER_FILE, CLASSIFIER_FORMAT, WEIGHTS_FILE, ExportResult, InputLimits
from cotrain.views.training_loop import assign_parameters, copy_parameters

_TUNED_PREFIX = "tuned."  # of the keys of fine-tuned weights in the weights file
_TOKENIZED_ROWS = 4096  # tokenized at once, while an accelerator still runs the previous rows

_BatchOutput = tuple[np.ndarray, tuple[torch.Tensor, torch.Tensor]]  # row indices; logits and features


@dataclass
class Classifier:
    encoder: Encoder
    trainable: TrainableLayers
    classes: tuple[str, ...]
    # Returns the frozen layers' cached output. If None, each prediction runs them.
    load_states: Callable[[Sequence[Example]], Sequence[torch.Tensor]] | None = None
    output_mapping: np.ndarray | None = None  # (outputs, classes), for an untrained NLI head
    trained_on_byte_fragments: bool = True  # if False, a row whose letters are split into bytes is unreadable

    @property
    def input_limits(self) -> InputLimits:
        return InputLimits(
            self.encoder.describe_length_limit(),
            "Shorten them, or train with a larger encoder.max_tokens or encoder.max_chunks.",
            "For such text, train with a multilingual encoder.",
        )

    def predict(self, examples: Sequence[Example]) -> Predictions:
        if self.load_states is None:
            return self.predict_with_truncation(examples)[0]
        return self._build_predictions(
            examples, *run_trainable_layers(self.trainable, self.load_states(examples), self.encoder.hardware)
        )

    @torch.no_grad()
    def predict_with_truncation(self, examples: Sequence[Example]) -> tuple[Predictions, np.ndarray]:
        """Return the predictions, and a boolean per row that is true if part of its text was not read.

        It bypasses the cache, holds one batch of hidden states at a time, and copies to the host once.
        """
        self.trainable.eval()
        outputs: list[_BatchOutput] = []
        chunks = self.encoder.split_rows(examples)
        truncated = np.zeros(len(chunks.examples), dtype=bool)
        for start in range(0, len(chunks.examples), _TOKENIZED_ROWS):
            rows = self.encoder.tokenize(chunks.examples[start : start + _TOKENIZED_ROWS])
            truncated[start : start + _TOKENIZED_ROWS] = rows.truncated
            batches = map_batches(partial(self._run_batch, rows), self.encoder.split_batches(rows))
            outputs += [(start + batch, output) for batch, output in batches]
        # The head is linear where rows have chunks, so their mean logits are those of their mean embedding.
        logits, features = (
            average_chunks(values, chunks.counts) for values in _gather_outputs(self.trainable, outputs)
        )
        return self._build_predictions(examples, logits, features), chunks.find_truncated_rows(truncated)

    def find_unreadable_rows(self, examples: Sequence[Example]) -> np.ndarray:
        """Return a boolean per row: the tokenizer cannot represent its text."""
        unreadable = find_unknown_rows(self.encoder.row_tokenizer, examples)
        if self.trained_on_byte_fragments:
            return unreadable
        return unreadable | find_fragmented_rows(self.encoder.row_tokenizer, examples)

    def _run_batch(self, rows: TokenizedRows, batch: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        logits, features = self.trainable(*self.encoder.run_frozen_layers(rows, batch))
        return logits, features.clone()  # a view would keep the whole batch's hidden states alive

    def _build_predictions(
        self, examples: Sequence[Example], logits: torch.Tensor, features: torch.Tensor
    ) -> Predictions:
        if not (is_finite := logits.isfinite().all(dim=1)).all():
            row_id = examples[int(is_finite.int().argmin())].id
            raise UserError(f"The encoder returned a non-finite score for row {row_id}.")
        probs = logits.softmax(dim=1).numpy()
        if self.output_mapping is not None:
            probs = probs @ self.output_mapping
        return Predictions(probs, features.numpy())

    def save(self, directory: Path) -> None:
        encoder = self.encoder
        tuned_weights = {_TUNED_PREFIX + name: value for name, value in encoder.tuned_weights.items()}
        save_file(
            copy_parameters(self.trainable.get_trained_tensors()) | tuned_weights, directory / WEIGHTS_FILE
        )
        settings = {
            "format": 1,
            "classes": self.classes,
            "model": encoder.checkpoint.name,
            "revision": encoder.checkpoint.revision,
            "pooling": encoder.pooling,
            "trained_layers": encoder.trained_layers,
            "max_tokens": encoder.max_tokens,
            "trained_on_byte_fragments": self.trained_on_byte_fragments,
        }
        if tuned_weights or encoder.max_chunks > 1:
            settings |= {
                "format": CLASSIFIER_FORMAT,
                "fine_tuned": bool(tuned_weights),
                "max_chunks": encoder.max_chunks,
            }
        write_json(directory / CLASSIFIER_FILE, settings)

    def export(self, directory: Path, probes: Sequence[Example], onnx: bool) -> ExportResult:
        return export_classifier(self.encoder, self.trainable, self.classes, directory, probes, onnx)


def get_encoder_settings(settings: dict[str, Any]) -> tuple[str, int, int, int]:
    """Return `pooling`, `trained_layers`, `max_tokens` and `max_chunks` from a classifier.json."""
    return (
        settings["pooling"],
        settings["trained_layers"],
        settings["max_tokens"],
        settings.get("max_chunks", 1),
    )


def load_stored_classifier(encoder: Encoder, settings: dict[str, Any], directory: Path) -> Classifier:
    """Load the weights in `directory` onto `encoder`. `settings` is the content of its classifier.json."""
    try:
        weights = load_file(directory / WEIGHTS_FILE)
    except SafetensorError as error:
        raise UserError(
            f"The weights in {directory} are damaged. The same `cotrain run` command restores them."
        ) from error
    if settings.get("fine_tuned"):
        names = [name for name in weights if name.startswith(_TUNED_PREFIX)]
        if not names:
            raise UserError(f"{directory / WEIGHTS_FILE} has no fine-tuned weights. Copy the run again.")
        encoder = replace(
            encoder, tuned_weights={name.removeprefix(_TUNED_PREFIX): weights[name] for name in names}
        )
    trainable = encoder.create_trainable_layers(len(settings["classes"]))
    assign_parameters(trainable.get_trained_tensors(), weights)
    return Classifier(
        encoder,
        trainable,
        tuple(settings["classes"]),
        trained_on_byte_fragments=settings.get("trained_on_byte_fragments", True),
    )


@torch.no_grad()
def run_trainable_layers(
    trainable: TrainableLayers, states: Sequence[torch.Tensor], hardware: Hardware
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the logits and features of every row, on the CPU."""
    trainable.eval()

    def run_batch(batch: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        hidden, mask = pad_rows([states[row] for row in batch])
        logits, features = trainable(hidden.to(hardware.device), mask.to(hardware.device))
        return logits, features.clone()

    batches = batch_by_length([len(row) for row in states], 4 * hardware.batch_tokens)
    return _gather_outputs(trainable, map_batches(run_batch, batches))


def _gather_outputs(
    trainable: TrainableLayers, outputs: Iterable[_BatchOutput]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Concatenate the batches' logits and features in row order, on the CPU."""
    if not (batches := list(outputs)):
        return torch.empty(0, trainable.output.out_features), torch.empty(0, trainable.output.in_features)
    order = np.concatenate([indices for indices, _ in batches]).argsort()
    logits, features = (torch.cat([output[index] for _, output in batches])[order].cpu() for index in (0, 1))
    return logits, features
