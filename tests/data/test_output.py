import csv

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cotrain.data.output import open_csv
from cotrain.types import UserError


def write_and_read_cells(path, cells):
    with open_csv(path, ["text"]) as write_rows:
        write_rows([cell] for cell in cells)
    with path.open(encoding="utf-8-sig", newline="") as file:
        return [cell for [cell] in csv.reader(file)][1:]


@pytest.mark.parametrize(("bom", "expected_prefix"), [(True, b"\xef\xbb\xbf"), (False, b"")])
def test_csv_has_expected_bytes(tmp_path, bom, expected_prefix):
    with open_csv(tmp_path / "new" / "a.csv", ["=a", "p"], bom=bom) as write_rows:
        write_rows([["é, b", np.float32(0.25)]])
        write_rows([["", -1]])
    assert (
        tmp_path / "new" / "a.csv"
    ).read_bytes() == expected_prefix + '\'=a,p\r\n"é, b",0.25\r\n,-1\r\n'.encode()


def test_formulas_are_escaped_and_numbers_are_not(tmp_path):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", "- an item"]
    plain_cells = ["-5", "+1.5", "-1e-07", "-1,5", "-3%", "a=b", "007", ""]
    assert (
        write_and_read_cells(tmp_path / "a.csv", formulas + plain_cells)
        == ["'" + cell for cell in formulas] + plain_cells
    )


def test_interrupted_write_keeps_existing_file(tmp_path):
    (tmp_path / "a.csv").write_text("old")
    with pytest.raises(KeyboardInterrupt), open_csv(tmp_path / "a.csv", ["text"]) as write_rows:
        write_rows([["new"]])
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_unwritable_path_is_rejected_on_open(tmp_path):
    (tmp_path / "file").touch()
    for path in tmp_path, tmp_path / "file" / "a.csv":
        with pytest.raises(UserError, match="Cannot write"), open_csv(path, ["text"]):
            pytest.fail("the block ran")


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(st.text('=+-@1.e ,"\n\r\té', max_size=6), max_size=5))
def test_escaping_adds_at_most_one_apostrophe(tmp_path_factory, cells):
    result = write_and_read_cells(tmp_path_factory.getbasetemp() / "out.csv", cells)
    assert [cell.removeprefix("'") for cell in result] == cells
    assert not any(cell.lstrip().startswith(("=", "@")) for cell in result)
