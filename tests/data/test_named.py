import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from cotrain.data.hub import Hub
from cotrain.data.named import DEMO_DIRECTORY, load_named
from cotrain.types import UserError

CONFIG_DIRECTORY = Path(__file__).parents[2] / "configs" / "dataset"
ROW_COUNTS = {
    "rte": (2490, 277),
    "cb": (250, 56),
    "boolq": (9427, 3270),
    "trec": (5452, 500),
    "sst2": (6920, 1821),
    "agnews": (6000, 1600),
    "sms_spam": (4459, 1115),
    "banking77": (10003, 3080),
}


def load_local_copy(tmp_path, train, labels=("no", "yes"), text=("b", "a")):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "train.jsonl").write_text(train, encoding="utf-8")
    return load_named("mine", labels, text, tmp_path, None)


def test_fields_keep_requested_order(tmp_path):
    rows = '{"a": "x\u2028y", "b": "007", "label": " YES"}\n\n{"a": null, "b": "N/A", "label": ""}\n'
    dataset = load_local_copy(tmp_path, rows)
    assert [(example.id, example.texts) for example in dataset.train.examples] == [
        (0, ("007", "x\u2028y")),
        (1, ("N/A", "")),
    ]
    assert dataset.train.gold.tolist() == [1, -1]
    assert len(dataset.test) == 0


def test_empty_test_file_gives_empty_split(tmp_path):
    load_local_copy(tmp_path, '{"a": "x", "b": "y"}')
    (tmp_path / "mine" / "test.jsonl").touch()
    assert len(load_named("mine", ("no", "yes"), ("b", "a"), tmp_path, None).test) == 0


def test_gold_is_optional(tmp_path):
    assert load_local_copy(tmp_path, '{"a": "x", "b": "y"}').train.gold is None


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ('{"a": "x", "b": "y"}\n{"a": ', "Line 2 .* not valid JSON"),
        ('{"a": "x", "c": "y"}', "no column 'b'; its columns are 'a', 'c'"),
        ('{"a": "x", "b": "y", "label": 1}', "row 1 .* label '1'"),
    ],
)
def test_errors_name_invalid_row(tmp_path, rows, message):
    with pytest.raises(UserError, match=message):
        load_local_copy(tmp_path, rows)


def test_missing_copy_without_hub_is_rejected(tmp_path):
    with pytest.raises(UserError, match=r"dataset\.hub\.id, or put train\.jsonl"):
        load_named("mine", ["a", "b"], ["text"], tmp_path, None)


def test_demo_loads_without_slow_imports():
    labels = sorted(
        {json.loads(line)["label"] for line in (DEMO_DIRECTORY / "test.jsonl").read_bytes().splitlines()}
    )
    script = (
        "import sys; from cotrain.data import named, files, recorded, output;"
        f"demo = named.load_named('demo', {labels}, ['text'], None, None);"
        "assert len(demo.train) > len(demo.test) > 0 and demo.test.gold.min() == 0;"
        "print(sorted({'datasets', 'pandas', 'torch', 'pyarrow', 'duckdb'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


@pytest.mark.parametrize("name", ROW_COUNTS)
def test_each_config_reads_its_public_data(public_data, name):
    if not (public_data / name / "train.jsonl").exists():
        pytest.skip(f"COTRAIN_DATA has no {name}")
    config = yaml.safe_load((CONFIG_DIRECTORY / f"{name}.yaml").read_text())["dataset"]
    dataset = load_named(name, config["labels"], config["text"], public_data, Hub(**config["hub"]))
    assert (len(dataset.train), len(dataset.test)) == ROW_COUNTS[name]
    assert set(dataset.test.gold) == set(range(len(config["labels"])))
