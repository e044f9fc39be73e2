"""The module names of each encoder architecture's layers and classification head."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn.functional import gelu

from cotrain.views.encoder import first_token


@dataclass(frozen=True)
class Layout:
    """The structure of a BERT-like model, for `BertForward`."""

    module_names: tuple[str, ...]  # query, key, value, attention output, norm, up, down, norm
    # Reads the padding index from the config, if position ids start after it, as in RoBERTa.
    get_padding_index: Callable[[Mapping[str, Any]], int | None] = lambda config: None


@dataclass(frozen=True)
class Family:
    stack: str  # in the base model: the module whose `layer` is the list of layers
    dense: str  # in the sequence-classification model: the pooler's linear layer
    activation: Callable[[torch.Tensor], torch.Tensor]
    output: str
    first_token: Callable[[Any, Any, torch.Tensor, torch.Tensor], torch.Tensor]
    layout: Layout | None = None
    plain_mask: bool = False  # the stack takes a binary (rows, tokens) mask, not an additive one
    autocast: bool = True


_FEED_FORWARD = "intermediate.dense", "output.dense", "output.LayerNorm"
_BERT_MODULES = (
    *(f"attention.{name}" for name in ("self.query", "self.key", "self.value")),
    *("attention.output.dense", "attention.output.LayerNorm", *_FEED_FORWARD),
)
_MPNET_MODULES = *(f"attention.attn.{name}" for name in "qkvo"), "attention.LayerNorm", *_FEED_FORWARD
_DISTILBERT_MODULES = (
    *(f"attention.{name}_lin" for name in ("q", "k", "v", "out")),
    *("sa_layer_norm", "ffn.lin1", "ffn.lin2", "output_layer_norm"),
)

_BERT = Family(
    "encoder",
    "bert.pooler.dense",
    torch.tanh,
    "classifier",
    first_token.run_bert_layer,
    Layout(_BERT_MODULES),
)
_ROBERTA = replace(
    _BERT,
    dense="classifier.dense",
    output="classifier.out_proj",
    layout=Layout(_BERT_MODULES, lambda config: config.get("pad_token_id", 1)),
)
_DEBERTA = Family(
    "encoder", "pooler.dense", gelu, "classifier", first_token.run_deberta_v2_layer, plain_mask=True
)

FAMILIES = {
    "bert": _BERT,
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "camembert": _ROBERTA,
    "mpnet": replace(
        _ROBERTA, first_token=first_token.run_mpnet_layer, layout=Layout(_MPNET_MODULES, lambda config: 1)
    ),
    "distilbert": Family(
        "transformer",
        "pre_classifier",
        torch.relu,
        "classifier",
        first_token.run_distilbert_layer,
        Layout(_DISTILBERT_MODULES),
    ),
    "deberta": replace(
        _DEBERTA, first_token=first_token.run_deberta_layer, autocast=False
    ),  # it fails under autocast
    "deberta-v2": _DEBERTA,
}
