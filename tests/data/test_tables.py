import csv
import datetime
import io
import json
import tracemalloc

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from cotrain.data.formats import worksheet_scan
from cotrain.data.formats.grid import MAX_COLUMNS
from cotrain.data.formats.text import MAX_CHARACTERS
from cotrain.data.tables import open_table
from cotrain.types import UserError

HEADER = ["id", "Text ", "label"]
TEXTS = [
    "Le café coûte 5 €, s'il vous plaît; très cher",
    '"Quoted" at the start',
    "null",
    "N/A",
    "007",
    "",
    "two\n\nlines",
    "# not a comment",
    "{{ 7*7 }} ${HOME} [bold] <script> 50% & up_1 \\",
]
ROWS = [[str(number), text, "ham"] for number, text in enumerate(TEXTS)]
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]


def serialize_csv(rows, **dialect):
    csv.writer(buffer := io.StringIO(), **{"lineterminator": "\n"} | dialect).writerows(rows)
    return buffer.getvalue()


def serialize_xlsx(*sheets):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for rows in sheets:
        sheet = workbook.create_sheet()
        for row in rows:
            sheet.append(row)
    workbook.save(buffer := io.BytesIO())
    return buffer.getvalue()


def serialize_parquet(table):
    pq.write_table(table, buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.fixture
def read_table(tmp_path):
    def read_table(name, content, columns=("text",)):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        with open_table(path, columns) as table:
            return table.header, table.positions, list(table.rows)

    return read_table


CLEAN = serialize_csv([HEADER, *ROWS])
TABS = serialize_csv([HEADER, *ROWS], delimiter="\t")
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)
EQUIVALENT_FILES = {
    "clean.csv": CLEAN,
    "Tickets [*?] (März).CSV": CLEAN,
    "no extension": CLEAN,
    "semicolons.csv": "sep=;\n" + serialize_csv([HEADER, *ROWS], delimiter=";"),
    "pipes.csv": serialize_csv([HEADER, *ROWS], delimiter="|", quoting=csv.QUOTE_ALL),
    "tabs.tsv": TABS,
    "tabs.csv": TABS,
    "bom.csv": CLEAN.encode("utf-8-sig"),
    "cp1252.csv": CLEAN.encode("cp1252"),
    "unicode text.txt": ("Tickets\n" + TABS).replace("\n", "\r\n").encode("utf-16"),
    "crlf.csv": CLEAN.replace("\n", "\r\n"),
    "cr.csv": CLEAN.replace("\n", "\r"),
    "mixed.csv": CLEAN.replace("\n", "\r\n", 3),
    "title.csv": "Tickets, March\n\n" + CLEAN,
    "padded title.csv": "Tickets,,\n,,\n" + CLEAN,
    "blanks.csv": "\n" + CLEAN.replace("ham\n", "ham\n\n,,\n  \n"),
    "trailing commas.csv": CLEAN.replace("ham\n", "ham,,\n"),
    "clean.xlsx": serialize_xlsx([HEADER, *ROWS]),
    "second sheet.xlsx": serialize_xlsx(
        [["Notes"]], [[None, "Tickets"], [], *([None, *row] for row in [HEADER, [], *ROWS])]
    ),
    "lines.jsonl": LINES + "\n",
    "lines.json": LINES,
    "list.json": json.dumps(RECORDS, indent=1).encode("utf-8-sig"),
    "array.jsonl": json.dumps(RECORDS),
    "indented array.jsonl": json.dumps(RECORDS, indent=1),
    "wrapped.json": json.dumps({"count": 9, "tags": [], "data": RECORDS}),
    "columns.json": json.dumps({name: [record[name] for record in RECORDS] for name in HEADER}),
    "pandas.json": json.dumps({name: dict(enumerate(record[name] for record in RECORDS)) for name in HEADER}),
    "a[1].parquet": serialize_parquet(pa.Table.from_pylist(RECORDS)),
}


@pytest.mark.parametrize("name", EQUIVALENT_FILES)
def test_equivalent_files_give_identical_tables(read_table, name):
    assert read_table(name, EQUIVALENT_FILES[name]) == (HEADER, [1], ROWS)


@pytest.mark.parametrize("separator", ",;\t")
def test_column_indices_keep_first_csv_row(read_table, separator):
    assert read_table("a.csv", serialize_csv(ROWS, delimiter=separator), [1, 0]) == (
        ["0", "1", "2"],
        [1, 0],
        ROWS,
    )


def test_column_indices_keep_first_workbook_row(read_table):
    assert read_table("a.xlsx", serialize_xlsx(ROWS), [1]) == (["0", "1", "2"], [1], ROWS)


@pytest.mark.parametrize(
    ("name", "content", "columns", "texts"),
    [
        ("a.txt", 'Hi, you\n\n"so"; 007\n\n', [], ["Hi, you", "", '"so"; 007']),
        ("a.txt", "Hi\nCall, text, write\nBye\n", ["text"], ["Hi", "Call, text, write", "Bye"]),
        ("a.txt", "Text\na, b\n", [], ["a, b"]),
        ("a", "text\na, b\n", [0], ["text", "a, b"]),
        ("a.txt", "a, b\tspam\nc\tham\n", [0], ["a, b", "c"]),
        ("a.csv", 'text\na, b\n""\n\nc; d\n"e\nf"\nx, y, z\n', [], ["a, b", "", "c; d", "e\nf", "x, y, z"]),
        ("a.csv", "body\na\nb, c\nd\n", [], ["a", "b, c", "d"]),
        ("a.csv", 'a\n"b, c"\n', [0], ["a", "b, c"]),
        ("a.csv", 'id, text\n1, "a, b"\n', ["text"], ["a, b"]),
        ("a.csv", "id;text\n1;a, b, c\n2;d, e, f\n", [], ["a, b, c", "d, e, f"]),
        ("a.csv", "id,text\n#1,'tis\n2,a # b'\n", [], ["'tis", "a # b'"]),
        ("a.csv", "Text,text\na,b\n", ["text"], ["b"]),
        ("a.tsv", 'id\ttext\n1\t"a\n2\tb"\n3\tc\n', [], ['"a', 'b"', "c"]),
        ("a.tsv", 'id\ttext\n1\t"a" b\n2\t"c"\n', [], ['"a" b', '"c"']),
        ("a.json", '["a", null, "b"]', [], ["a", "", "b"]),
        ("a.jsonl", '{"id": 1}\n{"text": "cut \\ud83d"}\n', [], ["", "cut \ufffd"]),
        ("a.xlsx", serialize_xlsx([["body"], ["a"], [], [7]]), [], ["a", "", "7"]),
    ],
    ids=lambda value: "workbook" if isinstance(value, bytes) else None,
)
def test_text_column_has_expected_values(read_table, name, content, columns, texts):
    _, [index], rows = read_table(name, content, columns)
    assert [row[index] for row in rows] == texts


def test_typed_cells_become_plain_text(read_table):
    row = {"text": 7.0, "a": 1.5, "b": None, "c": True, "d": datetime.date(2024, 3, 1)}
    expected = [["7", "1.5", "", "True", "2024-03-01"]]
    assert read_table("a.xlsx", serialize_xlsx([list(row), list(row.values())]))[2] == expected
    assert read_table("a.parquet", serialize_parquet(pa.Table.from_pylist([row])))[2] == expected
    assert read_table("a.jsonl", '{"text": NaN, "tags": ["é", 1]}')[2] == [["", '["é", 1]']]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_encoding_is_detected_after_long_ascii_prefix(read_table, encoding):
    content = "text\n" + "plain words\n" * 30_000 + TEXTS[0]
    assert read_table("a.csv", content.encode(encoding))[2][-1] == [TEXTS[0]]


INVALID_FILES = [
    ("a.csv", 'id,text\n1,"a\nb"\n2,b,c\n', [], "line 4 .* 3 cells, where 2"),
    ("a.csv", "id,text,label\n1,a,ham\n2,b\n", [], "line 3 .* 2 cells, where 3"),
    ("a.csv", "id,text\n1,a,b\n2,b,c\n", [], "line 2 .* 3 cells"),
    ("a.csv", "1,a\n2,b,c\n3,d\n", [0], "line 2 .* 3 cells"),
    ("a.tsv", 'id\ttext\n1\t"a\nb"\n2\tb\tc\n', [], "line 4 .* 3 cells"),
    ("a.tsv", 'id\ttext\n1\t"a" b\n2\tb\tc\n', [], "line 3 .* 3 cells"),
    ("a.csv", 'id,text\n1,"a\n2,b\n', [], "line 2 .* stray quote"),
    ("a.csv", "Tickets\n\nid;body\n1;a\n2;b\n", [], "no column 'text'; its columns are 'id', 'body'"),
    ("a.csv", "id,type,body\n1,text,a\n", [], "its columns are 'id', 'type', 'body'"),
    ("a.csv", "text,text\na,b\n", [], "2 columns called 'text'"),
    ("a.csv", "a,b\n", [2], "no column 2.* 0 to 1"),
    ("a.csv", "a,b\n", [-1], "no column -1"),
    ("a.csv", "a,b\n", ["a", 1], "all by name"),
    ("a.csv", "a,b\n", ["a", "A"], "given twice"),
    ("a.csv", "", [], "is empty"),
    ("a.csv", EQUIVALENT_FILES["clean.xlsx"], [], "is not text"),
    ("a.csv", "text\né\n".encode() + b"a\n" * 200_000 + b"\xe9\n", [], "Line 200003 .* not valid utf-8"),
    ("a.csv", "text" + "," * MAX_COLUMNS, [], "more than 20,000 columns"),
    ("a.txt", "a" * (MAX_CHARACTERS + 1), [], "Line 1 .* longer than"),
    ("a.jsonl", '{"text": "a"}\n\n{"text": \n', [], "Line 3 .* not valid JSON"),
    ("a.jsonl", "[" * 100_000, [], "Line 1 .* nested"),
    ("a.json", '{"train": [{"text": "a"}], "test": [{"text": "b"}]}', [], "one list of records"),
    ("a.xlsx", CLEAN, [], "not an XLSX workbook"),
    ("a.xlsx", serialize_xlsx([]), [], "no visible sheet"),
    ("a.parquet", CLEAN, [], "not a Parquet file"),
    ("a.xls", CLEAN, [], "Save it as CSV"),
]


@pytest.mark.parametrize(
    ("name", "content", "columns", "message"), INVALID_FILES, ids=[row[3] for row in INVALID_FILES]
)
def test_errors_name_cause(read_table, name, content, columns, message):
    with pytest.raises(UserError, match=message):
        read_table(name, content, columns)


def test_late_malformed_row_is_rejected_on_open(tmp_path):
    (tmp_path / "a.csv").write_text("id,text\n" + "1,a\n" * 30_000 + "2,b,c\n")
    with pytest.raises(UserError, match="line 30002"), open_table(tmp_path / "a.csv", []):
        pass


def test_path_is_expanded_and_validated(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "a.csv").write_text("text\nb\n")
    with open_table(type(tmp_path)("~/a.csv"), []) as table:
        assert list(table.rows) == [["b"]]
    for path, message in (tmp_path, "not a regular file"), (tmp_path / "*.csv", "does not exist"):
        with pytest.raises(UserError, match=message), open_table(path, []):
            pass


def test_oversized_workbooks_are_rejected(read_table, monkeypatch):
    workbook = openpyxl.Workbook()
    workbook.active["A1"], workbook.active["A2"] = "text", "a"
    workbook.active["CV600000"].font = openpyxl.styles.Font(
        bold=True
    )  # a formatted empty cell does not extend the sheet
    workbook.save(formatted := io.BytesIO())
    assert read_table("a.xlsx", formatted.getvalue())[2] == [["a"]]
    workbook.active["CV600000"] = "stray"
    workbook.save(stray := io.BytesIO())
    with pytest.raises(UserError, match="column CV and row 600,000"):
        read_table("a.xlsx", stray.getvalue())
    monkeypatch.setattr(worksheet_scan, "MAX_EXPANDED_BYTES", 1000)
    with pytest.raises(UserError, match="expands to"):
        read_table("a.xlsx", formatted.getvalue())


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.jsonl", "a.txt", "a.parquet"])
def test_memory_does_not_grow_with_the_file(tmp_path, read_table, name):
    read_table("warm.csv", CLEAN.encode("cp1252"))  # the detector's tables load once
    text, path = "word " * 200, tmp_path / name
    if name == "a.parquet":
        pq.write_table(pa.table({"text": [text] * 20_000}), path)
    else:
        path.write_text((json.dumps(text) + "\n") * 20_000)
    tracemalloc.start()
    try:
        with open_table(path, [0]) as table:
            assert sum(1 for _ in table.rows) == 20_000
        assert tracemalloc.get_traced_memory()[1] < 8_000_000  # of 20 MB
    finally:
        tracemalloc.stop()


@example(["\t\n\t"], "\t")
@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(st.text(",;\t|\"'\n\\# aé漢=", max_size=8), min_size=1, max_size=6), st.sampled_from(",;\t|"))
def test_csv_writer_output_round_trips(tmp_path_factory, texts, separator):
    rows = [[str(number), text, "ham"] for number, text in enumerate(texts)]
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_text(serialize_csv([HEADER, *rows], delimiter=separator), encoding="utf-8")
    with open_table(path, ["text"]) as table:
        assert list(table.rows) == rows


@pytest.mark.parametrize("text", ["Müller’s café", "Привет, где посылка", "我的包裹迟到了", "ok 😀"])
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
@pytest.mark.parametrize("line_number", [2, 900])
def test_truncated_character_is_reported_by_line(read_table, text, encoding, newline, line_number):
    lines = ["text".encode(encoding), *[text.encode()] * 1000]
    lines[line_number - 1] += "我".encode()[:2]
    with pytest.raises(UserError, match=f"Line {line_number} of .* truncated character"):
        read_table("a.csv", newline.encode().join(lines))


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("Привет, где моя посылка", "cp1251"), ("我的包裹迟到了", "gbk"), ("荷物が届きません", "cp932")],
)
def test_legacy_encodings_are_decoded(read_table, text, encoding):
    assert read_table("a.csv", ("text\n" + f"{text}\n" * 3).encode(encoding))[2] == [[text]] * 3


@pytest.mark.parametrize(
    ("name", "content", "columns", "expected_texts"),
    [
        ("a.tsv", 'id\ttext\n1\t"a\nb\tc"\n2\td\n', [], ["a\nb\tc", "d"]),
        ("a.tsv", 'key\ttext\nx\t"a\nb\tc"\ny\t"""d"""\n', [], ["a\nb\tc", '"d"']),
        ("a.tsv", 'key\ttext\nx\t"a\ny\tb"\nz\t5" disk\n', [], ['"a', 'b"', '5" disk']),
        ("a.csv", "x;'a; b'\ny;c\nz;'d'\n", [1], ["a; b", "c", "d"]),
        ("a.csv", "'id','text'\n'1','it''s late'\n", [], ["it's late"]),
        ("a.csv", "id,text\n1,'it\\'s late, again'\n", [], ["it's late, again"]),
        ("a.csv", 'id,text\n1,"say \\"hi\\", twice"\n', [], ['say "hi", twice']),
        ("a.csv", "id,text\n1,a\n\ufeffID,Text\n2,b\n", [], ["a", "b"]),
        ("a.csv", "id,text,kind\n1,a,text\ntext,kind,id\nb,x,2\nid,text,kind\n3,c,y\n", [], ["a", "b", "c"]),
        ("a.xlsx", serialize_xlsx([["id", "text"], [1, "a"], ["text", "id"], ["b", 2]]), [], ["a", "b"]),
        ("a.jsonl", '{"text": "a", "Text": "b"}\n{"Text": "c"}\n', [], ["a", ""]),
        ("a.json", '[{"TEXT ": "a"}, {"text": "b"}]', [], ["a", "b"]),
        ("a.txt", '{"text": "a"}\n{"text": "b"}\n', [], ["a", "b"]),
        ("a.txt", "Hi, you\nWell, no\nYes, now\n", [], ["Hi, you", "Well, no", "Yes, now"]),
        ("a.txt", "late,bug\nwrong,billing\n", [0], ["late", "wrong"]),
        ("a.csv", "my parcel is late\nwrong\n", [], ["my parcel is late", "wrong"]),
        ("a.csv", "Ticket Description\nlate\n", [], ["late"]),
        ("a.csv", "text,bug,spam,guess,gold\na,y,n,bug,spam\n", [], ["a"]),
        ("a.csv", "text,email,kind,channel\na,x,text,email\nb,y,text,email\n", [], ["a", "b"]),
        ("a.csv", "id,text\n1,a\n2,text\n", [], ["a", "text"]),
        ("a.json", '{"id": {"0": 1}, "text": {"0": "a", "1": "b"}}', [], ["a", "b"]),
        ("a.csv", "msg_de\nlate\n", [], ["late"]),
        ("a.xlsx", serialize_xlsx([["It broke."], ["late"]]), [], ["It broke.", "late"]),
    ],
    ids=lambda value: "workbook" if isinstance(value, bytes) else None,
)
def test_layout_is_inferred_from_content(read_table, name, content, columns, expected_texts):
    _, [index], rows = read_table(name, content, columns)
    assert [row[index] for row in rows] == expected_texts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", 'key\ttext\nx\t"a\ny\tb"\n', "line 2 .* ambiguous: the file has 1 rows .* and 2"),
        ("a.csv", "id,text\n1,a\nid,text,kind\n2,b,c\n", "Line 3 .* second header"),
        ("a.csv", "id,text\n1,a\ntext,ticket\nb,2\n", "Line 3 .* second header"),
        ("a.txt", "1;late\n2;wrong\n", "no column 'text'"),
        ("a.txt", "id, body\n1, late\n2, wrong\n", "no column 'text'"),
        ("a.csv", "What could we do better?\nNothing\n", "header or a text"),
        ("a.csv", "Help\nMy parcel is late\n", "header or a text"),
        ("a.jsonl", "".join(f'{{"text": "a", "{key}": 1}}\n' for key in range(1100)), "1,101 different keys"),
    ],
    ids=lambda value: value[:20],
)
def test_ambiguous_or_sparse_layout_is_rejected(read_table, name, content, message):
    with pytest.raises(UserError, match=message):
        read_table(name, content, [])


def test_repeated_header_in_single_column_is_kept_and_reported(read_table, captured_log):
    assert read_table("a.csv", "text\na\ntext\nb\n")[2] == [["a"], ["text"], ["b"]]
    assert "Data row 2" in captured_log.text and "repeats the header" in captured_log.text


def test_merged_cells_fill_only_rows_with_other_values(read_table):
    workbook = openpyxl.Workbook()
    for row in ["Title"], ["text", "label"], ["a", "x"], [], ["b", "y"], ["c"]:
        workbook.active.append([None, *row])
    for cell_range in "B1:C1", "B3:B4", "C3:C4", "C5:C6":
        workbook.active.merge_cells(cell_range)
    workbook.save(buffer := io.BytesIO())
    assert read_table("a.xlsx", buffer.getvalue())[2] == [["a", "x"], ["b", "y"], ["c", "y"]]


def test_formula_scan_spans_block_boundaries(tmp_path, monkeypatch):
    monkeypatch.setattr(worksheet_scan, "_BLOCK_BYTES", 7)
    (tmp_path / "a.xlsx").write_bytes(serialize_xlsx([["text", "copy"], *(["a", "=A1"] for _ in range(20))]))
    [scan] = worksheet_scan.scan_worksheets(tmp_path / "a.xlsx").values()
    assert scan.unevaluated_cells == [(row_number, "B") for row_number in range(2, 22)]
    assert scan.value_count == scan.cell_count == 42
