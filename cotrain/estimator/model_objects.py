"""Saving a model that is in memory to the cache, where a run reads it like any other model directory."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from cotrain.runtime import checkpoints
from cotrain.storage.hashing import compute_checksum, compute_digest
from cotrain.storage.locks import acquire_lock
from cotrain.types import UserError


def is_model_object(value: Any) -> bool:
    """Return whether `value` is a model or pipeline of transformers or sentence-transformers, or a pair."""
    return isinstance(value, tuple) or hasattr(value, "save_pretrained")


def save_model_object(key: str, model: Any, cache_directory: Path) -> Path:
    """Return a directory with the current weights of `model`, named by its content."""
    (parent := cache_directory / "objects").mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".", dir=parent) as temporary, checkpoints.silence_transformers():
        staged = Path(temporary, "model")
        _write_model(key, model, staged, cache_directory)
        files = sorted(path for path in staged.rglob("*") if path.is_file())
        checksums = {path.relative_to(staged).as_posix(): compute_checksum(path) for path in files}
        directory = parent / compute_digest(checksums)
        with acquire_lock(directory.with_suffix(".lock"), "saving the same model"):
            if not directory.exists():
                staged.rename(directory)
    return directory


def _write_model(key: str, model: Any, directory: Path, cache_directory: Path) -> None:
    library = sys.modules.get("sentence_transformers")
    if library and isinstance(model, library.SentenceTransformer):
        model.save(str(directory), create_model_card=False)
        return
    if isinstance(model, tuple):
        components = model
    elif hasattr(model, "tokenizer"):  # a pipeline
        components = model.model, model.tokenizer
    elif getattr(model, "name_or_path", None):
        components = (
            model,
            checkpoints.find_checkpoint(model.name_or_path, cache_directory).load("AutoTokenizer"),
        )
    else:
        raise UserError(f"The tokenizer of the {key} object is unknown. Pass {key}=(model, tokenizer).")
    if len(components) != 2 or not all(hasattr(component, "save_pretrained") for component in components):
        raise UserError(f"{key} is a tuple, so it must be a transformers model and its tokenizer.")
    for component in components:
        component.save_pretrained(directory)
