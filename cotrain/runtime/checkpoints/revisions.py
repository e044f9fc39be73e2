"""Identifying a model directory by its content."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from cotrain.runtime.checkpoints.files import matches_any
from cotrain.runtime.progress import log
from cotrain.storage.files import read_json, write_json
from cotrain.storage.hashing import compute_checksum, compute_digest

_MIN_MEMOISED_BYTES = 2**20  # smaller files are hashed every time
_MIN_LOGGED_BYTES = 2**30
_DOCUMENTATION_PATTERNS = ".*", "*.md", "readme*", "license*", "licence*"


def compute_revisions(directory: Path, paths: list[str], cache_dir: Path) -> tuple[str, tuple[str, ...]]:
    """Return the content digest of the files `paths`, and the version 0.1 revisions that equal it.

    Version 0.1 hashed the names, sizes and modification times of the top-level files. Each such
    revision is recorded with the content that it was seen with, so it stays valid after a `touch`.
    """
    record_path = cache_dir / "models" / f"{compute_digest('directory', str(directory))}.json"
    previous = read_json(record_path) or {}
    checksums: dict[str, str] = {}
    memoised: dict[str, Any] = {}
    for path in paths:
        status = (directory / path).stat()
        # Unlike the modification time, st_ctime_ns cannot be restored after a write.
        key = compute_digest(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        checksum = previous.get("checksums", {}).get(key)
        if checksum is None and status.st_size >= _MIN_LOGGED_BYTES:
            log.info("Computing the checksum of %s, once.", directory / path)
        checksums[path] = checksum or compute_checksum(directory / path)
        if status.st_size >= _MIN_MEMOISED_BYTES:
            memoised[key] = checksums[path]
    revision = compute_digest(checksums)

    listing = _list_file_statuses(directory)
    without_documentation = [
        entry for entry in listing if not matches_any(entry[0].lower(), _DOCUMENTATION_PATTERNS)
    ]
    candidates = dict.fromkeys([compute_digest(listing), compute_digest(without_documentation)], revision)
    legacy_revisions = candidates | previous.get("legacy_revisions", {})
    record = {"name": str(directory), "checksums": memoised, "legacy_revisions": legacy_revisions}
    if record != previous:
        with suppress(OSError):  # with a read-only cache, the files are hashed again next time
            write_json(record_path, record)
    return revision, tuple(legacy for legacy, content in legacy_revisions.items() if content == revision)


def compute_legacy_revision(directory: Path) -> str:
    """Return the revision that version 0.1 gives `directory` now."""
    return compute_digest(_list_file_statuses(directory))


def _list_file_statuses(directory: Path) -> list[tuple[str, int, int]]:
    files = [path for path in sorted(directory.iterdir()) if path.is_file()]
    return [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
