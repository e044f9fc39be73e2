"""Installing an export: it is staged and verified first, and replaces only cotrain's own unedited files."""

import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from cotrain.data.rows import format_names
from cotrain.data.staging import open_staging_directory, remove_stale_staging_directories
from cotrain.runtime.progress import log
from cotrain.serving.description import (
    MANIFEST_FILE,
    ModelDescription,
    SavedModel,
    read_saved_model,
)
from cotrain.serving.verification import write_verified_export
from cotrain.storage.files import read_json, replace_file, write_json
from cotrain.storage.hashing import compute_checksum, compute_digest
from cotrain.types import UserError

_CARD = "README.md"
_ALTERNATE_CARD = "README.cotrain.md"  # the generated card, where README.md is the user's
_JOURNAL = ".cotrain-install.json"  # exists only during an installation, and after an interrupted one
_MTIME_TOLERANCE_SECONDS = 600  # tolerance for the modification times of a copied directory

Checksums = dict[str, str]  # by POSIX path, relative to the export


def export_model(
    saved: SavedModel, directory: Path, onnx: bool, cache_dir: Path, force: bool = False
) -> Path:
    """Export `saved` to `directory`. `force` also replaces edited files and users' files."""
    directory = directory.expanduser()
    resolved = directory.resolve()
    staging_parent = next(path for path in (resolved, *resolved.parents) if path.exists())
    for parent in (staging_parent, staging_parent.parent):
        remove_stale_staging_directories(parent)
    _require_export_directory(directory, force)
    _find_replaceable_files(directory, force)  # refuses edited files before any model loads

    with open_staging_directory(staging_parent) as staging_directory:
        staged = staging_directory / "export"
        write_verified_export(saved, staged, onnx, cache_dir)
        _install_export(saved.description, staged, directory, force)
    return directory


def _require_export_directory(directory: Path, force: bool) -> None:
    if not directory.exists() or (directory / MANIFEST_FILE).is_file() or (directory / _JOURNAL).is_file():
        return
    message = f"{directory} exists and is not a cotrain export. Specify a new or an empty directory"
    if not directory.is_dir() or (directory / "run.json").exists():
        raise UserError(f"{message}.")
    if not force and any(not path.name.startswith(".") for path in directory.iterdir()):
        raise UserError(f"{message}, or add --force to replace its files that have the export's names.")


def _find_replaceable_files(directory: Path, force: bool) -> Checksums:
    """Return the files of the export in `directory` that may be removed. Raise if its model was edited."""
    if (journal := read_json(directory / _JOURNAL)) is not None:
        previous, installed = (
            _select_unchanged(directory, journal[key]) for key in ("previous", "installed")
        )
        return previous | installed
    if not (directory / MANIFEST_FILE).is_file():
        return {}
    try:
        description = read_saved_model(directory).description
    except UserError:
        if force:  # a damaged manifest: only files that have the new export's names are replaced
            return {}
        raise
    current = _compute_checksums(directory, [MANIFEST_FILE, *description.files])
    manifest = read_json(directory / MANIFEST_FILE) or {}
    if description.checksums:
        recorded = {name: current[name] for name in current if name in description.checksums}
        edited = {name for name in recorded if recorded[name] != description.checksums[name]}
        if manifest.pop("digest", None) != compute_digest(manifest):
            edited.add(MANIFEST_FILE)
        recorded[MANIFEST_FILE] = current[MANIFEST_FILE]
    else:
        # The first release recorded no checksums. It wrote the manifest last; its card is always kept.
        recorded, deadline = current, (directory / MANIFEST_FILE).stat().st_mtime + _MTIME_TOLERANCE_SECONDS
        edited = {name for name in current if (directory / name).stat().st_mtime > deadline} | {_CARD}
    if force:
        return recorded
    _refuse_conflicts(directory, edited - {_CARD})
    return {name: checksum for name, checksum in recorded.items() if name not in edited}


def _install_export(description: ModelDescription, staged: Path, directory: Path, force: bool) -> None:
    previous = _find_replaceable_files(directory, force)  # it can change during verification

    def is_conflict(name: str) -> bool:
        path = directory / name
        if force or name in previous or not path.exists():
            return False
        return not path.is_file() or compute_checksum(path) != compute_checksum(staged / name)

    if keeps_card := is_conflict(_CARD):
        (staged / _CARD).rename(staged / _ALTERNATE_CARD)
    installed = _write_manifest(description, staged)
    _refuse_conflicts(directory, filter(is_conflict, installed))
    if not directory.exists():
        directory.parent.mkdir(parents=True, exist_ok=True)
        staged.rename(directory.resolve())
        return

    # Without its manifest a mixture of two exports does not open, and the journal lets the next export
    # identify the files of both.
    write_json(staged / _JOURNAL, {"previous": previous, "installed": installed})
    replace_file(staged / _JOURNAL, directory / _JOURNAL)
    with suppress(FileNotFoundError):
        shutil.copymode(directory / MANIFEST_FILE, staged / MANIFEST_FILE)
        (directory / MANIFEST_FILE).unlink()
    for name in previous.keys() - installed.keys():
        (directory / name).unlink()
        for parent in Path(name).parents[:-1]:
            with suppress(OSError):  # it still holds other files
                (directory / parent).rmdir()
    for name in sorted(installed, key=lambda name: name == MANIFEST_FILE):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        replace_file(staged / name, directory / name)
    (directory / _JOURNAL).unlink()
    if keeps_card:
        log.warning("Kept the existing %s. The new model's card is %s.", directory / _CARD, _ALTERNATE_CARD)


def _write_manifest(description: ModelDescription, staged: Path) -> Checksums:
    """Write the manifest into `staged`. Return the checksums of all its files."""
    names = sorted(path.name for path in staged.iterdir())
    checksums = _compute_checksums(staged, names)
    manifest = description.model_dump(mode="json") | {
        "format": description.export_format,
        "files": names,
        "checksums": checksums,
    }
    write_json(staged / MANIFEST_FILE, manifest | {"digest": compute_digest(manifest)})
    for path in staged.rglob("*.safetensors"):  # safetensors ignores the umask, and writes mode 0600
        shutil.copymode(staged / MANIFEST_FILE, path)
    return checksums | _compute_checksums(staged, [MANIFEST_FILE])


def _compute_checksums(directory: Path, names: Iterable[str]) -> Checksums:
    """Return the checksums of the files in and below the entries of `directory` that have these `names`."""
    selected_names = set(names)
    # Paths come from the listing, so a name in a manifest cannot refer to anything outside `directory`.
    entries = [path for path in sorted(directory.iterdir()) if path.name in selected_names]
    paths = [path for entry in entries for path in (entry, *sorted(entry.rglob("*"))) if path.is_file()]
    return {path.relative_to(directory).as_posix(): compute_checksum(path) for path in paths}


def _select_unchanged(directory: Path, recorded: Checksums) -> Checksums:
    current = _compute_checksums(directory, (name.partition("/")[0] for name in recorded))
    return dict(current.items() & recorded.items())


def _refuse_conflicts(directory: Path, names: Iterable[str]) -> None:
    if conflicts := sorted(names):
        raise UserError(
            f"{directory} has files that were edited or that cotrain did not write: "
            f"{format_names(conflicts, 5)}. Export to another directory, or add --force "
            "(force=True in Python) to replace them."
        )
