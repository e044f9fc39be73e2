"""A streaming pass over a workbook's XML, for the sizes and formula cells that calamine does not expose."""

import re
import zipfile
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO
from xml.etree import ElementTree

from cotrain.types import UserError

MAX_EXPANDED_BYTES = 1_000_000_000

_BLOCK_BYTES = 1 << 20
_MAX_CELL_BYTES = 1 << 18  # Excel's limit is 32,767 characters
_CELL_WITH_CONTENT = re.compile(rb' r="([A-Z]{1,3})(\d{1,9})"[^<>/]*>')
# The attributes of a formula cell, and its cached value if it has one.
_FORMULA_CELL = re.compile(
    rb"<(?:\w+:)?c ([^<>]*)>\s*<(?:\w+:)?f\b[^<>]*>(?:[^<]*</(?:\w+:)?f>)?\s*(?:<(?:\w+:)?v>([^<]*))?"
)


@dataclass
class SheetScan:
    """A worksheet's extent from A1, and the cells whose formula has no cached value or gave an error."""

    last_column: bytes = b"A"
    row_count: int = 1
    value_count: int = 0
    unevaluated_cells: list[tuple[int, str]] = field(default_factory=list)  # (row number, column letters)

    @property
    def cell_count(self) -> int:
        digits = enumerate(letter - ord("A") + 1 for letter in reversed(self.last_column))
        return self.row_count * sum(digit * 26**exponent for exponent, digit in digits)


def scan_worksheets(path: Path) -> dict[str, SheetScan]:
    """Scan each worksheet of the XLSX file `path`, and return the results by sheet name."""
    with zipfile.ZipFile(path) as archive:
        members = [member for member in archive.infolist() if "/media/" not in member.filename]
        if sum(member.file_size for member in members) > MAX_EXPANDED_BYTES:
            raise UserError(
                f"{path} expands to more than {MAX_EXPANDED_BYTES // 10**6:,} MB. Save the sheet as CSV."
            )
        relationships = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
        targets = {element.get("Id"): element.get("Target", "") for element in relationships}
        members_by_name = {member.filename.lower(): member for member in members}
        scans = {}
        for sheet in ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet"):
            target = next((targets.get(value) for key, value in sheet.items() if key.endswith("}id")), None)
            if target and (member := members_by_name.get(str(PurePosixPath("/xl", target))[1:].lower())):
                with archive.open(member) as file:
                    scans[sheet.attrib["name"]] = _scan_worksheet(file)
        return scans


def _scan_worksheet(file: IO[bytes]) -> SheetScan:
    scan, remainder = SheetScan(), b""
    for block in iter(partial(file.read, _BLOCK_BYTES), b""):
        # Scan up to the last closing cell tag, so that no cell is split between two blocks.
        xml, closing_tag, remainder = (remainder + block).rpartition(b"c>")
        if len(remainder) > _MAX_CELL_BYTES:
            xml, remainder = xml + closing_tag + remainder[:-_MAX_CELL_BYTES], remainder[-_MAX_CELL_BYTES:]
        cells = _CELL_WITH_CONTENT.findall(xml)
        columns = {scan.last_column, *(column for column, _ in cells)}
        scan.last_column = max(columns, key=lambda column: (len(column), column))
        scan.row_count = max([scan.row_count, *(int(row_number) for _, row_number in cells)])
        scan.value_count += len(cells)
        for attributes, value in _FORMULA_CELL.findall(xml):
            is_evaluated = b't="e"' not in attributes and (value or b't="str"' in attributes)
            if not is_evaluated and (cell := _CELL_WITH_CONTENT.search(b" %s>" % attributes)):
                scan.unevaluated_cells.append((int(cell[2]), cell[1].decode()))
    return scan
