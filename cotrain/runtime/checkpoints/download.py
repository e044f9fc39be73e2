"""Downloading a model from the Hugging Face hub, and pinning its name to a complete snapshot."""

import errno
import json
from contextlib import nullcontext, suppress
from pathlib import Path, PurePosixPath
from typing import Any

from cotrain.runtime.checkpoints.files import (
    CONFIG_FILES,
    VOCABULARY_PATTERNS,
    WEIGHT_FILES,
    list_files,
    matches_any,
    read_model_json,
    select_model_files,
)
from cotrain.runtime.checkpoints.loading import override_attribute, suppress_warnings
from cotrain.runtime.progress import console, log
from cotrain.storage.files import read_json, write_json
from cotrain.storage.hashing import compute_digest
from cotrain.types import UserError

_HUB_TIMEOUT_SECONDS = 10
_LOCAL_PATH_HINT = "give the path of a directory that holds the model"


def get_snapshot(name: str, revision: str | None, cache_dir: Path) -> Path:
    """Return the complete snapshot to which `name` is pinned. Missing files are downloaded first."""
    pin_path = cache_dir / "models" / f"{compute_digest(name, revision)}.json"
    pin = read_json(pin_path)
    snapshot = Path(pin["folder"]) if pin else None
    if pin and snapshot and "files" in pin and all((snapshot / path).is_file() for path in pin["files"]):
        return snapshot
    # Pins from version 0.1 list no files, and may point to an incomplete snapshot.
    if snapshot is None or "files" in (pin or {}) or not _is_snapshot_complete(name, snapshot):
        snapshot = _download_or_reuse(name, snapshot.name if snapshot else revision)
    files = select_model_files(list_files(snapshot), lambda path: read_model_json(snapshot / path))
    with suppress(OSError):  # with a read-only cache, the snapshot is checked again next time
        write_json(pin_path, {"name": name, "folder": str(snapshot), "files": files})
    return snapshot


def _is_snapshot_complete(name: str, snapshot: Path) -> bool:
    """Check, without the network, that `snapshot` has every file that loading reads."""
    import huggingface_hub as hub
    from huggingface_hub import errors

    paths = set(list_files(snapshot))
    with suppress(errors.CachedRepoTreeNotFoundError):  # other download tools store no listing
        paths |= {file.path for file in hub.get_cached_repo_tree(name, revision=snapshot.name)}
    required = select_model_files(paths, lambda path: read_model_json(snapshot / path))
    names = {PurePosixPath(path).name for path in required}
    if "tokenizer.json" in names:
        required = [
            path for path in required if not matches_any(PurePosixPath(path).name, VOCABULARY_PATTERNS)
        ]
    return (
        not paths.isdisjoint(CONFIG_FILES)
        and not names.isdisjoint(WEIGHT_FILES)
        and any(matches_any(name, ("tokenizer.json", *VOCABULARY_PATTERNS)) for name in names)
        and all((snapshot / path).is_file() for path in required)
    )


def _download_or_reuse(name: str, revision: str | None) -> Path:
    """Download the model. If the hub fails, a complete snapshot from an earlier download is used."""
    import httpx2
    import huggingface_hub as hub
    from huggingface_hub import constants, errors

    try:
        with (
            override_attribute(constants, "HF_HUB_DISABLE_TELEMETRY", True),
            suppress_warnings("huggingface_hub"),
        ):
            return _download_snapshot(name, revision)
    except errors.HFValidationError as error:
        raise UserError(
            f"{name} is neither a directory nor a valid Hugging Face hub name. Check the path or the name."
        ) from error
    except (OSError, ValueError, httpx2.HTTPError) as error:
        cached = [hub.try_to_load_from_cache(name, path, revision=revision) for path in CONFIG_FILES]
        snapshot = next((Path(path).parent for path in cached if isinstance(path, str)), None)
        if snapshot and _is_snapshot_complete(name, snapshot):
            return snapshot
        raise UserError(_describe_download_error(name, error, is_partial=snapshot is not None)) from error


def _download_snapshot(name: str, revision: str | None) -> Path:
    import huggingface_hub as hub
    from huggingface_hub import utils

    repository = hub.model_info(name, revision=revision, timeout=_HUB_TIMEOUT_SECONDS)
    paths = {file.rfilename for file in repository.siblings or []}

    def download_json(path: str) -> Any:
        with utils.disable_progress_bars():
            return json.loads(Path(hub.hf_hub_download(name, path, revision=repository.sha)).read_bytes())

    files = select_model_files(paths, download_json)
    if paths.isdisjoint(CONFIG_FILES) or not any(PurePosixPath(path).name in WEIGHT_FILES for path in files):
        raise UserError(
            f"{name} is not a transformers or sentence-transformers model: it needs config.json or "
            "modules.json, and weights in model.safetensors or pytorch_model.bin. Use another repository."
        )
    cached = [hub.try_to_load_from_cache(name, path, revision=repository.sha) for path in files]
    if not (is_cached := all(isinstance(path, str) for path in cached)):
        log.info("Downloading %s from the Hugging Face hub.", name)
    with utils.disable_progress_bars() if is_cached or not console.is_terminal else nullcontext():
        snapshot = Path(hub.snapshot_download(name, revision=revision, allow_patterns=files))
    # After a network error, snapshot_download may return whatever snapshot is cached.
    if missing := [path for path in files if not (snapshot / path).is_file()]:
        raise FileNotFoundError(missing[0])
    return snapshot


def _describe_download_error(name: str, error: BaseException, is_partial: bool) -> str:
    from huggingface_hub import constants, errors

    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
    error = cause or error
    if isinstance(error, errors.GatedRepoError):
        return (
            f"{name} is a gated model, which needs a licence and a token. Accept its licence at "
            f"{constants.ENDPOINT}/{name}, then set HF_TOKEN or run `hf auth login`."
        )
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
        return (
            f"Cannot download {name} to {constants.HF_HUB_CACHE}: {error.strerror}. "
            "Set HF_HUB_CACHE to a writable directory with free space."
        )
    if is_partial:
        return (
            f"The download of {name} is incomplete ({type(error).__name__}). Run the same command again "
            f"with access to the Hugging Face hub to resume it, or {_LOCAL_PATH_HINT}."
        )
    hint = "Check the name and the network"
    if isinstance(error, errors.RepositoryNotFoundError):
        hint = "Check the name, set HF_TOKEN if the model is private"
    return (
        f"{name} is not a directory, and cannot be fetched from the Hugging Face hub "
        f"({type(error).__name__}). {hint}, or {_LOCAL_PATH_HINT}."
    )
