"""A prefix tree of the answers' tokens, so that one forward pass scores all answers."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from cotrain.types import UserError


class NodeOutputs(NamedTuple):
    features: torch.Tensor  # (rows, hidden size) the output layer's input at the answer's first position
    logits: torch.Tensor  # (rows, nodes, vocabulary) float32


class AnswerTree:
    """Node 0 is the position that predicts an answer's first token; the other nodes are answer prefixes.

    An edge is one token after one node, and a path is one spelling of one answer.
    """

    def __init__(
        self, spellings: Sequence[Sequence[Sequence[int]]], names: Sequence[str], device: torch.device
    ) -> None:
        labels: dict[tuple[int, ...], int] = {}  # by path
        for label, paths in enumerate(spellings):
            for path in map(tuple, paths):
                if labels.setdefault(path, label) != label:
                    raise UserError(
                        f"The model's tokenizer gives the answers {names[labels[path]]!r} and "
                        f"{names[label]!r} the same tokens. Set other words in prompts.answers."
                    )
        self.nodes = _sort_by_depth({path[:depth] for path in labels for depth in range(len(path))})
        edges = _sort_by_depth({path[: depth + 1] for path in labels for depth in range(len(path))})
        node_indices = {node: index for index, node in enumerate(self.nodes)}

        to_tensor = partial(torch.tensor, device=device)  # created once, because each copy would stall a GPU
        self.depths = to_tensor([len(node) for node in self.nodes])
        self.tokens = [node[-1] for node in self.nodes[1:]]
        # (nodes, nodes) each node attends to itself and its ancestors.
        self.attention_mask = to_tensor(
            [[query[: len(key)] == key for key in self.nodes] for query in self.nodes]
        )
        self._edge_nodes = to_tensor([node_indices[edge[:-1]] for edge in edges])
        self._edge_tokens = to_tensor([edge[-1] for edge in edges])
        self._token_ids = to_tensor(sorted({edge[-1] for edge in edges}))
        self.first_tokens = to_tensor(sorted({path[0] for path in labels}))
        # (edges, paths) the edges on each path, and the edges that extend it.
        self._path_edges = to_tensor([[p[: len(edge)] == edge for p in labels] for edge in edges]).float()
        self._extension_edges = to_tensor([[edge[:-1] == p for p in labels] for edge in edges]).float()
        self._class_paths = to_tensor(list(labels.values())) == to_tensor(range(len(spellings)))[:, None]
        self.class_edges = self._class_paths.float() @ self._path_edges.T > 0  # (classes, edges)

    def refine_logits(self, head: Any, hidden: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        """Return `logits = head(hidden)` in float32, with the answers' tokens recomputed at that precision.

        bfloat16 rounds a logit to about 0.1, which is enough to tie two answers.
        """
        if logits.dtype == torch.float32 or type(head) is not torch.nn.Linear or head.weight.is_meta:
            return logits.float()
        token_ids = self._token_ids.to(head.weight.device)
        bias = None if head.bias is None else head.bias[token_ids].float()
        inputs = hidden.to(token_ids.device, torch.float32)
        exact = torch.nn.functional.linear(inputs, head.weight[token_ids].float(), bias)
        return logits.float().index_copy_(-1, token_ids.to(logits.device), exact.to(logits.device))

    def apply_head(self, model: Any, hidden: torch.Tensor) -> NodeOutputs:
        """Apply the output layer to `hidden` (rows, nodes, hidden size). No scaling or soft cap follows."""
        head = model.get_output_embeddings()
        return NodeOutputs(hidden[:, 0], self.refine_logits(head, hidden, head(hidden)))

    def select_edges(self, log_probs: torch.Tensor) -> torch.Tensor:
        """Index (rows, nodes, vocabulary) log-probabilities to (rows, edges)."""
        return log_probs[:, self._edge_nodes.to(log_probs.device), self._edge_tokens.to(log_probs.device)]

    def score_answers(self, edge_log_probs: torch.Tensor, per_token: bool) -> torch.Tensor:
        """Return the answers' log-probabilities (rows, classes). `per_token` divides by a path's length."""
        path_edges, extension_edges, class_paths = (
            matrix.to(edge_log_probs.device)
            for matrix in (self._path_edges, self._extension_edges, self._class_paths)
        )
        # The probability of "billing" excludes that of its extension "billing error".
        stop_probs = (1 - edge_log_probs.exp() @ extension_edges).clamp(min=1e-6)
        path_log_probs = edge_log_probs @ path_edges + stop_probs.log()
        if per_token:
            path_log_probs = path_log_probs / path_edges.sum(dim=0)
        return path_log_probs[:, None].masked_fill(~class_paths, -torch.inf).logsumexp(dim=-1)


def _sort_by_depth(prefixes: set[tuple[int, ...]]) -> list[tuple[int, ...]]:
    return sorted(prefixes, key=lambda prefix: (len(prefix), prefix))
