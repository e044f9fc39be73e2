"""An encoder that sentence-transformers runs, with the checkpoint's own modules and default prompt."""

import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cotrain.runtime.checkpoints import Checkpoint
from cotrain.runtime.hardware import Hardware
from cotrain.runtime.progress import log
from cotrain.views.encoder.network import UNUSED_WEIGHTS, Encoder, TunableModel, get_tunable_parameters
from cotrain.views.encoder.sentence_config import read_default_prompt, require_supported_modules
from cotrain.views.encoder.tokenization import (
    RowTokenizer,
    TextInput,
    TokenizedRows,
    TransformersRowTokenizer,
    find_unknown_token_id,
)


@dataclass
class SentenceEncoder(Encoder):
    """Its output is the model's embedding, scaled to unit length."""

    is_export: bool = False  # the last module is then the classifier, which is not part of the embedding

    def load_sentence_model(self, dtype: torch.dtype | None = None) -> Any:
        """Return a new SentenceTransformer that computes the embedding from at most `max_tokens` tokens."""
        model = load_sentence_transformer(self.checkpoint, self.hardware, dtype)
        self._apply_tuned_weights(model)
        if self.is_export:
            del model[len(model) - 1]
        if is_static(model):
            model[0].tokenizer.enable_truncation(self.max_tokens)
        else:
            model.max_seq_length = self.max_tokens
        return model

    def load_tunable_model(self) -> TunableModel:
        from sentence_transformers.util import batch_to_device

        model = self.load_sentence_model(torch.float32).to(self.hardware.device)

        def embed_rows(rows: TokenizedRows, indices: np.ndarray) -> Tensor:
            inputs = model.preprocess(
                self._select_texts(rows, indices), prompt=self.row_tokenizer.prompt or None
            )
            embeddings = model(batch_to_device(inputs, self.hardware.device))["sentence_embedding"]
            return nn.functional.normalize(embeddings[:, : self.embedding_size].float(), dim=-1)

        return TunableModel(model, get_tunable_parameters(model), embed_rows, is_static(model))

    def load_weights(self) -> None:
        _ = self._model

    @cached_property
    def tokenizer(self) -> Any:
        return copy_tokenizer(self._model)

    @cached_property
    def row_tokenizer(self) -> RowTokenizer:
        """Used for row lengths and truncation only: the model tokenizes its own input."""
        return TransformersRowTokenizer(
            self.tokenizer, self.max_tokens, False, read_default_prompt(self.checkpoint)
        )

    @cached_property
    def embedding_size(self) -> int:
        return self._model.get_embedding_dimension()

    def run_frozen_layers(self, rows: TokenizedRows, indices: np.ndarray) -> tuple[Tensor, Tensor]:
        texts = self._select_texts(rows, indices)
        embeddings = self._model.encode(
            texts, batch_size=len(texts), convert_to_tensor=True, show_progress_bar=False
        )
        states = nn.functional.normalize(embeddings.float(), dim=-1)[:, None]
        return states, states.new_ones(len(texts), 1, dtype=torch.bool)

    def _select_texts(self, rows: TokenizedRows, indices: np.ndarray) -> list[TextInput]:
        texts = [rows.texts[index] for index in indices]
        if is_static(self._model) and self.row_tokenizer.prompt:  # it cannot prepend a prompt to a pair
            return [text if isinstance(text, str) else "\n".join(text) for text in texts]
        return texts

    def _copy_trainable_modules(self) -> tuple[Any, Any, Any]:
        return None, None, None

    @cached_property
    def _model(self) -> Any:
        log.info("Loading %s on %s, with sentence-transformers.", self.checkpoint.name, self.hardware)
        return self.load_sentence_model().to(self.hardware.device)


def load_sentence_transformer(
    checkpoint: Checkpoint, hardware: Hardware, dtype: torch.dtype | None = None
) -> Any:
    """Load a sentence-transformers model on the CPU, after checking its modules and weights."""
    require_supported_modules(checkpoint)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # a pooler that the checkpoint lacks is deterministic
        model = checkpoint.load_sentence_transformer(
            UNUSED_WEIGHTS,
            device="cpu",
            model_kwargs={"dtype": dtype or hardware.dtype, "attn_implementation": hardware.attention},
        )
    if is_static(model):  # it may be stored in float16, and gains nothing from bfloat16
        model.float()
    return model.eval().requires_grad_(False)


def is_static(model: Any) -> bool:
    return type(model[0]).__name__ == "StaticEmbedding"


def copy_tokenizer(model: Any) -> Any:
    """Return a transformers tokenizer that gives the tokens that the SentenceTransformer `model` reads."""
    tokenizer = copy.deepcopy(model[0].tokenizer)
    if not is_static(model):
        return tokenizer
    from tokenizers.processors import Sequence
    from transformers import PreTrainedTokenizerFast

    tokenizer.post_processor = Sequence([])  # static embeddings use no special tokens
    unknown_id = find_unknown_token_id(tokenizer)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        unk_token=None if unknown_id is None else tokenizer.id_to_token(unknown_id),
        pad_token=tokenizer.id_to_token(0),
        model_max_length=tokenizer.truncation["max_length"],
        model_input_names=["input_ids", "attention_mask"],
    )
