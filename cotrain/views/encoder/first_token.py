"""An encoder's last layer, computed for the first token only.

The classifier reads no other token. A single query needs no keys or values: scores = (q·W_K)·hᵀ and
context = W_V·(Σ a·h), which reduces the layer's cost per token from 12·d² to 2·heads·d.

Each `run_*_layer` maps the layer, its stack, hidden states (rows, tokens, d) and their mask to (rows, d).
"""

from typing import Any

import torch
from torch import Tensor, einsum


def run_bert_layer(layer: Any, stack: Any, hidden: Tensor, mask: Tensor) -> Tensor:
    attention = layer.attention.self
    projections = attention.query, attention.key, attention.value
    context = compute_context(projections, attention.num_attention_heads, attention.dropout, hidden, mask)
    return _run_feed_forward(layer, layer.attention.output(context, hidden[:, 0]))


def run_mpnet_layer(layer: Any, stack: Any, hidden: Tensor, mask: Tensor) -> Tensor:
    block, attention = layer.attention, layer.attention.attn
    projections, head_count = (attention.q, attention.k, attention.v), attention.num_attention_heads
    bias = stack.compute_position_bias(hidden[:1])[:, :, 0]
    context = compute_context(projections, head_count, attention.dropout, hidden, mask, bias)
    return _run_feed_forward(layer, block.LayerNorm(block.dropout(attention.o(context)) + hidden[:, 0]))


def run_distilbert_layer(layer: Any, stack: Any, hidden: Tensor, mask: Tensor) -> Tensor:
    attention = layer.attention
    projections = attention.q_lin, attention.k_lin, attention.v_lin
    context = compute_context(projections, attention.n_heads, attention.dropout, hidden, mask)
    attended = layer.sa_layer_norm(attention.out_lin(context) + hidden[:, 0])
    return layer.output_layer_norm(layer.ffn(attended[:, None])[:, 0] + attended)


def run_deberta_layer(layer: Any, stack: Any, hidden: Tensor, mask: Tensor) -> Tensor:
    attention, first_token = layer.attention.self, hidden[:, 0]
    head_count = attention.num_attention_heads
    weights = attention.in_proj.weight.unflatten(0, (head_count, 3, -1)).transpose(0, 1).flatten(1, 2)
    query_weight, key_weight, value_weight = weights
    query = (first_token @ query_weight.T + attention.q_bias).unflatten(1, (head_count, -1))
    scale = (query.shape[-1] * (1 + len(attention.pos_att_type))) ** -0.5
    projections = getattr(attention, "pos_proj", None), getattr(attention, "pos_q_proj", None)
    bias = _compute_disentangled_bias(attention, stack, hidden, query, key_weight, None, *projections)
    context = _compute_absorbed_attention(
        query * scale,
        key_weight,
        value_weight,
        attention.v_bias,
        hidden,
        mask,
        attention.dropout,
        bias * scale,
    )
    return _run_feed_forward(layer, layer.attention.output(context, first_token))


def run_deberta_v2_layer(layer: Any, stack: Any, hidden: Tensor, mask: Tensor) -> Tensor:
    attention, first_token = layer.attention.self, hidden[:, 0]
    key, value = attention.key_proj, attention.value_proj
    query = attention.query_proj(first_token).unflatten(1, (attention.num_attention_heads, -1))
    scale = (query.shape[-1] * (1 + len(attention.pos_att_type))) ** -0.5
    projections = (
        getattr(attention, "pos_key_proj", key),
        getattr(attention, "pos_query_proj", attention.query_proj),
    )
    bias = _compute_disentangled_bias(attention, stack, hidden, query, key.weight, key.bias, *projections)
    context = _compute_absorbed_attention(
        query * scale, key.weight, value.weight, value.bias, hidden, mask, attention.dropout, bias * scale
    )
    return _run_feed_forward(layer, layer.attention.output(context, first_token))


def compute_context(
    projections: tuple[Any, Any, Any],  # the query, key and value layers
    head_count: int,
    dropout: Any,
    hidden: Tensor,
    mask: Tensor,
    bias: Tensor | float = 0,
) -> Tensor:
    """Return the first token's output (rows, d) of scaled dot-product attention."""
    query_projection, key, value = projections
    query = query_projection(hidden[:, 0]).unflatten(1, (head_count, -1))
    query = query * query.shape[-1] ** -0.5
    return _compute_absorbed_attention(
        query, key.weight, value.weight, value.bias, hidden, mask, dropout, bias
    )


def _compute_absorbed_attention(
    query: Tensor,  # (rows, heads, head size), scaled
    key_weight: Tensor,
    value_weight: Tensor,
    value_bias: Tensor,
    hidden: Tensor,
    mask: Tensor,
    dropout: Any,
    bias: Tensor | float = 0,
) -> Tensor:
    head_shape = query.shape[1:]
    # The key's bias adds a constant to every score, so the softmax is independent of it.
    scores = einsum("bhs,hsd->bhd", query, key_weight.unflatten(0, head_shape)) @ hidden.mT + bias
    probs = dropout(scores.masked_fill(~mask[:, None], -torch.inf).softmax(dim=-1))
    # With `value_weight` as the left operand, its gradient is contiguous and needs no copy.
    weighted_states = (probs @ hidden).transpose(0, 1).contiguous()
    context = (value_weight.unflatten(0, head_shape) @ weighted_states.mT).permute(2, 0, 1)
    return (context + probs.sum(dim=-1, keepdim=True) * value_bias.view(head_shape)).flatten(1)


def _compute_disentangled_bias(
    attention: Any,
    stack: Any,
    hidden: Tensor,
    query: Tensor,
    key_weight: Tensor,
    key_bias: Tensor | None,
    position_key_projection: Any,
    position_query_projection: Any,
) -> Tensor:
    """Return DeBERTa's content-to-position and position-to-content scores, (rows, heads, tokens)."""
    head_shape, scores = query.shape[1:], query.new_zeros(())
    if not attention.relative_attention:
        return scores
    table = stack.get_rel_embedding()
    offsets = stack.get_rel_pos(hidden[:1]).flatten(0, -2)[0]
    positions = attention.pos_dropout(table[(offsets + len(table) // 2).clamp(0, len(table) - 1)])
    if "c2p" in attention.pos_att_type:
        position_keys = position_key_projection(positions).unflatten(1, head_shape)
        scores = scores + einsum("bhs,ths->bht", query, position_keys)
    if "p2c" in attention.pos_att_type:
        position_queries = position_query_projection(positions).unflatten(1, head_shape)
        absorbed_queries = einsum("ths,hsd->thd", position_queries, key_weight.unflatten(0, head_shape))
        scores = scores + einsum("thd,btd->bht", absorbed_queries, hidden)
        if key_bias is not None:
            scores = scores + einsum("ths,hs->ht", position_queries, key_bias.view(head_shape))
    return scores


def _run_feed_forward(layer: Any, attended: Tensor) -> Tensor:
    return layer.output(layer.intermediate(attended), attended)
