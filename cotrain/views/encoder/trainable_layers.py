"""An encoder's trainable layers and classification head."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from cotrain.runtime.batching import to_additive_mask
from cotrain.views.encoder.families import Family

_DROPOUT = 0.1


class TrainableLayers(nn.Module):
    """The trained layers and the head. It maps the frozen layers' output to logits and features.

    With `pooling="head"` the head is the architecture's own, on the first token. With any other
    pooling it is a linear layer on the standardised sentence embedding. With `fast_path`, a last layer
    of which only the first token is read computes only that token.
    """

    centre: Tensor
    spread: Tensor

    def __init__(
        self,
        stack: Any,
        dense: nn.Linear | None,
        output: nn.Linear,
        pooling: str,
        family: Family | None,
        dtype: torch.dtype,
        fast_path: bool = True,
    ) -> None:
        super().__init__()
        self.pooling, self.family, self.dtype, self.fast_path = pooling, family, dtype, fast_path
        # Where only the first token is read, the last layer is stored separately from the stack.
        self.last = stack.layer.pop(-1) if stack is not None and pooling != "mean" else None
        self.stack, self.dense, self.output = stack, dense, output
        self.dropout = nn.Dropout(_DROPOUT)
        self.register_buffer("centre", torch.zeros(output.in_features))
        self.register_buffer("spread", torch.ones(()))

    @property
    def layers(self) -> list[nn.Module]:
        """The trained layers, from the lowest."""
        return [*(self.stack.layer if self.stack else []), *([self.last] if self.last else [])]

    def get_trained_tensors(self) -> dict[str, Tensor]:
        """Return the tensors that a run stores. They exclude the frozen position embeddings."""
        parameters = {name: value for name, value in self.named_parameters() if value.requires_grad}
        return {**parameters, "centre": self.centre, "spread": self.spread}

    def compute_features(self, hidden: Tensor, mask: Tensor) -> Tensor:
        if not torch.is_autocast_enabled(hidden.device.type):
            hidden = hidden.float()
        if self.stack is None or self.family is None:
            return hidden[:, 0]
        stack = self.stack if self.fast_path else self._build_full_stack()
        if len(stack.layer):
            uses_autocast = self.dtype != torch.float32 and self.family.autocast
            attention_mask = (
                mask.long()
                if self.family.plain_mask
                else to_additive_mask(mask, torch.float32)[:, None, None]
            )
            with torch.autocast(hidden.device.type, torch.bfloat16, enabled=uses_autocast):
                hidden = stack(hidden.float(), attention_mask=attention_mask)[0].float()
        if self.last is not None and self.fast_path:
            hidden = self.family.first_token(self.last, self.stack, hidden, mask)[:, None]
        return pool_hidden_states(hidden, mask, self.pooling)

    def _build_full_stack(self) -> Any:
        """Return a shallow copy of the stack that includes the last layer."""
        stack = copy.copy(self.stack)
        stack._modules = {**stack._modules, "layer": nn.ModuleList(self.layers)}
        return stack

    def compute_head_input(self, features: Tensor) -> Tensor:
        """Return the output layer's input."""
        if self.dense is None or self.family is None:
            return (features - self.centre) / self.spread
        return self.family.activation(self.dense(features))

    def forward(self, hidden: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        features = self.compute_features(hidden, mask)
        inputs = self.dropout(self.compute_head_input(features))
        with torch.autocast(hidden.device.type, enabled=False):  # bfloat16 logits would tie
            return self.output(inputs.float()), features.float()


def pool_hidden_states(hidden: Tensor, mask: Tensor, pooling: str) -> Tensor:
    """Return one vector per row, of unit length unless `pooling` is head."""
    vectors = (hidden * mask[:, :, None]).sum(dim=1) if pooling == "mean" else hidden[:, 0]
    return vectors if pooling == "head" else nn.functional.normalize(vectors, dim=-1)
