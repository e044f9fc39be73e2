"""Formatting of help text."""

import shutil
import textwrap


def wrap_text(text: str, indent: int = 0) -> str:
    """Wrap `text` at the terminal's width, indenting all lines but the first by `indent`."""
    return textwrap.fill(text, shutil.get_terminal_size().columns - 2, subsequent_indent=" " * indent)
