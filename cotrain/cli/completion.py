"""Tab completion of verbs, options, groups and settings, through argcomplete."""

import argparse
from collections.abc import Iterable
from importlib import import_module
from typing import Any, cast

import argcomplete

from cotrain.cli.config import list_group_choices, list_setting_names
from cotrain.cli.overrides import PATH_KEYS


def complete_command(verbs: Iterable[str]) -> None:
    """Write the completions that the shell requested, and exit."""
    parser = argparse.ArgumentParser(prog="cotrain")
    subparsers = parser.add_subparsers()
    for verb in verbs:
        verb_parser = import_module(f"cotrain.cli.{verb}").create_parser()
        subparsers.add_parser(verb, parents=[verb_parser], add_help=False)
    argcomplete.autocomplete(
        parser, always_complete_options=False, default_completer=cast(Any, _list_completions)
    )


def _list_completions(
    prefix: str, action: argparse.Action, parsed_args: argparse.Namespace, **unused: Any
) -> list[str]:
    complete_path = argcomplete.FilesCompleter()
    if action.dest != "overrides":
        return complete_path(prefix)
    key, separator, value = prefix.partition("=")
    choices_by_group = list_group_choices()
    if not separator:
        return [f"{name}=" for name in {*choices_by_group, *list_setting_names(parsed_args.overrides or [])}]
    if key in PATH_KEYS:
        return [f"{key}={path}" for path in complete_path(value)]
    return [f"{key}={choice}" for choice in choices_by_group.get(key, [])]
