"""The reference path: a language model's own forward pass, once for each leaf of the answer tree."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from cotrain.lm.local.answer_tree import AnswerTree, NodeOutputs
from cotrain.lm.local.embedding import TokenRows, get_input_device
from cotrain.runtime.batching import pad_tokens


def run_reference_forward(
    model: Any, rows: TokenRows, tree: AnswerTree, soft_prompt: Tensor | None
) -> NodeOutputs:
    """Run any causal or encoder-decoder model on token ids, and keep its outputs at the tree's nodes."""
    device = get_input_device(model)
    if soft_prompt is not None:  # placeholders, whose embeddings are replaced
        pad_id = getattr(model.config.get_text_config(), "pad_token_id", None) or 0
        rows = [[*[pad_id] * len(soft_prompt), *row] for row in rows]
    if model.config.is_encoder_decoder:
        token_ids, mask = (tensor.to(device) for tensor in pad_tokens(rows))
        with _replace_leading_embeddings(model.get_encoder(), soft_prompt):
            encoder_outputs = model.get_encoder()(input_ids=token_ids, attention_mask=mask.long())
    outputs: dict[tuple[int, ...], tuple[Tensor, Tensor]] = {}
    for branch in reversed(tree.nodes):
        if branch in outputs:
            continue
        depths = torch.arange(len(branch) + 1)
        if model.config.is_encoder_decoder:
            decoder_ids = model.prepare_decoder_input_ids_from_labels(
                torch.tensor([[*branch, 0]] * len(rows))
            )
            inputs = {"encoder_outputs": encoder_outputs, "decoder_input_ids": decoder_ids.to(device)}
            hidden, logits = _run_at_positions(
                model, tree, depths[None], attention_mask=mask.long(), **inputs
            )
        else:
            token_ids, mask = (tensor.to(device) for tensor in pad_tokens([[*row, *branch] for row in rows]))
            positions = torch.tensor([[len(row) - 1] for row in rows]) + depths
            with _replace_leading_embeddings(model, soft_prompt):
                hidden, logits = _run_at_positions(
                    model, tree, positions, input_ids=token_ids, attention_mask=mask.long()
                )
        outputs |= {branch[:depth]: (hidden[:, depth], logits[:, depth]) for depth in range(len(branch) + 1)}
    return NodeOutputs(outputs[()][0], torch.stack([outputs[node][1] for node in tree.nodes], dim=1))


def _run_at_positions(
    model: Any, tree: AnswerTree, positions: Tensor, **inputs: Any
) -> tuple[Tensor, Tensor]:
    """Return the output layer's input and the model's logits at `positions` (rows, nodes).

    Only those positions enter the output layer, so the model still applies its own scaling or soft cap.
    """
    head, selected = model.get_output_embeddings(), []

    def select_positions(module: Any, arguments: tuple[Tensor, ...]) -> Tensor:
        selected.append(arguments[0][torch.arange(len(arguments[0]))[:, None], positions])
        return selected[0]

    with (
        head.register_forward_pre_hook(select_positions),
        head.register_forward_hook(lambda _, __, logits: tree.refine_logits(head, selected[0], logits)),
    ):
        logits = model(**inputs, use_cache=False).logits
    return selected[0], logits


@contextmanager
def _replace_leading_embeddings(model: Any, soft_prompt: Tensor | None) -> Iterator[None]:
    """Replace the first embeddings by `soft_prompt`. Some models cannot run on `inputs_embeds` alone."""

    def replace_embeddings(module: Any, arguments: Any, embeddings: Tensor) -> Tensor:
        if soft_prompt is None:
            return embeddings
        leading = soft_prompt.to(embeddings).expand(len(embeddings), -1, -1)
        return torch.cat([leading, embeddings[:, len(soft_prompt) :]], dim=1)

    with model.get_input_embeddings().register_forward_hook(replace_embeddings):
        yield
