"""Show the size of the cache, or clear it. Endpoint replies and pinned model revisions are never removed."""

import argparse
import math
import shutil
from collections.abc import Sequence
from pathlib import Path

from rich import box
from rich.filesize import decimal
from rich.table import Table

from cotrain.cli.config import compose_config, resolve_config, translate_hydra_errors
from cotrain.cli.display import stdout_console
from cotrain.cli.overrides import quote_overrides
from cotrain.runtime.terminal import strip_control_characters
from cotrain.storage.cache_eviction import (
    CACHE_SECTIONS,
    LIMIT_VARIABLE,
    clear_activations,
    clear_scores,
    compute_total_size,
    get_size_limit,
    list_cache_files,
)
from cotrain.types import UserError

_CLEAR_FUNCTIONS = {"activations": clear_activations, "scores": clear_scores}
_SECTION_DESCRIPTIONS = {
    "activations": "outputs of encoders' frozen layers",
    "scores": "local language models' scores",
    "replies": "endpoints' replies; never removed",
    "models": "models' revisions and checksums; never removed",
    "checksums": "of cotrain's output files; never removed",
    "gpt3": "recorded GPT-3 outputs; never removed",
    "objects": "models passed from Python; never removed",
}


def create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="cotrain cache",
        usage="cotrain cache [clear [SECTION ...]] [cache_dir=DIRECTORY]",
        description=__doc__,
        epilog=f"Activations are limited to {LIMIT_VARIABLE} gigabytes.",
    )
    parser.add_argument("action", nargs="?", choices=["clear"], help="remove files that no job is using")
    parser.add_argument("sections", nargs="*", metavar="SECTION", help="activations or scores; default: both")
    return parser


def main(arguments: Sequence[str]) -> int:
    overrides = [argument for argument in arguments if argument.startswith("cache_dir=")]
    options = create_parser().parse_args([argument for argument in arguments if argument not in overrides])
    if invalid_sections := [section for section in options.sections if section not in _CLEAR_FUNCTIONS]:
        raise UserError(
            f"Only {' and '.join(_CLEAR_FUNCTIONS)} can be cleared, not {invalid_sections[0]}. "
            "Delete any other section from the cache directory manually."
        )
    with translate_hydra_errors(overrides):
        config = resolve_config(compose_config(quote_overrides(overrides)))
    cache_dir = Path(str(config["cache_dir"])).expanduser()
    if not cache_dir.is_dir():
        stdout_console.print(strip_control_characters(f"There is no cache in {cache_dir}."), soft_wrap=True)
    elif options.action:
        _clear_sections(cache_dir, options.sections or list(_CLEAR_FUNCTIONS))
    else:
        _show_disk_usage(cache_dir)
    return 0


def _clear_sections(cache_dir: Path, sections: Sequence[str]) -> None:
    for section in sections:
        freed_bytes = _CLEAR_FUNCTIONS[section](cache_dir)
        remaining_bytes = compute_total_size(list_cache_files(cache_dir, CACHE_SECTIONS[section]))
        suffix = f" Kept {decimal(remaining_bytes)} in use." if remaining_bytes else ""
        stdout_console.print(f"Removed {decimal(freed_bytes)} of {section}.{suffix}")


def _show_disk_usage(cache_dir: Path) -> None:
    size_limit = get_size_limit()
    table = Table("", "files", "size", "", box=box.SIMPLE_HEAD)
    table.columns[1].justify = table.columns[2].justify = "right"
    for section, patterns in CACHE_SECTIONS.items():
        files = list_cache_files(cache_dir, patterns)
        size = decimal(compute_total_size(files))
        table.add_row(section, f"{len(files):,}", size, _SECTION_DESCRIPTIONS[section])
    heading = f"{cache_dir}, on a disk with {decimal(shutil.disk_usage(cache_dir).free)} free"
    stdout_console.print(strip_control_characters(heading), soft_wrap=True)
    stdout_console.print(table)
    limit_text = decimal(round(size_limit)) if math.isfinite(size_limit) else "none"
    stdout_console.print(f"Size limit of activations: {limit_text} ({LIMIT_VARIABLE}).")
    stdout_console.print("`cotrain cache clear` removes activations and scores.")
