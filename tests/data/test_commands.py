"""Files as users save them, read through the command."""

import csv
import io
import json
from pathlib import Path

import datasets
import openpyxl
import pytest

CLASSES = ["billing", "bug", "shipping"]
TEXTS = [f"The order number {number} has a problem." for number in range(12)]
LABELS = [CLASSES[number % 3] for number in range(12)]
PROBABILITY_COLUMNS = [f"p_{name}" for name in CLASSES]
ONE_HOT = [[int(label == name) for name in CLASSES] for label in LABELS]


def read_predictions(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def serialize_workbook(rows, merged_ranges=(), **cells):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    for cell_range in merged_ranges:
        workbook.active.merge_cells(cell_range)
    for reference, value in cells.items():
        workbook.active[reference] = value
    workbook.save(buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.fixture
def run_precomputed(cotrain):
    """Score probabilities.csv on a dataset file, without training."""
    return lambda path, *overrides: cotrain(
        *("run", "dataset=file", f"dataset.path={path}", f"dataset.labels=[{','.join(CLASSES)}]"),
        *("lm=precomputed", "lm.path=probabilities.csv", "schedule.rounds=0", "guard=false", "run_dir=run"),
        *overrides,
    )


@pytest.fixture
def run_file(run_precomputed, write_csv, workdir):
    """Run on a file, with probabilities that are joined on `expected_texts`."""

    def run(name, content, expected_texts, *overrides):
        (workdir / name).write_bytes(content.encode() if isinstance(content, str) else content)
        rows = [[text, *ONE_HOT[index % 12]] for index, text in enumerate(expected_texts) if text]
        write_csv("probabilities.csv", [["text", *PROBABILITY_COLUMNS], *rows])
        return run_precomputed(name, *overrides)

    return run


READABLE_FILES = {
    "late_accent.csv": (
        "id,text\n1,a\n2," + "x" * (199_999 - 14) + "é\n3,Müller\n",
        ["a", "x" * (199_999 - 14) + "é", "Müller"],
    ),
    "multiline.tsv": (
        'id\ttext\n1\t"Order:\nitem\tprice"\n2\t"say ""hi"""\n',
        ["Order:\nitem\tprice", 'say "hi"'],
    ),
    "single_quotes.csv": ("id;text\n1;'late; again'\n2;plain\n3;'down'\n", ["late; again", "plain", "down"]),
    "key_case.jsonl": ('{"text": "late"}\n{"Text": "wrong"}\n', ["late", "wrong"]),
    "joined.csv": ("subject,text\nHi,late\ntext,subject\nwrong,Hello\n", ["late", "wrong"]),
    "no_header.csv": ("".join(f'"{text}"\r\n' for text in TEXTS[:5]), TEXTS[:5]),
    "sparse.jsonl": (
        "".join(json.dumps({"text": f"t{index}", f"k{index}": 1}) + "\n" for index in range(1500)),
        [f"t{index}" for index in range(1500)],
    ),
}


@pytest.mark.parametrize("name", READABLE_FILES)
def test_run_reads_expected_texts(run_file, name):
    content, texts = READABLE_FILES[name]
    outcome = run_file(name, content, texts)
    assert outcome.status == 0, outcome.text
    predictions = [row["prediction"] for row in read_predictions("run/predictions/pool.csv")]
    assert predictions == [LABELS[index % 12] for index in range(len(texts))]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", ("id,text\n" + "1,Müller\n" * 9).encode() + b"2,M\xc3\n3,ok\n", "Line 11 of a.csv"),
        ("a.txt", "id,body\n1,late\n2,wrong\n", "its columns are 'id', 'body'"),
        ("a.csv", "Refund please\nlate\nwrong\n", "could be a header or a text"),
    ],
    ids=["truncated character", "table named .txt", "ambiguous header"],
)
def test_run_rejects_file_and_names_cause(run_file, name, content, message):
    outcome = run_file(name, content, ["late", "wrong"])
    assert outcome.status == 1 and message in outcome.text


def test_stray_cell_is_rejected_before_the_sheet_is_loaded(run_file, monkeypatch):
    monkeypatch.setattr("cotrain.data.formats.workbook._read_cells", pytest.fail)
    outcome = run_file("a.xlsx", serialize_workbook([["text"], ["a"], ["b"]], AU1048576="x"), ["a", "b"])
    assert outcome.status == 1 and "column AU and row 1,048,576" in outcome.text


def test_uncached_formulas_keep_their_rows(run_file):
    content = serialize_workbook([["text"], ["a"], ["b"], ["=UPPER(A2)"], ["=UPPER(A3)"]])
    outcome = run_file("a.xlsx", content, ["a", "b"])
    assert "no saved value" in outcome.text and "2 (first: A4)" in outcome.text
    predictions = [row["prediction"] for row in read_predictions("run/predictions/pool.csv")]
    assert predictions == ["billing", "bug", "", ""]


@pytest.mark.parametrize("name", ["merged.xlsx", "class_label.parquet"])
def test_every_gold_label_is_scored(run_file, name):
    if name == "merged.xlsx":
        rows = [["text", "label"], *sorted(zip(TEXTS, LABELS, strict=True), key=lambda row: row[1])]
        content = serialize_workbook(rows, ["B2:B5", "B6:B9", "B10:B13"])
    else:
        dataset = datasets.Dataset.from_dict({"text": TEXTS, "label": LABELS})
        dataset.cast_column("label", datasets.ClassLabel(names=CLASSES[::-1])).to_parquet(
            buffer := io.BytesIO()
        )
        content = buffer.getvalue()
    overrides = "dataset.label=label", f"dataset.test_path={name}", "lm.test_path=probabilities.csv"
    outcome = run_file(name, content, TEXTS, *overrides)
    assert outcome.status == 0, outcome.text
    summary = json.loads(Path("run/summary.json").read_text())
    assert summary["test_size"] == 12
    assert {scores["accuracy"] for scores in summary["test"].values()} == {1}


@pytest.mark.parametrize(
    ("key_column", "keys"),
    [("body", TEXTS), ("id", range(12)), ("id", range(1, 13)), ("id", [f"T-{key}" for key in range(12)])],
)
def test_precomputed_rows_are_joined_after_a_deletion(run_precomputed, write_csv, key_column, keys):
    probabilities = [[key, *values] for key, values in zip(keys, ONE_HOT, strict=True)]
    write_csv("probabilities.csv", [[key_column, *PROBABILITY_COLUMNS], *probabilities])
    rows = list(zip(keys, TEXTS, strict=True))
    write_csv("tickets.csv", [["id", "body"], *rows[:2], *rows[3:]])
    outcome = run_precomputed("tickets.csv", "dataset.text=body")
    assert outcome.status == 0, outcome.text
    assert [row["prediction"] for row in read_predictions("run/predictions/pool.csv")] == LABELS[:2] + LABELS[
        3:
    ]


@pytest.mark.parametrize(
    ("row_count", "message"), [(10, "ends at 9"), (12, "covers 11 rows, but its dataset")]
)
def test_precomputed_row_count_mismatch_is_rejected(run_precomputed, write_csv, row_count, message):
    write_csv(
        "probabilities.csv",
        [["id", *PROBABILITY_COLUMNS], *([index, *ONE_HOT[index]] for index in range(11))],
    )
    write_csv("tickets.csv", [["text"], *([text] for text in TEXTS[:row_count])])
    outcome = run_precomputed("tickets.csv")
    assert outcome.status == 1 and message in outcome.text


def test_row_text_reaches_no_log(run_file, workdir):
    content = "".join(f"{text},{text}\n" for text in TEXTS)
    for overrides in [], ["dataset.text=0", "dataset.label=1"], ["-m", "seed=0,1"]:
        assert run_file("a.csv", content, TEXTS, *overrides).status == 1
    assert not [path for path in workdir.rglob("*.log") if "order number" in path.read_text()]
