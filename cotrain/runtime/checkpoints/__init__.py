"""Finding pretrained models on the hub or on disk, and loading them."""

from cotrain.runtime.checkpoints.checkpoint import Checkpoint, find_checkpoint
from cotrain.runtime.checkpoints.loading import disable_garbage_collection, silence_transformers
from cotrain.runtime.checkpoints.tokenization import (
    CHARACTERS_PER_TOKEN,
    count_unknown_characters,
    require_readable,
)

__all__ = [
    "CHARACTERS_PER_TOKEN",
    "Checkpoint",
    "count_unknown_characters",
    "disable_garbage_collection",
    "find_checkpoint",
    "require_readable",
    "silence_transformers",
]
