"""Excel workbooks."""

import zipfile
import zlib
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

from cotrain.data.formats.grid import (
    HEADER_SEARCH_ROWS,
    MIN_DENSITY,
    Columns,
    Grid,
    Row,
    count_values,
    find_header,
    is_positional,
    is_too_sparse,
    locate_header,
    merge_exports,
)
from cotrain.data.formats.worksheet_scan import SheetScan, scan_worksheets
from cotrain.data.rows import as_text, format_names
from cotrain.runtime.progress import log
from cotrain.types import UserError

MAX_CELLS = 50_000_000  # of the rectangle from A1 that contains a sheet's values

_FORMULA_HINT = "Open the workbook in a spreadsheet, correct any errors and save it."


def read_workbook(path: Path, columns: Columns) -> Grid:
    """Read the first visible sheet that has `columns`."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        scans = scan_worksheets(path)
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as workbook:
            sheet = _select_sheet(workbook, scans, columns, path)
    except (
        CalamineError,
        zipfile.BadZipFile,
        zlib.error,
        ParseError,
        KeyError,
        RuntimeError,
        EOFError,
    ) as error:
        raise UserError(
            f"{path} is corrupt, has a password, or is not an XLSX workbook. Save it again as XLSX or CSV."
        ) from error
    if unevaluated_cells := scans[sheet.name].unevaluated_cells:
        row_number, column = unevaluated_cells[0]
        log.warning(
            f"Formulas in {path} with no saved value or with an error, which are read as empty cells: "
            f"{len(unevaluated_cells):,} (first: {column}{row_number}). {_FORMULA_HINT}"
        )
    rows = dict(enumerate(_read_cells(sheet), start=sheet.start[0] + 1))  # by row number
    header, start = locate_header(_read_cells(sheet, HEADER_SEARCH_ROWS), columns, path)
    first_row = sheet.start[0] + 1 + start

    used_rows = {number for number, row in rows.items() if count_values(row)}
    used_rows.update(number for number, _ in unevaluated_cells)
    # A blank row is spacing, except in a single column, where it is an empty text.
    row_numbers = range(first_row, max(used_rows, default=0) + 1)
    data_rows = {
        number: rows.get(number) or [""] * len(header)
        for number in row_numbers
        if number in used_rows or len(header) == 1
    }
    _fill_merged_cells(data_rows, sheet)
    result = [row for _, row in merge_exports(data_rows.items(), header, columns, path)]
    return Grid(header, lambda: iter(result))


def _select_sheet(workbook: Any, scans: dict[str, SheetScan], columns: Columns, path: Path) -> Any:
    """Load one sheet at a time, until one has `columns`. If none does, return the first with values."""
    from python_calamine import SheetTypeEnum, SheetVisibleEnum

    names = [
        sheet.name
        for sheet in workbook.sheets_metadata
        if sheet.typ == SheetTypeEnum.WorkSheet and sheet.visible == SheetVisibleEnum.Visible
    ]
    selected, empty_names = None, set()
    for name in names:
        _check_extent(name, scans[name], path)
        sheet = workbook.get_sheet_by_name(name, load_merged_cells=True)
        if sheet.start is None:
            empty_names.add(name)
        elif (
            is_positional(columns) or find_header(_read_cells(sheet, HEADER_SEARCH_ROWS), columns) is not None
        ):
            selected = sheet
            break
        elif selected is None:
            selected = sheet
    if selected is None:
        hint = _FORMULA_HINT if any(scan.unevaluated_cells for scan in scans.values()) else "Check the file."
        raise UserError(f"{path} has no visible sheet with saved values. {hint}")
    if other_names := [
        name for name in names if scans[name].value_count and name not in {selected.name, *empty_names}
    ]:
        log.warning(
            "Reading only the sheet %r of %s, and not %s.", selected.name, path, format_names(other_names)
        )
    return selected


def _check_extent(name: str, scan: SheetScan, path: Path) -> None:
    """calamine allocates a sheet's whole rectangle, and aborts the process if the allocation fails."""
    if scan.cell_count > MAX_CELLS:
        reason = f"which is more than {MAX_CELLS:,} cells"
    elif is_too_sparse(scan.cell_count, scan.value_count):
        reason = f"with values in under {MIN_DENSITY:.0%} of those cells"
    else:
        return
    raise UserError(
        f"The sheet {name!r} of {path} reaches column {scan.last_column.decode()} and row "
        f"{scan.row_count:,}, {reason}. Delete stray cells, or save the table as CSV."
    )


def _read_cells(sheet: Any, row_limit: int | None = None) -> list[Row]:
    rows = sheet.to_python(nrows=row_limit)
    return [[as_text(cell).replace("\r\n", "\n") for cell in row] for row in rows]


def _fill_merged_cells(rows: dict[int, Row], sheet: Any) -> None:
    """Copy the value of each vertically merged range to its other `rows`, which are keyed by row number."""
    last_row = max(rows, default=0)
    for (top, left), (bottom, _) in sheet.merged_cell_ranges:
        source, column = rows.get(top + 1), left - sheet.start[1]
        if source is not None and len(source) > 1 and 0 <= column < len(source):
            for number in range(top + 2, min(bottom + 1, last_row) + 1):
                if number in rows:
                    rows[number][column] = source[column]
