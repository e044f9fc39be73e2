import hashlib
import logging
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from cotrain.data import recorded
from cotrain.data.recorded import RECORDINGS, load_recorded
from cotrain.types import UserError

TRAIN, TEST = "/gpt-rte/train/dataset.arrow", "/gpt-rte/test/dataset.arrow"


def serialize_recording(rows):
    table = pa.table(
        {
            "feat": np.arange(rows * 12.0).reshape(rows, 12).tolist(),
            "label": [row % 2 for row in range(rows)],
            "sentence2": [f"h{row}" for row in range(rows)],
            "sentence1": [f"p{row}" for row in range(rows)],
        }
    )
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


@pytest.fixture
def load_rte(server, tmp_path, monkeypatch):
    server.files |= {TRAIN: serialize_recording(3), TEST: serialize_recording(2)}
    blobs = {
        path.split("/")[2]: hashlib.sha1(f"blob {len(content)}\0".encode() + content).hexdigest()
        for path, content in server.files.items()
    }
    monkeypatch.setitem(RECORDINGS, "rte", replace(RECORDINGS["rte"], blobs=blobs))
    return lambda **options: load_recorded(
        "rte", tmp_path / "data", tmp_path / "cache", base_url=server.url, **options
    )


def write_recording(directory, file, content):
    path = directory / f"gpt3{file}"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def test_files_are_downloaded_once(load_rte, server, caplog):
    with caplog.at_level(logging.INFO, "cotrain"):
        load_rte()
    result = load_rte()
    assert server.requests == [TRAIN, TEST]
    assert f"Downloading {server.url}{TRAIN}" in caplog.text
    assert list(result.dataset.train.examples[2].fields.items()) == [("premise", "p2"), ("hypothesis", "h2")]
    assert result.dataset.train.gold.tolist() == [0, 1, 0]
    assert (result.train_phi.shape, result.train_phi.dtype) == ((3, 4, 3), np.float32)
    assert result.test_phi[1, 2].tolist() == [18, 19, 20]


def test_only_missing_files_are_downloaded(load_rte, server, tmp_path):
    write_recording(tmp_path / "data", TRAIN, serialize_recording(5))
    assert len(load_rte(needs_train=False).dataset.train) == 5
    assert server.requests == [TEST]


def test_test_rows_replace_train_rows_without_training(load_rte, server, tmp_path):
    write_recording(tmp_path / "data", TEST, serialize_recording(4))
    result = load_rte(needs_train=False)
    assert server.requests == []
    assert result.dataset.train.examples == result.dataset.test.examples
    assert result.dataset.train.gold is None
    assert np.array_equal(result.train_phi, result.test_phi)


def test_corrupt_cached_file_is_downloaded_again(load_rte, tmp_path):
    write_recording(tmp_path / "cache", TRAIN, serialize_recording(3)[:-50])
    assert len(load_rte().dataset.train) == 3


def test_corrupt_local_file_is_rejected(load_rte, tmp_path):
    write_recording(tmp_path / "data", TRAIN, b"not arrow")
    with pytest.raises(UserError, match="cannot be read as recorded"):
        load_rte()


@pytest.mark.parametrize(
    ("failure", "cause"), [(404, "404"), ("stall", "timed out"), ("down", "refused"), (None, "checksum")]
)
def test_failed_download_names_local_alternative(load_rte, server, tmp_path, monkeypatch, failure, cause):
    monkeypatch.setattr(recorded, "TIMEOUT_SECONDS", 0.3 if failure == "stall" else 10)
    server.failure, server.files[TRAIN] = failure, serialize_recording(4)
    if failure == "down":
        server.stop_serving()
    with pytest.raises(UserError, match=f"{cause}.*put a copy .*data.gpt3.gpt-rte"):
        load_rte()
    assert not list(tmp_path.rglob("*.arrow"))


def test_unrecorded_datasets_are_rejected(tmp_path):
    with pytest.raises(UserError, match="rte, cb, trec; not for sst2"):
        load_recorded("sst2", None, tmp_path)


@pytest.mark.parametrize(("name", "published"), [("rte", 62.8), ("cb", 76.8), ("trec", 77.2)])
def test_recordings_reproduce_published_accuracy(public_data, server, tmp_path, name, published):
    file = public_data / f"gpt3/gpt-{name}/test/dataset.arrow"
    if not file.exists():
        pytest.skip("COTRAIN_DATA has no gpt3 directory")
    server.files[f"/gpt-{name}/test/dataset.arrow"] = (
        file.read_bytes()
    )  # so that the checksum is verified too
    result = load_recorded(name, None, tmp_path, needs_train=False, base_url=server.url)
    calibrated = result.test_phi[:, :, : len(result.dataset.classes)] / result.content_free
    predictions = (1 / (1 + np.exp(-calibrated))).sum(axis=1).argmax(axis=1)
    assert round(100 * (predictions == result.dataset.test.gold).mean(), 1) == published
