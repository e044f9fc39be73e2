"""The real `datasets` library, against a mock hub."""

import io
import json
import logging
import os
import re
import subprocess
import sys
from pathlib import Path

import datasets
import huggingface_hub
import pyarrow.parquet as pq
import pytest
import yaml
from pydantic import ValidationError

from cotrain.data import hub_loader
from cotrain.data.hub import Hub
from cotrain.data.named import load_named
from cotrain.types import UserError

COMMIT = "a" * 40
CONFIG_DIRECTORY = Path(__file__).parents[2] / "configs" / "dataset"
DATASET_CONFIGS = {
    path.stem: yaml.safe_load(path.read_text())["dataset"] for path in CONFIG_DIRECTORY.glob("*.yaml")
}
HUB_CONFIGS = [config["hub"] for config in DATASET_CONFIGS.values() if "hub" in config]
PINNED_REVISIONS = {hub["id"]: hub.get("revision") for hub in HUB_CONFIGS}


@pytest.fixture
def publish_dataset(server, tmp_path, monkeypatch):
    """Point the libraries at the mock hub, as HF_ENDPOINT does at import, and return a publisher."""
    constants = huggingface_hub.constants
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    for name, value in {
        "HF_ENDPOINT": server.url,
        "HUB_DATASETS_URL": server.url + "/datasets/{repo_id}/resolve/{revision}/{path}",
        "S3_DATASETS_BUCKET_PREFIX": server.url + "/ping",
        "HF_DATASETS_CACHE": tmp_path / "datasets",
        "DOWNLOADED_DATASETS_PATH": tmp_path / "downloads",
        "HF_HUB_OFFLINE": False,
    }.items():
        monkeypatch.setattr(datasets.config, name, value)

    def publish_dataset(repo, splits, names=None, config="default", commit=None):
        commit = commit or PINNED_REVISIONS.get(repo, COMMIT)
        server.headers["X-Repo-Commit"] = commit
        listing = [{"split": split, "path": f"{split}.parquet"} for split in splits]
        card = yaml.safe_dump({"configs": [{"config_name": config, "data_files": listing}]})
        files = {"README.md": f"---\n{card}---\n".encode()}
        for split, columns in splits.items():
            rows = datasets.Dataset.from_dict(columns)
            if names:
                rows = rows.cast_column("label", datasets.ClassLabel(names=names))
            pq.write_table(rows.data.table, buffer := io.BytesIO())
            files[f"{split}.parquet"] = buffer.getvalue()
        tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": COMMIT} for name in files]
        api = f"/api/datasets/{repo}"
        server.files[api] = json.dumps({"id": repo, "sha": commit}).encode()
        for revision in "main", commit:
            server.files[f"{api}/revision/{revision}"] = server.files[api]
            server.files[f"{api}/tree/{revision}"] = json.dumps(tree).encode()
            server.files[f"{api}/paths-info/{revision}"] = b"[]"
            server.files |= {f"/datasets/{repo}/resolve/{revision}/{name}": files[name] for name in files}

    return publish_dataset


def load_builtin(name):
    config = DATASET_CONFIGS[name]
    return load_named(name, config["labels"], config["text"], None, Hub(**config["hub"]))


def load_custom(labels=("bad", "good"), text=("text",), **hub):
    return load_named("file", labels, text, None, Hub(id="someone/reviews", **hub))


def publish_rte(publish_dataset):
    rows = {"hypothesis": ["h0", "h1"], "premise": ["p0", "p1"]}
    splits = {"train": [0, 1], "validation": [1, 1], "test": [-1, -1]}
    splits = {split: rows | {"label": labels} for split, labels in splits.items()}
    publish_dataset("aps/super_glue", splits, names=["not_entailment", "entailment"], config="rte")


def test_classes_are_mapped_by_name_and_no_ping_is_sent(publish_dataset, server, caplog):
    publish_rte(publish_dataset)
    with caplog.at_level(logging.INFO, "cotrain"):
        dataset = load_builtin("rte")
    assert [example.texts for example in dataset.train.examples] == [("p0", "h0"), ("p1", "h1")]
    assert dataset.train.gold.tolist() == [1, 0]
    assert dataset.test.gold.tolist() == [0, 0]
    assert "Fetching the dataset aps/super_glue" in caplog.text
    assert not [path for path in server.requests if path.startswith("/ping")]


@pytest.mark.parametrize("failure", ["down", "offline"])
def test_cached_copy_loads_without_hub(publish_dataset, server, monkeypatch, failure):
    publish_rte(publish_dataset)
    online = load_builtin("rte")
    server.requests.clear()
    if failure == "down":
        server.stop_serving()
    else:
        monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    assert load_builtin("rte").train.compute_digest() == online.train.compute_digest()
    assert server.requests == []


def test_new_process_needs_only_hf_endpoint(publish_dataset, server, tmp_path):
    publish_dataset("someone/reviews", {"train": {"text": ["a", "b"], "label": ["Good", "bad"]}})
    script = (
        "from cotrain.data.named import Hub, load_named;"
        "print(load_named('file', ['bad', 'good'], ['text'], None, Hub(id='someone/reviews')).train.gold)"
    )
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "home")}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "[1 0]\n"


def test_codes_are_renamed(publish_dataset):
    rows = {"text": ["Who?", "Where?"], "label": [7, 9], "label_coarse_original": ["HUM", "LOC"]}
    publish_dataset("SetFit/TREC-QC", {"train": rows, "test": rows})
    assert load_builtin("trec").test.gold.tolist() == [3, 5]


def test_holdout_split_is_seeded(publish_dataset):
    rows = {"sms": [str(row) for row in range(20)], "label": [row % 2 for row in range(20)]}
    publish_dataset("ucirvine/sms_spam", {"train": rows}, names=["ham", "spam"])
    dataset = load_builtin("sms_spam")
    train, test = (
        [int(example.fields["text"]) for example in split.examples] for split in (dataset.train, dataset.test)
    )
    assert sorted(train + test) == list(range(20))
    assert dataset.test.gold.tolist() == [row % 2 for row in test]
    assert [example.id for example in dataset.test.examples] == [0, 1, 2, 3]
    assert load_builtin("sms_spam").test.compute_digest() == dataset.test.compute_digest()


def test_hub_id_is_the_only_required_setting(publish_dataset):
    publish_dataset("someone/reviews", {"train": {"text": ["a", None]}})
    dataset = load_custom(text=())
    assert [example.fields for example in dataset.train.examples] == [{"text": "a"}, {"text": ""}]
    assert dataset.train.gold is None
    assert len(dataset.test) == 0


def test_withheld_labels_give_no_gold(publish_dataset):
    publish_rte(publish_dataset)
    hub = Hub(id="aps/super_glue", config="rte")
    assert load_named("file", ["entailment", "not_entailment"], ["premise"], None, hub).test.gold is None


def test_errors_list_valid_values(publish_dataset):
    publish_dataset("someone/reviews", {"train": {"text": ["a", "b"], "label": [1, 0]}})
    assert load_custom(classes={0: "bad", 1: "good"}).train.gold.tolist() == [1, 0]
    for settings, message in [
        ({}, r"label '1'.*dataset\.hub\.classes"),
        ({"text": ["body"]}, "no column 'body'.*'text', 'label'"),
        ({"label": "stars"}, "no column 'stars'.*'text', 'label'"),
        ({"test": "dev"}, "no split 'dev'.*'train'"),
        ({"config": "books"}, "books.*default"),
    ]:
        with pytest.raises(UserError, match=message):
            load_custom(**settings)


@pytest.mark.parametrize(
    ("failure", "cause"),
    [(403, "answered 403"), (503, "answered 503"), ("stall", "not answer"), ("down", "refused")],
)
def test_hub_failure_sends_one_request_and_names_local_alternative(
    publish_dataset, server, monkeypatch, failure, cause
):
    monkeypatch.setattr(hub_loader, "TIMEOUT_SECONDS", 0.5 if failure == "stall" else 10)
    server.failure = failure
    if failure == "down":
        server.stop_serving()
    with pytest.raises(UserError, match=f"{cause}.*data_dir.*rte/train.jsonl"):
        load_builtin("rte")
    assert len(server.requests) <= 1


@pytest.mark.parametrize("settings", [{"spilt": "dev"}, {"holdout": 1}, {"holdout": 0.1, "test": "dev"}])
def test_invalid_settings_are_rejected(settings):
    with pytest.raises(ValidationError):
        Hub(id="someone/reviews", **settings)


def test_builtin_datasets_are_pinned_to_commits():
    assert len(HUB_CONFIGS) == 8
    assert all(re.fullmatch("[0-9a-f]{40}", hub["revision"]) for hub in HUB_CONFIGS)


@pytest.mark.parametrize("is_offline", [False, True])
def test_unknown_revision_is_rejected_despite_cached_copy(publish_dataset, cotrain, monkeypatch, is_offline):
    publish_rte(publish_dataset)
    load_builtin("rte")
    datasets.load_dataset("hf://datasets/aps/super_glue", "rte")  # also into the library's default cache
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", is_offline)
    outcome = cotrain("run", "dataset=rte", "data_dir=null", "dataset.hub.revision=v9")
    expected_message = "at revision v9 (offline mode is on)" if is_offline else "has no revision 'v9'"
    assert outcome.status == 1 and expected_message in outcome.text


def test_offline_load_selects_the_requested_revision(publish_dataset, monkeypatch):
    commits = {"old": "b" * 40, "new": "c" * 40}
    for text, commit in commits.items():
        publish_dataset("someone/reviews", {"train": {"text": [text]}}, commit=commit)
        load_custom(revision=commit)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    for text, commit in commits.items():
        assert load_custom(revision=commit).train.examples[0].texts == (text,)


def test_offline_load_uses_default_cache_only_for_matching_revision(publish_dataset, monkeypatch):
    for text, commit in ("old", "b" * 40), ("new", "c" * 40):
        publish_dataset("someone/reviews", {"train": {"text": [text]}}, commit=commit)
        datasets.load_dataset("hf://datasets/someone/reviews", revision=commit)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    assert load_custom(revision="c" * 40).train.examples[0].texts == ("new",)
    with pytest.raises(UserError, match="at revision bbb"):
        load_custom(revision="b" * 40)
