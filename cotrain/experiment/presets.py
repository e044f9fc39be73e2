"""Reading the built-in configs without Hydra, so that Python can choose a recipe, a mode and an adapter.

Only the part of Hydra's defaults lists that these files use is supported. A test compares the two.
"""

import pkgutil
import re
from collections.abc import Iterator, Mapping
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any

import yaml

from cotrain.experiment.components import describe_value
from cotrain.types import UserError

_PACKAGE = Path(__file__).parents[1]
CONFIG_DIRECTORY = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def expand_defaults(config: dict[str, Any]) -> dict[str, Any]:
    """Replace each `_defaults_` entry, the import path of a dataclass, with that class's default values."""
    expanded: dict[str, Any] = {
        key: expand_defaults(value) if isinstance(value, dict) else value for key, value in config.items()
    }
    if "_defaults_" not in expanded:
        return expanded
    settings_class = pkgutil.resolve_name(expanded.pop("_defaults_"))
    defaults = {
        field.name: field.default if field.default_factory is MISSING else field.default_factory()
        for field in fields(settings_class)
    }
    defaults = {name: "???" if value is MISSING else value for name, value in defaults.items()}
    target = {"_target_": expanded["_target_"]} if "_target_" in expanded else {}
    # A value in the file replaces the default whole, so that `peft` can name another adapter.
    return target | describe_value("", defaults, {}) | expanded


def compose_presets(choices: Mapping[str, str]) -> dict[str, Any]:
    """Return the settings that `cotrain run` composes from `choices`, such as {"recipe": "paper"}.

    Interpolations in values stay unresolved.
    """
    root = _read_config("config")[0]
    entries = [next(iter(entry.items())) for entry in root.pop("defaults") if entry != "_self_"]
    choices = dict(choices)
    for key, default in reversed(entries):  # a later group's override takes precedence
        if not key.startswith("optional "):
            group = key.partition("@")[0]
            if (name := choices.setdefault(key, default)) not in (names := list_choices(group)):
                raise UserError(f"There is no {group} named {name}. The choices are: {', '.join(names)}.")
            for config, _ in _iter_configs(f"{group}/{name}"):
                for entry in filter(lambda entry: isinstance(entry, dict), config.get("defaults", [])):
                    ((override, choice),) = entry.items()
                    choices.setdefault(override.removeprefix("override /"), choice)
    for key, default in entries:
        group, _, package = key.removeprefix("optional ").partition("@")
        name = choices.get(key) or re.sub(r"\$\{(\w+)\}", lambda match: choices[match[1]], default)
        for config, is_global in _iter_configs(f"{group}/{name}") if name in list_choices(group) else ():
            config.pop("defaults", None)
            merge_settings(root, config if is_global else {package or group: config})
    return root


def list_choices(group: str) -> list[str]:
    return sorted(path.stem for path in (CONFIG_DIRECTORY / group).glob("*.yaml"))


def merge_settings(settings: dict[str, Any], updates: Mapping[str, Any]) -> None:
    """Merge `updates`, whose top-level keys may be dotted, into nested `settings` in place."""
    for key, value in updates.items():
        for name in reversed(key.split(".")):
            value = {name: value}
        _merge_nested(settings, value)


def _merge_nested(settings: dict[str, Any], updates: Mapping[str, Any]) -> None:
    for name, value in updates.items():
        if isinstance(value, dict) and isinstance(settings.get(name), dict):
            _merge_nested(settings[name], value)
        else:
            settings[name] = value


def _iter_configs(name: str) -> Iterator[tuple[dict[str, Any], bool]]:
    """Yield the configs that `name` includes and then itself, each with whether its package is global."""
    config, is_global = _read_config(name)
    for entry in config.get("defaults", []):
        if isinstance(entry, str):
            yield from _iter_configs(f"{name.rpartition('/')[0]}/{entry}")
    yield config, is_global


def _read_config(name: str) -> tuple[dict[str, Any], bool]:
    text = (CONFIG_DIRECTORY / f"{name}.yaml").read_text(encoding="utf-8")
    return expand_defaults(yaml.load(text, yaml.CSafeLoader) or {}), text.startswith("# @package _global_")
