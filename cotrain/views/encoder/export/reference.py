"""An export as its own library runs it, for verification and for conversion to ONNX."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cotrain.runtime.checkpoints import Checkpoint
from cotrain.runtime.hardware import Hardware
from cotrain.views.encoder.sentence_config import read_default_prompt
from cotrain.views.encoder.sentence_encoder import copy_tokenizer, is_static, load_sentence_transformer
from cotrain.views.encoder.tokenization import TextInput


class TransformersReference(nn.Module):
    """A sequence-classification model. `forward` maps padded tokens to probabilities."""

    library, prompt = "transformers", ""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        self.model = checkpoint.load("AutoModelForSequenceClassification", dtype=torch.float32)
        self.tokenizer = checkpoint.load("AutoTokenizer")
        self.eval().requires_grad_(False)

    def predict_proba(self, texts: Sequence[TextInput]) -> np.ndarray:
        return self(**self.tokenizer(texts, padding=True, truncation=True, return_tensors="pt")).numpy()

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None
    ) -> Tensor:
        types = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        return self.model(input_ids=input_ids, attention_mask=attention_mask, **types)[0].softmax(dim=-1)


class SentenceTransformersReference(nn.Module):
    """A SentenceTransformer whose embedding is the logits. `forward` expects tokens that include `prompt`."""

    library = "sentence-transformers"

    def __init__(self, checkpoint: Checkpoint, hardware: Hardware) -> None:
        super().__init__()
        self.model = load_sentence_transformer(checkpoint, hardware)
        self.tokenizer, self.prompt = copy_tokenizer(self.model), read_default_prompt(checkpoint)
        features = self.model.preprocess(["text"], prompt=self.prompt or None)
        self.prompt_length = features.get("prompt_length", 0)
        self.eval()

    def predict_proba(self, texts: Sequence[TextInput]) -> np.ndarray:
        logits = self.model.encode(texts, convert_to_tensor=True, show_progress_bar=False)
        return logits.softmax(dim=-1).numpy()

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None
    ) -> Tensor:
        modules = list(self.model)
        features: dict[str, Any] = {"input_ids": input_ids, "attention_mask": attention_mask}
        if token_type_ids is not None:
            features["token_type_ids"] = token_type_ids
        if is_static(self.model):  # its own input is unpadded ids with offsets
            mask = attention_mask[:, :, None]
            vectors = nn.functional.embedding(input_ids, modules.pop(0).embedding.weight) * mask
            features["sentence_embedding"] = vectors.sum(dim=1) / mask.sum(dim=1).clamp(min=1)
        for module in modules:
            if not getattr(module, "include_prompt", True):
                # Pooling would do this itself, with a data-dependent branch that cannot be traced.
                is_text = attention_mask.cumsum(dim=1) > self.prompt_length
                features["attention_mask"] = attention_mask * is_text
            features = module(features)
        return features["sentence_embedding"].softmax(dim=-1)


ReferenceModel = TransformersReference | SentenceTransformersReference
