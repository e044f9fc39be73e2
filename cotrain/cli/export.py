"""Write a run's classifier as a standard model directory, which loads without cotrain."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from cotrain.cli.display import stdout_console
from cotrain.cli.signals import exit_on_termination
from cotrain.runtime.terminal import strip_control_characters


def create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="cotrain export", description=__doc__)
    parser.add_argument("run", type=Path, metavar="RUN", help="a finished run")
    parser.add_argument(
        "directory", type=Path, metavar="DIRECTORY", help="new, empty, or an export to replace"
    )
    parser.add_argument("--onnx", action="store_true", help="add model.onnx, which runs without torch")
    parser.add_argument(
        "--force",
        action="store_true",
        help="export an untrusted run, such as a collapsed one; replace edited files and users' files",
    )
    return parser


@exit_on_termination()
def main(arguments: Sequence[str]) -> int:
    args = create_parser().parse_args(arguments)

    from cotrain.serving.model import open_model

    directory = open_model(args.run, force=args.force).export(args.directory, args.onnx, args.force)
    message = f"Exported to {directory}, and verified against the run. Its model card shows how to load it."
    stdout_console.print(strip_control_characters(message), soft_wrap=True)
    return 0
