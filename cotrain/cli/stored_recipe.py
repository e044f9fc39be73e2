"""A command that names no recipe continues its stored run, even if the default recipe has changed since."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import yaml

from cotrain.cli.overrides import get_key
from cotrain.storage.files import read_json
from cotrain.storage.run_directory import OUTPUT_DIRECTORY

_FORMAT_1_RECIPE = "robust"  # the default of version 0.1


class StoredRecipes:
    """Finds the recipe under which a job's overrides started a run of format 1."""

    def find_recipe(self, overrides: Sequence[str], run_directory: str | None) -> str | None:
        if "recipe" in map(get_key, overrides):
            return None
        if run_directory is None:
            directory = self._directories_by_overrides.get(tuple(overrides))
        else:
            directory = Path(run_directory).expanduser()
        if directory and _read_implicit_overrides(directory) is not None:
            with suppress(OSError, yaml.YAMLError, KeyError, TypeError):
                recipe = yaml.load((directory / "config.yaml").read_bytes(), yaml.CSafeLoader)["recipe"]
                return recipe if recipe == _FORMAT_1_RECIPE else None
        return None

    @cached_property
    def _directories_by_overrides(self) -> dict[tuple[str, ...] | None, Path]:
        return {
            _read_implicit_overrides(path): path
            for path in OUTPUT_DIRECTORY.glob(f"*-{_FORMAT_1_RECIPE}-seed*")
        }


def _read_implicit_overrides(run_directory: Path) -> tuple[str, ...] | None:
    """Return the overrides of a run whose command named no recipe, or None for any other directory."""
    with suppress(OSError):
        overrides = (read_json(run_directory / "run.json") or {}).get("overrides")
        if isinstance(overrides, list) and "recipe" not in (get_key(str(item)) for item in overrides):
            return tuple(map(str, overrides))
    return None
