"""Untrusted models, rows that a model cannot read in full, and base models that changed."""

import csv
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import cotrain as package
from cotrain.types import UNTRUSTED_STATUSES, UserError

THAI = "ฉันถูกเรียกเก็บเงินสองครั้ง"


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


def read_records(name):
    with Path(name).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def run_directory(get_run, workdir):
    return shutil.copytree(get_run("deberta"), workdir / "run")


@pytest.mark.parametrize("run_status", UNTRUSTED_STATUSES)
def test_untrusted_run_and_export_require_force(cotrain, run_directory, tickets, run_status):
    update_json(run_directory / "summary.json", status=run_status, warnings=["The stored explanation."])
    for command in (
        ["predict", run_directory, tickets, "-o", "first.csv"],
        ["export", run_directory, "model"],
        ["predict", "model", tickets, "-o", "second.csv"],
    ):
        status, text = cotrain(*command)
        assert status == 1 and run_status in text and "--force" in text and not Path(command[-1]).exists()
        status, text = cotrain(*command, "--force")
        assert status == 0 and "The stored explanation." in text
    with pytest.raises(UserError, match="force=True"):
        package.load(run_directory)
    assert package.load(run_directory, force=True).predict(["a refund"]) != [None]
    assert cotrain("evaluate", run_directory, tickets, "--label", "gold").status == 0


def test_released_export_of_collapsed_run_is_refused(workdir):
    directory = shutil.copytree(Path(__file__).parents[1] / "stored/format_1/export", workdir / "model")
    warning = "Do not trust this result: it gives every row the same class, and never billing."
    update_json(directory / "cotrain.json", warnings=[warning])
    with pytest.raises(UserError, match="collapsed"):
        package.load(directory)


@pytest.mark.parametrize("source", ["get_run", "get_export"])
def test_unreadable_and_truncated_rows_are_counted_and_unsure(cotrain, request, write_table, source):
    model_path = request.getfixturevalue(source)("head")  # it reads 24 tokens
    texts = ["I was charged twice at the café 😡", THAI, THAI, "Hello team. " * 20 + "Refund me.", ""]
    path = write_table([["body", "gold"], *([text, "billing"] for text in texts)])
    status, text = cotrain("predict", model_path, path, "-o", "out.csv")
    assert status == 0 and "have no prediction: 2." in text and "unsure: 1." in text
    assert "no text, and so no prediction: 1." in text
    records = read_records("out.csv")
    assert [bool(record["prediction"]) for record in records] == [True, False, False, True, False]
    assert [record["unsure"] for record in records] == ["false", "true", "true", "true", ""]
    text = cotrain("evaluate", model_path, path, "--label", "gold", "--json").text
    assert '"unreadable": 2, "truncated": 1' in text


def test_python_api_returns_none_for_unreadable_text(get_run, captured_log):
    model = package.load(get_run("mean"))
    assert model.predict([THAI, "I was charged twice on my invoice"]) == [None, "billing"]
    assert np.isnan(model.predict_proba([THAI])).all() and "cannot read" in captured_log.text


def test_base_model_is_identified_by_content(cotrain, run_directory, get_tiny_model, tickets):
    base = shutil.copytree(get_tiny_model("deberta"), run_directory.with_name("base"))
    update_json(run_directory / "rounds/1/encoder/classifier.json", model=str(base))
    (base / "README.md").write_text("notes")
    os.utime(base / "config.json", (0, 0))
    commands = ["predict", run_directory, tickets, "-o", "out.csv"], ["export", run_directory, "model"]
    assert [cotrain(*command).status for command in commands] == [0, 0]
    weights = (base / "model.safetensors").read_bytes()
    (base / "model.safetensors").unlink()
    (base / "model.safetensors").write_bytes(weights[:-4] + bytes([weights[-4] ^ 1]) + weights[-3:])
    for command in commands:
        status, text = cotrain(*command)
        assert status == 1 and "has changed" in text
