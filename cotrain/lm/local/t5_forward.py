"""The fast path of T5 and mT5. It requires `run_t5_attention`, which `patch_model` installs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cotrain.lm.local.answer_tree import AnswerTree, NodeOutputs
from cotrain.lm.local.embedding import TokenRows, embed_rows
from cotrain.runtime.batching import copy_to_device, split_length_buckets, to_additive_mask
from cotrain.runtime.kernels import align_bias, compute_attention

T5_TYPES = "t5", "mt5"


def run_t5_forward(model: Any, rows: TokenRows, tree: AnswerTree, soft_prompt: Tensor | None) -> NodeOutputs:
    """Run the encoder once, then the decoder once on all nodes of `tree`."""
    embeddings, mask = embed_rows(model, rows, soft_prompt)
    decoder, device, node_count = model.decoder, embeddings.device, len(tree.nodes)
    padding_bias = copy_to_device(to_additive_mask(mask, embeddings.dtype), device)[:, None, None]
    memory = _run_encoder(model.encoder, embeddings, mask.sum(dim=1).tolist(), padding_bias)
    tokens = copy_to_device(torch.tensor([model.config.decoder_start_token_id, *tree.tokens]), device)
    hidden = decoder.embed_tokens(tokens).expand(len(rows), -1, -1)
    # A node's position is its depth in the tree, not its index in the sequence.
    depths = tree.depths.to(device)
    position_bias = decoder.block[0].layer[0].SelfAttention.compute_bias(node_count, node_count)
    tree_bias = to_additive_mask(tree.attention_mask.to(device), position_bias.dtype)
    node_bias = position_bias[:, :, depths][..., depths] + tree_bias
    hidden = _run_decoder(decoder, hidden, node_bias, memory, padding_bias)
    if getattr(model.config, "scale_decoder_outputs", False):
        hidden = hidden * model.model_dim**-0.5
    return tree.apply_head(model, hidden)


def _run_encoder(encoder: Any, embeddings: Tensor, lengths: list[int], padding_bias: Tensor) -> Tensor:
    """Return the encoder's output. Its layers run on one packed sequence of the length buckets' tokens."""
    length = embeddings.shape[1]
    buckets = split_length_buckets(lengths, embeddings.is_cpu)
    position_bias = encoder.block[0].layer[0].SelfAttention.compute_bias(length, length).contiguous()
    biases = [
        align_bias(position_bias[..., :width, :width] + padding_bias[rows, ..., :width])
        for rows, width in buckets
    ]
    hidden = torch.cat([embeddings[rows, :width].flatten(0, 1) for rows, width in buckets])[None]
    for block in encoder.block:
        hidden = block(hidden, None, biases)[0]
    outputs = _unpack_buckets(encoder.final_layer_norm(hidden), biases)
    return torch.cat([functional.pad(output, (0, 0, 0, length - output.shape[1])) for output in outputs])


def _run_decoder(
    decoder: Any, hidden: Tensor, node_bias: Tensor, memory: Tensor, padding_bias: Tensor
) -> Tensor:
    node_bias = align_bias(node_bias)
    for block in decoder.block:
        self_attention, cross_attention, feed_forward = block.layer
        if _should_absorb_projections(cross_attention.EncDecAttention, hidden.shape[1], memory):
            hidden = self_attention(hidden, None, node_bias)[0]
            hidden = hidden + _compute_absorbed_attention(
                cross_attention.EncDecAttention, cross_attention.layer_norm(hidden), memory, padding_bias
            )
            hidden = feed_forward(hidden)
        else:
            hidden = block(hidden, None, node_bias, memory, padding_bias)[0]
    return decoder.final_layer_norm(hidden)


def run_t5_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float,
    position_bias: Tensor | list[Tensor],
    **_: Any,
) -> tuple[Tensor, None]:
    """Implement transformers' attention interface. A list as `position_bias` has a bias for each bucket."""
    if isinstance(position_bias, list):
        return _compute_bucketed_attention(query, key, value, position_bias, scaling), None
    bias = position_bias if attention_mask is None else position_bias + attention_mask
    return compute_attention(query, key, value, bias, scaling).transpose(1, 2), None


def _compute_bucketed_attention(
    query: Tensor, key: Tensor, value: Tensor, biases: Sequence[Tensor], scale: float
) -> Tensor:
    """Compute attention on a packed sequence, from (1, heads, tokens, size) to (1, tokens, heads, size)."""
    unpacked = [_unpack_buckets(tensor.transpose(1, 2), biases) for tensor in (query, key, value)]
    contexts = []
    for bias, *bucket in zip(biases, *unpacked, strict=True):
        queries, keys, values = (tensor.transpose(1, 2) for tensor in bucket)
        contexts.append(compute_attention(queries, keys, values, bias, scale).transpose(1, 2).flatten(0, 1))
    return torch.cat(contexts)[None]


def _unpack_buckets(packed: Tensor, biases: Sequence[Tensor]) -> list[Tensor]:
    """Split (1, tokens, ...) into a (rows, width, ...) tensor for each bucket."""
    shapes = [(len(bias), bias.shape[-1]) for bias in biases]
    buckets = packed.squeeze(0).split([row_count * width for row_count, width in shapes])
    return [bucket.unflatten(0, shape) for bucket, shape in zip(buckets, shapes, strict=True)]


def _should_absorb_projections(attention: Any, node_count: int, memory: Tensor) -> bool:
    """Return whether absorbed attention needs fewer operations, and no adapter wraps W_K or W_V."""
    is_unwrapped = all(type(layer) is torch.nn.Linear for layer in (attention.k, attention.v))
    return is_unwrapped and 2 * node_count < min(attention.key_value_proj_dim, memory.shape[1])


def _compute_absorbed_attention(
    attention: Any, hidden: Tensor, memory: Tensor, padding_bias: Tensor
) -> Tensor:
    """Compute cross-attention with W_K applied to the queries and W_V to the result, not to `memory`."""
    head_shape = attention.n_heads, -1
    key_weight, value_weight = (layer.weight.unflatten(0, head_shape) for layer in (attention.k, attention.v))
    queries = torch.einsum("bnhs,hsd->bnhd", attention.q(hidden).unflatten(2, head_shape), key_weight)
    # With this operand order, the gradient of `memory` needs no transpose.
    probs = ((memory @ queries.flatten(1, 2).mT).mT + padding_bias[:, 0]).softmax(dim=-1)
    context = torch.einsum("bnhd,hsd->bnhs", (probs @ memory).view(queries.shape), value_weight)
    return attention.o(context.flatten(2))
