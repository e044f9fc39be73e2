"""CSV and TSV.

DuckDB only sniffs the delimiter. Its reader also infers comments and rows to skip, so it can drop rows
silently; `csv.reader` parses every row or raises.
"""

import csv
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice, product
from pathlib import Path
from statistics import mode
from typing import Any

from cotrain.data.formats.grid import (
    HEADER_SEARCH_ROWS,
    Columns,
    Grid,
    Row,
    check_width,
    count_values,
    find_header,
    is_positional,
    locate_header,
    merge_exports,
    skip_blank_rows,
)
from cotrain.data.formats.text import MAX_CHARACTERS, TextFile
from cotrain.types import UserError

DELIMITERS = ",;\t|"
_SAMPLE_LINES = 1_000
_NO_DELIMITER = "\uffff"  # a Unicode noncharacter, so it never occurs in text
_NONSTANDARD_QUOTING = ('"', "\\"), ("'", None), ("'", "\\")  # (quote character, escape character)
_MIN_DELIMITED_FRACTION = 0.8


class _MalformedRowError(UserError):
    def __init__(self, file: TextFile, line_number: int, reason: str) -> None:
        super().__init__(f"The row on line {line_number} of {file.path} has {reason}")
        self.line_number = line_number

    def __reduce__(self) -> tuple[type, tuple[str]]:  # parallel sweeps pickle exceptions
        return UserError, (str(self),)


@dataclass(frozen=True)
class _Dialect:
    """A file, with the delimiter and quoting to parse it by."""

    file: TextFile
    delimiter: str
    quoted: bool = True
    skip_initial_space: bool = False  # a space follows each delimiter
    quote_char: str = '"'
    escape_char: str | None = None

    def _create_reader(self, lines: Iterable[str], strict: bool) -> Any:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
        return csv.reader(
            lines,
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
            quotechar=self.quote_char,
            escapechar=self.escape_char,
            skipinitialspace=self.skip_initial_space,
            strict=strict,
        )

    def read_first_rows(self) -> list[Row]:
        """Parse up to `HEADER_SEARCH_ROWS` rows, without validation."""
        rows: list[Row] = []
        with suppress(csv.Error):  # `iter_records` reports the error and its line number
            lines = islice(self.file.iter_lines(), _SAMPLE_LINES)
            rows.extend(islice(self._create_reader(lines, strict=False), HEADER_SEARCH_ROWS))
        return rows

    def iter_records(self, start: int) -> Iterator[tuple[int, Row]]:
        """Yield (line number, cells) for each record from index `start`, whatever its width."""
        reader = self._create_reader(self.file.iter_lines(), strict=True)
        line_number = 1
        try:
            for index, row in enumerate(reader):
                if index >= start:
                    yield line_number, row
                line_number = reader.line_num + 1
        except csv.Error as error:
            reason = (
                f"a stray quote mark, or a cell of more than {MAX_CHARACTERS:,} characters. Put the cell in "
                'quotes, and write each " inside it as "".'
            )
            raise _MalformedRowError(self.file, line_number, reason) from error

    def iter_rows(self, header: Row, start: int, columns: Columns) -> Iterator[Row]:
        width = len(header)
        named_width = max((index + 1 for index, name in enumerate(header) if name.strip()), default=0)
        records = self.iter_records(start)
        for line_number, row in merge_exports(records, header, columns, self.file.path):
            if len(row) == width:
                yield row
            elif "".join(row).strip():
                if len(row) < named_width or "".join(row[width:]).strip():
                    reason = (
                        f"{len(row)} cell{'s' * (len(row) > 1)}, where {width} are expected. Correct it; "
                        f"a text that contains {self.delimiter!r} or a line break needs double quotes."
                    )
                    raise _MalformedRowError(self.file, line_number, reason)
                yield (row + [""] * width)[:width]


@dataclass(frozen=True)
class _Layout:
    """A dialect, with the header and the index of the first data record that it gives."""

    dialect: _Dialect
    header: Row
    start: int
    columns: Columns

    def iter_rows(self) -> Iterator[Row]:
        return self.dialect.iter_rows(self.header, self.start, self.columns)

    def count_rows(self) -> int:
        """Parse the whole file. Raise `_MalformedRowError` at the first malformed row."""
        return sum(1 for _ in self.iter_rows())

    def with_dialect(self, **changes: Any) -> "_Layout":
        """Apply `changes` to the dialect. Without a header, that can also change the column count."""
        dialect = replace(self.dialect, **changes)
        return (
            _find_layout(dialect, self.columns)
            if is_positional(self.columns)
            else replace(self, dialect=dialect)
        )


def read_delimited(file: TextFile, columns: Columns) -> Grid:
    layout = _find_layout(
        _find_dialect_by_header(file, columns) or _Dialect(file, _sniff_delimiter(file)), columns
    )
    try:  # before any row is used, so that no work is done on a malformed file
        layout = _select_quoting(layout)
    except _MalformedRowError:
        if is_positional(columns) or find_header([layout.header], columns) == 0 or len(layout.header) == 1:
            raise
        # The header lacks `columns`, which the caller reports.
    return Grid(layout.header, lambda: skip_blank_rows(layout.iter_rows()))


def _find_layout(dialect: _Dialect, columns: Columns) -> _Layout:
    header, start = locate_header(dialect.read_first_rows(), columns, dialect.file.path)
    check_width(len(header), dialect.file.path)
    if len(header) == 1 and not is_positional(columns):  # one column: commas are often unquoted
        dialect = replace(dialect, delimiter=_NO_DELIMITER)
    return _Layout(dialect, header, start, columns)


def is_table(file: TextFile, columns: Columns) -> bool:
    """Whether a file that could be plain lines has a header of several columns, or delimited rows."""
    if dialect := _find_dialect_by_header(file, columns):
        first_rows = dialect.read_first_rows()
        header, *data_rows = filter(None, first_rows[find_header(first_rows, columns) :])
        if len(header) > 1 and all(len(row) == len(header) for row in data_rows[:1]):
            return True
    lines = [line.strip() for line in islice(file.iter_lines(), HEADER_SEARCH_ROWS) if line.strip()]
    if lines and all("\t" in line for line in lines):
        return True
    return any(_has_delimited_rows(_Dialect(file, delimiter).read_first_rows()) for delimiter in DELIMITERS)


def _has_delimited_rows(first_rows: Sequence[Row]) -> bool:
    """Whether most rows have the same width. In prose, unlike in a table, a space follows punctuation."""
    rows = [row for row in first_rows if count_values(row)]
    if len(rows) < 2 or (width := mode(map(len, rows[1:]))) == 1:
        return False
    match_count = sum(
        len(row) == width and (row[0].isdecimal() or not row[1].startswith(" ")) for row in rows[1:]
    )
    return match_count >= _MIN_DELIMITED_FRACTION * (len(rows) - 1) and (
        len(rows[0]) == width or len(rows) > 3
    )


def _find_dialect_by_header(file: TextFile, columns: Columns) -> _Dialect | None:
    """The dialect in which a row names `columns`. The earliest such row wins, then the widest."""
    candidates = []
    for quote_char, delimiter in product("\"'", DELIMITERS):
        dialect = _Dialect(file, delimiter, skip_initial_space=True, quote_char=quote_char)
        first_rows = dialect.read_first_rows()
        if (index := find_header(first_rows, columns)) is not None:
            plain_dialect = replace(dialect, skip_initial_space=False)
            has_same_header = plain_dialect.read_first_rows()[index : index + 1] == [first_rows[index]]
            candidates.append(
                ((index, -len(first_rows[index])), plain_dialect if has_same_header else dialect)
            )
    return min(candidates, key=lambda pair: pair[0])[1] if candidates else None


def _sniff_delimiter(file: TextFile) -> str:
    import duckdb

    query = "SELECT Delimiter FROM sniff_csv(?, all_varchar=true, comment='') WHERE len(Columns) > 1"
    offline_config = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    # Sniff a UTF-8 copy: DuckDB supports few encodings, and treats a path as a glob pattern.
    with (
        tempfile.TemporaryDirectory() as directory,
        duckdb.connect(config={**offline_config, "threads": 1}) as connection,
    ):
        sample = Path(directory, "sample.csv")
        with sample.open("w", encoding="utf-8") as sample_file:
            sample_file.writelines(line for line in islice(file.iter_lines(), _SAMPLE_LINES) if line.strip())
        with suppress(duckdb.Error):
            if result := connection.execute(query, [str(sample)]).fetchone():
                return str(result[0])
    # The file has one column, or a malformed row that `iter_rows` reports.
    return "," if file.path.suffix.lower() == ".csv" else "\t"


def _select_quoting(layout: _Layout) -> _Layout:
    """The first quoting convention that parses the whole file, starting with the CSV standard."""
    # Spreadsheets quote the cells of a TSV file. Most programs do not, and a quote mark is then just text.
    literal = layout.with_dialect(quoted=False) if layout.dialect.delimiter == "\t" else None
    try:
        row_count = layout.count_rows()
    except _MalformedRowError as error:
        errors = [error]
    else:
        with suppress(_MalformedRowError):
            if literal and literal.count_rows() > row_count:
                return _resolve_multiline_cells(layout, literal)
        return layout
    if literal:
        try:
            literal.count_rows()
            return literal
        except _MalformedRowError as error:
            errors.append(error)
    for quote_char, escape_char in _NONSTANDARD_QUOTING:
        candidate = layout.with_dialect(quote_char=quote_char, escape_char=escape_char)
        with suppress(_MalformedRowError):
            # Single quoting would also parse a standard file that has a stray double quote.
            cells = chain.from_iterable(candidate.iter_rows())
            if not any(quote_char == "'" and cell.startswith('"') for cell in cells):
                return candidate
    # Report the error of the dialect that parsed the most lines.
    raise max(reversed(errors), key=lambda error: error.line_number)


def _resolve_multiline_cells(quoted: _Layout, literal: _Layout) -> _Layout:
    """Choose for a TSV file in which quote marks either enclose a multi-line cell or are text in two rows."""
    has_escaped_quotes = False
    for cell in chain.from_iterable(literal.iter_rows()):
        if '"' in cell.strip('"').replace('""', ""):  # a writer that quotes cells would have doubled it
            return literal
        has_escaped_quotes |= '""' in cell
    if has_escaped_quotes:
        return quoted
    if integer_columns := _find_integer_columns(quoted):  # such as ids, which a cell's second line lacks
        return literal if integer_columns <= _find_integer_columns(literal) else quoted
    file = quoted.dialect.file
    records = quoted.dialect.iter_records(0)
    line_number = next(number for number, row in records if any("\n" in cell for cell in row))
    raise UserError(
        f"The quote mark on line {line_number} of {file.path} is ambiguous: the file has "
        f"{quoted.count_rows():,} rows if it opens a multi-line cell, and {literal.count_rows():,} if it is "
        "text. Save the file as CSV or XLSX, or remove the quote mark."
    )


def _find_integer_columns(layout: _Layout) -> set[int]:
    indices = set(range(len(layout.header)))
    for row in skip_blank_rows(layout.iter_rows()):
        indices = {index for index in indices if row[index].isdecimal()}
    return indices
