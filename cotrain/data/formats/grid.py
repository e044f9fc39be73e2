"""The `Grid` that every reader returns, and header detection for formats without a schema."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mode
from typing import Any

from cotrain.data.rows import is_sentence, normalize_name
from cotrain.runtime.progress import log
from cotrain.types import UserError

MAX_COLUMNS = 20_000
HEADER_SEARCH_ROWS = 50
DEFAULT_COLUMN = "text"
MIN_DENSITY = 0.05  # fraction of cells that hold a value
MAX_SPARSE_CELLS = 1_000_000  # a table up to this size may have any density

_COLUMN_NAME_WORDS = re.compile(
    "(answer|article|body|comment|complaint|content|customer|description|document|email|feedback|full|"
    "headline|input|issue|message|note|post|query|question|raw|request|response|review|sentence|sms|"
    "subject|summary|text|ticket|title|tweet|user|utterance)s?"
)

Row = list[str]
Columns = Sequence[str | int]


@dataclass(frozen=True)
class Grid:
    header: Row
    rows: Callable[[], Iterator[Row]]  # each as wide as `header`; every call returns a new iterator
    class_names: Mapping[int, Sequence[str]] = field(default_factory=dict)  # by column of integer codes
    typed_rows: Callable[[], Iterator[Sequence[Any]]] | None = None  # `rows` before `as_text`: JSON, Parquet
    arrow_types: Sequence[Any] | None = None  # of each column: Parquet


def is_positional(columns: Columns) -> bool:
    return any(isinstance(column, int) for column in columns)


def count_values(row: Row) -> int:
    return sum(bool(cell.strip()) for cell in row)


def check_width(width: int, path: Path) -> None:
    if width > MAX_COLUMNS:
        raise UserError(
            f"{path} has more than {MAX_COLUMNS:,} columns. Save a copy with the columns that you need."
        )


def is_too_sparse(cell_count: int, value_count: int) -> bool:
    """Whether a dense table of `cell_count` cells would be out of proportion to its `value_count` values."""
    return cell_count > max(MAX_SPARSE_CELLS, value_count / MIN_DENSITY)


def find_header(first_rows: Sequence[Row], columns: Columns) -> int | None:
    """The index of the first row that names `columns`, if the rows above it can be a title."""
    if is_positional(columns):
        return None
    names = {normalize_name(str(column)) for column in columns or [DEFAULT_COLUMN]}
    for index, row in enumerate(first_rows):
        if names <= set(map(normalize_name, row)):
            # Otherwise it is a data row that contains the name, as `7,text,hello` under `id,type,body`.
            is_widest = all(count_values(above) < max(2, count_values(row)) for above in first_rows[:index])
            follows_preamble = (
                index > 0 and not count_values(first_rows[index - 1]) and _is_preamble(first_rows[:index])
            )
            return index if is_widest or follows_preamble else None
    return None


def _is_preamble(rows: Sequence[Row]) -> bool:
    """Whether `rows` can be export metadata, such as `Exported,2024-03-01`."""
    return all(count_values(row) <= 2 for row in rows)


def locate_header(first_rows: Sequence[Row], columns: Columns, path: Path) -> tuple[Row, int]:
    """Return the header and the index of the first data row."""
    nonblank_indices = [index for index, row in enumerate(first_rows) if count_values(row)]
    if not nonblank_indices:
        raise UserError(f"{path} is empty, or starts with {HEADER_SEARCH_ROWS} blank rows. Check the file.")
    if is_positional(columns):
        start = nonblank_indices[0]
        return [str(position) for position in range(len(first_rows[start]))], start
    index = find_header(first_rows, columns)
    if index is None:
        is_wide = mode(count_values(first_rows[index]) > 1 for index in nonblank_indices)
        index = next(
            index for index in nonblank_indices if not is_wide or count_values(first_rows[index]) > 1
        )
        if not columns and len(first_rows[index]) == 1 and not _is_column_name(first_rows[index][0], path):
            return [DEFAULT_COLUMN], index
    elif title_row_count := nonblank_indices.index(index):
        log.info("Skipping %d title row(s) above the header of %s.", title_row_count, path)
    return first_rows[index], index + 1


def _is_column_name(cell: str, path: Path) -> bool:
    """Whether the first cell of a one-column file is a header. Raise `UserError` if that is ambiguous."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+|[^\s_\d-]", cell)
    if "_" in cell and cell.strip().isidentifier():
        return True
    if words and all(_COLUMN_NAME_WORDS.fullmatch(word.lower()) for word in words):
        return True
    if is_sentence(cell) and not cell.rstrip().endswith(("?", ":")):  # a survey's header is a question
        return False
    raise UserError(
        f"The first row of {path} could be a header or a text. If it is a header, give it as the text column "
        "(dataset.text, or --text); if it is a text, give 0."
    )


def merge_exports(
    rows: Iterable[tuple[int, Row]], header: Row, columns: Columns, path: Path
) -> Iterator[tuple[int, Row]]:
    """Drop each repeat of `header` from (line number, row) pairs, and follow its column order below it.

    Raise `UserError` at a header that names `columns` among different ones.
    """
    if is_positional(columns) or count_values(header) < 2:
        yield from rows
        return
    names = _normalize_names(header)
    required_names = set(_normalize_names([str(column) for column in columns or [DEFAULT_COLUMN]]))
    order: list[int] = []
    first_row: Row = []
    for line_number, row in rows:
        if required_names.issubset(map(str.casefold, map(str.strip, row))):
            row_names = _normalize_names(row)
            if sorted(row_names) == sorted(names):
                source_indices = sorted(range(len(names)), key=row_names.__getitem__)
                target_indices = sorted(range(len(names)), key=names.__getitem__)
                order = [source for _, source in sorted(zip(target_indices, source_indices, strict=True))]
                continue
            if _is_other_header(row_names, names, first_row):
                raise UserError(
                    f"Line {line_number} of {path} looks like a second header with other columns, as when "
                    "exports are concatenated. Give every export the same columns, or use separate files."
                )
        first_row = first_row or row
        if order and len(row) >= len(order):
            row = [*(row[index] for index in order), *row[len(order) :]]
        yield line_number, row


def _is_other_header(row_names: Row, names: Row, first_row: Row) -> bool:
    """Tell a header from a data row with a category value such as `text`, which is also in `names`."""

    def is_data_value(cell: str) -> bool:
        return is_sentence(cell) or any(map(str.isdigit, cell))

    known_names = set(filter(None, names))
    if any(is_data_value(cell) for cell in row_names if cell not in known_names):
        return False
    matched_indices = [index for index, cell in enumerate(row_names) if cell in known_names]
    if 2 * len({row_names[index] for index in matched_indices}) > len(row_names):
        return True
    # A column name in another column's position, where the first data row has an id or a sentence.
    return any(
        row_names[index] != names[index] and is_data_value(first_row[index])
        for index in matched_indices
        if index < min(len(first_row), len(names))
    )


def _normalize_names(row: Row) -> list[str]:
    """The cells of a header in lower case, without trailing empty ones."""
    names = [cell.strip().casefold() for cell in row]
    while names and not names[-1]:
        names.pop()
    return names


def skip_blank_rows(rows: Iterable[Row]) -> Iterator[Row]:
    """A blank row is spacing, except in a single column, where it is an empty text."""
    return (row for row in rows if len(row) == 1 or "".join(row).strip())
