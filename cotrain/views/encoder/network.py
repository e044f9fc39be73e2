"""A pretrained transformer, split into frozen layers and trainable layers."""

import copy
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cotrain.runtime.batching import batch_by_length
from cotrain.runtime.checkpoints import Checkpoint
from cotrain.runtime.hardware import Hardware
from cotrain.runtime.progress import log
from cotrain.types import Example
from cotrain.views.encoder.bert_forward import BertForward, supports_bert_forward
from cotrain.views.encoder.chunking import Chunks, split_rows
from cotrain.views.encoder.families import FAMILIES, Family
from cotrain.views.encoder.sentence_config import find_input_checkpoint
from cotrain.views.encoder.tokenization import (
    RowTokenizer,
    TokenizedRows,
    TransformersRowTokenizer,
    copy_rust_tokenizer,
)
from cotrain.views.encoder.trainable_layers import TrainableLayers, pool_hidden_states

UNUSED_WEIGHTS: tuple[str, ...] = ("pooler.*",)  # no sentence embedding reads them, so they may be missing
_LAYER_PATTERN = re.compile(r"0\.\D+\.(\d+)\.")  # as in 0.encoder.layer.5.output.dense.weight
_T5_MODEL_TYPES = "t5", "mt5", "umt5"  # AutoModel would add a decoder, which needs its own inputs


@dataclass(frozen=True)
class TunableModel:
    """A float32 copy of an encoder, run by its own library so that gradients reach every layer."""

    module: nn.Module
    parameters: dict[str, nn.Parameter]  # those that can train, by their keys in `Encoder.tuned_weights`
    embed_rows: Callable[[TokenizedRows, np.ndarray], Tensor]  # unit-length embeddings of the rows at indices
    is_static: bool = False  # whether it has token embeddings and no transformer

    def select_last_layers(self, layer_count: int | None) -> dict[str, nn.Parameter]:
        """Return the parameters of the last `layer_count` layers and of later modules; all if it is None."""
        matches = {name: _LAYER_PATTERN.match(name) for name in self.parameters}
        layer_indices = {name: int(match[1]) for name, match in matches.items() if match}
        if layer_count is None or not layer_indices:
            return self.parameters
        first_index = max(layer_indices.values()) + 1 - layer_count
        return {
            name: parameter
            for name, parameter in self.parameters.items()
            if not name.startswith("0.") or (name in layer_indices and layer_indices[name] >= first_index)
        }


@dataclass
class Encoder:
    """A checkpoint with resolved settings. Its weights are loaded on first use."""

    checkpoint: Checkpoint
    hardware: Hardware
    pooling: str
    trained_layers: int
    max_tokens: int
    max_chunks: int = 1
    # Replacements for pretrained weights, keyed by "<module index>.<parameter name>".
    tuned_weights: Mapping[str, Tensor] = field(default_factory=dict, repr=False)

    @cached_property
    def input_checkpoint(self) -> Checkpoint:
        return find_input_checkpoint(self.checkpoint)

    @cached_property
    def config(self) -> dict[str, Any]:
        return self.input_checkpoint.read_json("config.json") or {}

    @property
    def family(self) -> Family | None:
        return FAMILIES.get(self.config.get("model_type", ""))

    @property
    def has_token_types(self) -> bool:
        return self.config.get("type_vocab_size", 0) > 1

    @cached_property
    def embedding_size(self) -> int:
        return self.input_checkpoint.load("AutoConfig").get_text_config().hidden_size

    @cached_property
    def tokenizer(self) -> Any:
        return self.input_checkpoint.load("AutoTokenizer")

    @cached_property
    def row_tokenizer(self) -> RowTokenizer:
        if self.hardware.fast_paths and self.tokenizer.is_fast:
            return copy_rust_tokenizer(self.tokenizer, self.max_tokens, self.has_token_types)
        return TransformersRowTokenizer(self.tokenizer, self.max_tokens, self.has_token_types)

    def load_weights(self) -> None:
        _ = self._split_model

    def load_pretrained(self) -> Any:
        """Load the whole model in float32, as transformers does."""
        auto_class, optional_weights = "AutoModel", UNUSED_WEIGHTS
        if self.pooling == "head":
            auto_class, optional_weights = "AutoModelForSequenceClassification", self._list_new_head_weights()
        elif self.config.get("model_type") in _T5_MODEL_TYPES:
            auto_class = "AutoModelForTextEncoding"
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # a head that the checkpoint lacks is deterministic
            model = self.input_checkpoint.load(
                auto_class, optional_weights, dtype=torch.float32, attn_implementation=self.hardware.attention
            )
        self._apply_tuned_weights([model])
        return model.eval().requires_grad_(False)

    def load_tunable_model(self) -> TunableModel:
        model = self.load_pretrained().to(self.hardware.device)

        def embed_rows(rows: TokenizedRows, indices: np.ndarray) -> Tensor:
            inputs, mask = self._pad_batch(rows, indices)
            hidden = model(**inputs, attention_mask=mask.long())[0]
            return pool_hidden_states(hidden.float(), mask, self.pooling)

        return TunableModel(model, get_tunable_parameters([model]), embed_rows)

    def describe_length_limit(self) -> str:
        return f"{self.max_chunks} chunks of " * (self.max_chunks > 1) + f"{self.max_tokens} tokens"

    def split_rows(self, examples: Sequence[Example]) -> Chunks:
        return split_rows(examples, self.row_tokenizer, self.max_chunks)

    def tokenize(self, examples: Sequence[Example]) -> TokenizedRows:
        return self.row_tokenizer.tokenize(examples)

    def split_batches(self, rows: TokenizedRows) -> list[np.ndarray]:
        return batch_by_length(rows.lengths.clip(min=1), self.hardware.batch_tokens)

    @torch.no_grad()
    def run_frozen_layers(self, rows: TokenizedRows, indices: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return a batch's states (rows, tokens, d) and their mask, on the device.

        With no trained layer, each row has one pooled state.
        """
        inputs, mask = self._pad_batch(rows, indices)
        hidden = self._frozen_forward(mask, **inputs)
        if self.trained_layers:
            return hidden, mask
        return pool_hidden_states(hidden.float(), mask, self.pooling)[:, None], mask[:, :1]

    def create_trainable_layers(self, output_count: int | None) -> TrainableLayers:
        """Copy the trainable layers. The output layer is zero, or pretrained if `output_count` is None."""
        stack, dense, output = self._copy_trainable_modules()
        if output_count is not None:
            # skip_init leaves the global random generator unchanged.
            output = nn.utils.skip_init(nn.Linear, self.embedding_size, output_count)
            nn.init.zeros_(output.weight)
            nn.init.zeros_(output.bias)
        for module in (stack and stack.layer, dense, output):
            if module is not None:
                module.requires_grad_(True)
        # The first-token kernels implement neither a causal mask nor DeBERTa's talking heads.
        is_standard = not (self.config.get("is_decoder") or self.config.get("talking_head"))
        fast_path = self.hardware.fast_paths and is_standard
        trainable = TrainableLayers(
            stack, dense, output, self.pooling, self.family, self.hardware.dtype, fast_path
        )
        return trainable.to(self.hardware.device).eval()

    def _pad_batch(self, rows: TokenizedRows, indices: np.ndarray) -> tuple[dict[str, Tensor], Tensor]:
        return rows.pad_batch(indices, self.config.get("pad_token_id") or 0, self.hardware.device)

    @torch.no_grad()
    def _apply_tuned_weights(self, modules: Sequence[Any]) -> None:
        if self.tuned_weights:
            parameters = get_tunable_parameters(modules)
            for name, value in self.tuned_weights.items():
                parameters[name].copy_(value)

    def _copy_trainable_modules(self) -> tuple[Any, Any, Any]:
        return copy.deepcopy(self._split_model[1])

    def _list_new_head_weights(self) -> tuple[str, ...]:
        """Return patterns for the head's weights, unless the checkpoint declares a trained head."""
        assert self.family is not None
        architectures = self.config.get("architectures") or []
        labels = [str(label).lower() for label in self.config.get("id2label", {}).values()]
        if "entailment" in labels or any("ForSequenceClassification" in name for name in architectures):
            return ()
        return f"{self.family.dense}.*", f"{self.family.output}.*"

    @cached_property
    def _split_model(self) -> tuple[Any, tuple[Any, Any, Any]]:
        """The base model without its trainable layers; and the trainable stack, dense and output modules."""
        log.info("Loading %s on %s.", self.checkpoint.name, self.hardware)
        model = self.load_pretrained()
        base, stack, dense, output = model.base_model, None, None, None
        if self.pooling == "head" and self.family:
            dense, output = model.get_submodule(self.family.dense), model.get_submodule(self.family.output)
        if getattr(base, "pooler", None) is not None:
            base.pooler = None
        if self.trained_layers:
            frozen_stack = self._get_stack(base)
            layers, frozen_stack.layer = frozen_stack.layer, None
            stack = copy.deepcopy(frozen_stack)
            frozen_stack.layer, stack.layer = layers[: -self.trained_layers], layers[-self.trained_layers :]
            if len(frozen_stack.layer) and hasattr(stack, "conv"):
                stack.conv = None  # DeBERTa v2 applies it after the first layer only
        return base, (stack, dense, output)

    @cached_property
    def _frozen_forward(self) -> Callable[..., Tensor]:
        """A function from a mask and the tokenizer's outputs to hidden states."""
        base = self._split_model[0]
        if self.hardware.fast_paths and supports_bert_forward(self.config):
            first_only = not self.trained_layers and self.pooling != "mean"
            fast_forward = BertForward(self.config, base.state_dict(), self.hardware, first_only)
            base.to("meta")  # release the second copy of the weights
            return fast_forward
        base.to(self.hardware.device, self.hardware.dtype)
        if self.trained_layers and not len(self._get_stack(base).layer):
            return lambda mask, **inputs: base.embeddings(**inputs)
        return lambda mask, **inputs: base(**inputs, attention_mask=mask.long())[0]

    def _get_stack(self, base: Any) -> Any:
        assert self.family is not None
        return getattr(base, self.family.stack)


def get_tunable_parameters(modules: Sequence[Any]) -> dict[str, nn.Parameter]:
    """Return the parameters that fine-tuning updates, given a transformer or a SentenceTransformer's modules.

    A transformer's token embeddings stay frozen. They are half of MiniLM's weights, and a batch uses few.
    """
    parameters = {}
    for index, module in enumerate(modules):
        module = getattr(module, "auto_model", module)
        table = module.get_input_embeddings().weight if hasattr(module, "get_input_embeddings") else None
        for name, parameter in module.named_parameters():
            if parameter is not table and not name.startswith("pooler."):
                parameters[f"{index}.{name}"] = parameter
    return parameters
