"""Converting prompts' token ids to a language model's input embeddings."""

from collections.abc import Sequence
from typing import Any

import torch

from cotrain.runtime.batching import copy_to_device, pad_tokens

TokenRows = Sequence[Sequence[int]]


def get_input_device(model: Any) -> torch.device:
    """Return the device for token ids. Weights that `device_map` offloads are on the meta device."""
    return next((weight.device for weight in model.parameters() if not weight.is_meta), torch.device("cpu"))


def embed_rows(
    model: Any, rows: TokenRows, soft_prompt: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the padded embeddings with `soft_prompt` prepended, and their mask, which is on the CPU."""
    tokens, mask = pad_tokens(rows)
    embeddings = model.get_input_embeddings()(copy_to_device(tokens, model.device))
    if soft_prompt is not None:
        embeddings = torch.cat([soft_prompt.to(embeddings).expand(len(rows), -1, -1), embeddings], dim=1)
        mask = torch.cat([mask.new_ones(len(rows), len(soft_prompt)), mask], dim=1)
    return embeddings, mask
