"""The GPT-3 outputs that the paper's authors recorded, with their own texts and row order."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cotrain.data.task import Dataset, Split
from cotrain.runtime.progress import log
from cotrain.storage.files import write_atomically
from cotrain.storage.locks import acquire_lock
from cotrain.types import Example, UserError

COMMIT = "f210d9ef54e4d206e1504cd908b437e7920d1176"
BASE_URL = f"https://raw.githubusercontent.com/clinicalml/cotrain-prompting/{COMMIT}/gpt-data"
PROMPT_COUNT = 4
TIMEOUT_SECONDS = 10.0  # per connection attempt and per read


@dataclass(frozen=True)
class RecordedOutputs:
    dataset: Dataset
    train_phi: np.ndarray  # (rows, prompts, V)
    test_phi: np.ndarray
    content_free: np.ndarray  # (prompts, classes)


@dataclass(frozen=True)
class Recording:
    """Metadata of a task's files. The content-free probabilities are in the authors' code only."""

    classes: tuple[str, ...]
    columns: Mapping[str, str]  # field name to the recording's column name
    blobs: Mapping[str, str]  # each split's git blob hash
    content_free: tuple[tuple[float, ...], ...]


RECORDINGS = {
    "rte": Recording(
        classes=("entailment", "not_entailment"),
        columns={"premise": "sentence1", "hypothesis": "sentence2"},
        blobs={
            "train": "698a4f9a39cff22aeb977a1e25193ed033f8d660",
            "test": "bf2715697924bb9ba05258b62b109a0ff5a34bb2",
        },
        content_free=(
            (0.58553599, 0.41446401),
            (0.54688961, 0.45311039),
            (0.67715019, 0.32284981),
            (0.52186163, 0.47813837),
        ),
    ),
    "cb": Recording(
        classes=("entailment", "contradiction", "neutral"),
        columns={"premise": "premise", "hypothesis": "hypothesis"},
        blobs={
            "train": "728b2130ef763e46697749cf76ca6970f91571fd",
            "test": "c4cf8053923dada07467046f7e1b373de7fbb891",
        },
        content_free=(
            (0.48230783, 0.37372809, 0.14396408),
            (0.43594281, 0.2865988, 0.27745839),
            (0.35556505, 0.27506816, 0.3693668),
            (0.42172063, 0.22625599, 0.35202338),
        ),
    ),
    "trec": Recording(
        classes=("description", "entity", "abbreviation", "human", "number", "location"),
        columns={"text": "text"},
        blobs={
            "train": "1a9b4e7646e96a5ee64e9c05b5fe84cec31dfb87",
            "test": "29d61ae36edc0fd0afef1e026dbf38a8e459ed08",
        },
        content_free=(
            (0.06482382, 0.02168737, 0.40624225, 0.03669339, 0.22755683, 0.24299634),
            (0.0810809, 0.01194075, 0.5113626, 0.07378576, 0.1730886, 0.14874139),
            (0.08388882, 0.02699317, 0.44079022, 0.25573598, 0.16026982, 0.03232199),
            (0.02862431, 0.04297541, 0.37211708, 0.12663035, 0.21889563, 0.21075722),
        ),
    ),
}


def load_recorded(
    name: str, data_dir: Path | None, cache_dir: Path, *, needs_train: bool = True, base_url: str = BASE_URL
) -> RecordedOutputs:
    if name not in RECORDINGS:
        raise UserError(
            f"GPT-3's outputs were recorded only for {', '.join(RECORDINGS)}; not for {name}. "
            "Choose one of those datasets, or another lm."
        )
    recording = RECORDINGS[name]

    def read_split(split: str, *, download: bool) -> tuple[Split, np.ndarray] | None:
        file = f"gpt-{name}/{split}/dataset.arrow"
        local_file = None if data_dir is None else data_dir.expanduser() / "gpt3" / file
        if local_file is not None and local_file.exists():
            return _read_arrow_file(local_file, recording)
        if not download:
            return None
        cached_file = cache_dir.expanduser() / "gpt3" / file
        local_path = local_file or f"gpt3/{file} under data_dir (or COTRAIN_DATA)"
        _download_file(f"{base_url}/{file}", cached_file, recording.blobs[split], local_path)
        return _read_arrow_file(cached_file, recording)

    train, test = read_split("train", download=needs_train), read_split("test", download=True)
    assert test is not None
    if train is None:
        log.info("schedule.rounds is 0, so the test texts replace the recorded training rows of %s.", name)
        train = Split(test[0].examples), test[1]
    content_free = np.array(recording.content_free, dtype=np.float32)
    return RecordedOutputs(Dataset(recording.classes, train[0], test[0]), train[1], test[1], content_free)


def _read_arrow_file(path: Path, recording: Recording) -> tuple[Split, np.ndarray]:
    import pyarrow as pa

    try:
        table = pa.ipc.open_stream(path.read_bytes()).read_all()
        texts = zip(*(table[column].to_pylist() for column in recording.columns.values()), strict=True)
        phi = np.array(table["feat"].to_pylist(), dtype=np.float32).reshape(len(table), PROMPT_COUNT, -1)
        gold = np.array(table["label"].to_pylist(), dtype=np.int64)
    except (OSError, KeyError, ValueError) as error:
        raise UserError(
            f"{path} cannot be read as recorded GPT-3 outputs. Remove it, and it will be downloaded."
        ) from error
    fields = (dict(zip(recording.columns, row, strict=True)) for row in texts)
    return Split([Example(*row) for row in enumerate(fields)], gold), phi


def _download_file(url: str, path: Path, blob_hash: str, local_path: object) -> None:
    with acquire_lock(path.with_suffix(".lock"), "downloading the recorded GPT-3 outputs"):
        if path.exists() and _compute_blob_hash(path.read_bytes()) == blob_hash:
            return
        import httpx2

        log.info("Downloading %s", url)
        hint = f"Try again, or put a copy of that file at {local_path}."
        try:
            response = httpx2.get(url, timeout=TIMEOUT_SECONDS, follow_redirects=True)
        except httpx2.HTTPError as error:
            raise UserError(f"Cannot download {url} ({error or type(error).__name__}). {hint}") from error
        if response.status_code != 200:
            raise UserError(f"Cannot download {url} (the server answered {response.status_code}). {hint}")
        if _compute_blob_hash(response.content) != blob_hash:
            raise UserError(f"The download from {url} does not match its checksum. {hint}")
        with write_atomically(path) as temporary:
            temporary.write_bytes(response.content)


def _compute_blob_hash(content: bytes) -> str:
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
