"""Choosing an encoder's pooling, trained layers and token limit, and the library that runs it."""

from typing import Any

from cotrain.runtime.checkpoints import Checkpoint
from cotrain.runtime.hardware import Hardware
from cotrain.types import UserError
from cotrain.views.encoder.families import FAMILIES
from cotrain.views.encoder.network import Encoder
from cotrain.views.encoder.sentence_config import (
    detect_plain_pooling,
    find_input_checkpoint,
    read_max_sequence_length,
    read_modules,
    require_supported_modules,
)
from cotrain.views.encoder.sentence_encoder import SentenceEncoder

_DEFAULT_MAX_TOKENS = 256
_DEFAULT_MAX_SENTENCE_TOKENS = 512  # for models that sentence-transformers runs
_MAX_TOKENS_WITHOUT_POSITIONS = 4096  # bounds the automatic limit for T5 and static embeddings


def create_encoder(
    checkpoint: Checkpoint,
    hardware: Hardware,
    pooling: str,
    trained_layers: int,
    max_tokens: int,
    max_chunks: int = 1,
) -> Encoder:
    """Create the encoder for resolved or stored settings."""
    uses_modules = pooling == "sentence_transformers" or (
        not (hardware.fast_paths or trained_layers) and pooling == detect_plain_pooling(checkpoint)
    )
    encoder_class = SentenceEncoder if uses_modules else Encoder
    return encoder_class(checkpoint, hardware, pooling, trained_layers, max_tokens, max_chunks)


def plan_encoder(
    checkpoint: Checkpoint,
    hardware: Hardware,
    pooling: str | None,
    trained_layers: int | None,
    max_tokens: int | None,
    max_chunks: int = 1,
) -> Encoder:
    """Create an encoder, resolving each setting that is None from the checkpoint's files."""
    config, modules = _read_config(checkpoint), read_modules(checkpoint)
    is_trainable = config.get("model_type") in FAMILIES
    if pooling is None and modules:
        pooling = (is_trainable and detect_plain_pooling(checkpoint)) or "sentence_transformers"
    pooling = pooling or ("head" if is_trainable and max_chunks == 1 else "mean")
    trained_layers = int(pooling == "head") if trained_layers is None else trained_layers
    if max_chunks > 1 and (trained_layers or pooling == "head"):
        raise UserError(
            f"encoder.max_chunks={max_chunks} averages embeddings, so it needs encoder.trained_layers=0 and "
            "another pooling than head. To train layers on chunks, use encoder=fine_tuned_minilm."
        )
    is_static = bool(modules) and modules[0].name == "StaticEmbedding"
    if is_static and (trained_layers or pooling != "sentence_transformers"):
        raise UserError(
            f"{checkpoint.name} has static embeddings, and no layers to pool or train. Leave encoder.pooling "
            "and encoder.trained_layers unset."
        )
    if not is_trainable and (trained_layers or pooling == "head"):
        raise UserError(
            f"{checkpoint.name} works only with encoder.trained_layers=0 and without encoder.pooling=head. "
            f"Layers can be trained in these architectures: {', '.join(FAMILIES)}."
        )
    default_max_tokens = _DEFAULT_MAX_TOKENS
    if pooling == "sentence_transformers":
        _validate_sentence_settings(checkpoint, trained_layers)
        own_length = read_max_sequence_length(checkpoint) or _DEFAULT_MAX_SENTENCE_TOKENS
        default_max_tokens = min(own_length, _DEFAULT_MAX_SENTENCE_TOKENS)
    if trained_layers > (depth := config.get("num_hidden_layers") or config.get("n_layers") or 0):
        raise UserError(f"encoder.trained_layers is {trained_layers}, but {checkpoint.name} has {depth}.")
    max_tokens = max_tokens or default_max_tokens
    max_tokens = min(max_tokens, _read_position_limit(checkpoint, pooling) or max_tokens)
    return create_encoder(checkpoint, hardware, pooling, trained_layers, max_tokens, max_chunks)


def get_token_limit(encoder: Encoder) -> int:
    """Return the largest value to which `encoder.max_tokens` may be raised automatically."""
    return _read_position_limit(encoder.checkpoint, encoder.pooling) or _MAX_TOKENS_WITHOUT_POSITIONS


def _validate_sentence_settings(checkpoint: Checkpoint, trained_layers: int) -> None:
    if not read_modules(checkpoint):
        raise UserError(
            f"encoder.pooling=sentence_transformers needs modules.json, and {checkpoint.name} has none. "
            "Leave encoder.pooling unset."
        )
    require_supported_modules(checkpoint)
    if trained_layers:
        raise UserError(
            f"encoder.trained_layers is {trained_layers}, but no layer can be trained under the "
            f"sentence-transformers modules of {checkpoint.name}. Set encoder.trained_layers=0 to use its "
            "own embedding, or encoder.pooling=mean to train its transformer without those modules."
        )


def _read_position_limit(checkpoint: Checkpoint, pooling: str) -> int | None:
    config = _read_config(checkpoint)
    position_count = config.get("max_position_embeddings") or config.get("n_positions") or 0
    if position_count <= 0:
        return None
    if pooling == "sentence_transformers" and read_max_sequence_length(checkpoint) == position_count:
        return position_count
    return position_count - 2  # RoBERTa and MPNet reserve two positions


def _read_config(checkpoint: Checkpoint) -> dict[str, Any]:
    return find_input_checkpoint(checkpoint).read_json("config.json") or {}
