"""The cache's size limit, its disk space check, and `cotrain cache`."""

import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from cotrain.runtime import checkpoints
from cotrain.runtime.hardware import Hardware
from cotrain.storage import cache_eviction
from cotrain.storage.hashing import compute_digest
from cotrain.storage.locks import acquire_lock
from cotrain.storage.store import Store
from cotrain.types import UserError
from cotrain.views.encoder.activations import load_activations, require_disk_space
from cotrain.views.encoder.factory import plan_encoder
from tests.factories import create_examples

EXAMPLES = create_examples([f"The parcel came late. {'It was wet. ' * (index % 5)}" for index in range(40)])
LEASE_HOLDER_SCRIPT = """
import sys, pathlib, cotrain.storage.cache_eviction
cache_dir, path = map(pathlib.Path, sys.argv[1:])
release = cotrain.storage.cache_eviction.lease_files(cache_dir, [path])
print("leased", flush=True)
sys.stdin.read()
"""


@pytest.fixture
def cache_dir(tmp_path):
    return tmp_path / "my cache"


@pytest.fixture
def create_file(cache_dir):
    """A function that writes a 1 kB file in the cache, with an optional modification time."""

    def write_file(name, mtime=None):
        path = cache_dir / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(bytes(1000))
        if mtime:
            os.utime(path, (mtime, mtime))
        return path

    return write_file


@pytest.fixture
def activation_paths(create_file):
    """Four activation files, least recently used first."""
    return [
        create_file(f"activations/{compute_digest(mtime % 2)}/{compute_digest(mtime)}.safetensors", mtime)
        for mtime in range(1, 5)
    ]


@pytest.fixture
def protected_paths(create_file):
    """Files that are never removed: cotrain's permanent entries, and a user's own files."""
    names = "replies.sqlite", f"models/{compute_digest(0)}.json", "gpt3/gpt-rte/test/dataset.arrow"
    return [create_file(name, 1) for name in (*names, "activations/user/a.safetensors", "scores/user.sqlite")]


@pytest.fixture
def set_size_limit(monkeypatch):
    return lambda byte_count: monkeypatch.setenv(cache_eviction.LIMIT_VARIABLE, str(byte_count / 1e9))


@pytest.fixture
def set_free_space(monkeypatch):
    """A function that sets the free bytes, in addition to the minimum margin."""
    margin_bytes = cache_eviction._MIN_MARGIN_BYTES
    return lambda byte_count: monkeypatch.setattr(
        shutil, "disk_usage", lambda path: SimpleNamespace(free=margin_bytes + byte_count)
    )


@pytest.fixture
def create_encoder(get_tiny_model, cache_dir):
    def plan_tiny_encoder(name="bert", trained_layers=1, dtype="float32"):
        checkpoint = checkpoints.find_checkpoint(str(get_tiny_model(name)), cache_dir)
        return plan_encoder(checkpoint, Hardware.select_device("cpu", dtype), None, trained_layers, 32)

    return plan_tiny_encoder


def check_existence(paths):
    return [path.exists() for path in paths]


def list_section(cache_dir, section="activations"):
    return cache_eviction.list_cache_files(cache_dir, cache_eviction.CACHE_SECTIONS[section])


def test_eviction_is_lru_and_minimal(cache_dir, activation_paths, set_size_limit):
    cache_eviction.lease_files(cache_dir, activation_paths[:1])()
    set_size_limit(4000)
    cache_eviction.evict_entries(cache_dir, 1500, "")
    assert check_existence(activation_paths) == [True, False, False, True]


def test_eviction_removes_only_activations(
    cache_dir, activation_paths, protected_paths, create_file, set_size_limit
):
    scores_path = create_file(f"scores/{compute_digest(0)}.sqlite", 1)
    set_size_limit(0)
    cache_eviction.evict_entries(cache_dir, 1, "")
    assert not any(check_existence(activation_paths))
    assert all(check_existence([*protected_paths, scores_path]))


def test_low_disk_space_evicts_only_if_request_then_fits(cache_dir, activation_paths, set_free_space):
    set_free_space(500)
    with pytest.raises(UserError, match=r"need about 5\.0 kB.*COTRAIN_CACHE.*or use less"):
        cache_eviction.evict_entries(cache_dir, 5000, "use less")
    assert all(check_existence(activation_paths))
    cache_eviction.evict_entries(cache_dir, 2000, "")
    assert check_existence(activation_paths) == [False, False, True, True]


@pytest.mark.parametrize("value", ["lots", "-1", "nan", "5 GB"])
def test_invalid_size_limit_is_rejected(monkeypatch, value):
    monkeypatch.setenv(cache_eviction.LIMIT_VARIABLE, value)
    with pytest.raises(UserError, match=f"{cache_eviction.LIMIT_VARIABLE} must be a number"):
        cache_eviction.get_size_limit()


def test_lease_protects_files_until_process_is_killed(
    cache_dir, activation_paths, create_file, set_size_limit
):
    set_size_limit(0)
    leased_path = activation_paths[0]
    command = [sys.executable, "-c", LEASE_HOLDER_SCRIPT, cache_dir, leased_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "leased\n"
        names = f".0123abcd.{leased_path.name}", ".tmpAb12Cd", f"{leased_path.stem}.lock"
        temporary_paths = [create_file(leased_path.with_name(name)) for name in names]
        cache_eviction.evict_entries(cache_dir, 1, "")
        assert check_existence(activation_paths) == [True, False, False, False]
        assert all(check_existence(temporary_paths))
        process.kill()
    cache_eviction.clear_activations(cache_dir)
    assert [path.name for path in cache_dir.glob("*/*")] in (["all.lock"], [])


def test_cleanup_outside_activations_removes_only_stale_temporary_files(cache_dir, create_file):
    stale_path = create_file("scores/.0123abcd.a.safetensors", 1)
    recent_path = create_file("scores/.4567abcd.a.safetensors")
    unrelated_paths = create_file("scores/.notes", 1), create_file(".tmpAb12Cd", 1)
    cache_eviction.lease_files(cache_dir, [])()
    assert check_existence([stale_path, recent_path, *unrelated_paths]) == [False, True, True, True]


def test_referenced_activations_may_exceed_size_limit(cache_dir, create_encoder, set_size_limit, monkeypatch):
    monkeypatch.setattr("cotrain.views.encoder.activations._SHARD_ROWS", 10)
    examples = create_examples([f"Parcel {'is late ' * (index % 7)} {index}" for index in range(40)])
    encoder = create_encoder()
    set_size_limit(1)
    pool_activations = load_activations(encoder, examples[:30], cache_dir)
    test_activations = load_activations(encoder, examples[30:], cache_dir)
    assert len(list_section(cache_dir)) == 4
    expected = torch.cat(load_activations(encoder, examples, None))
    assert torch.equal(torch.cat(pool_activations + test_activations), expected)
    del pool_activations
    assert len(load_activations(encoder, examples[:5], cache_dir)) == 5 and len(list_section(cache_dir)) == 2


@pytest.mark.parametrize(
    ("name", "trained_layers", "dtype"),
    [
        ("bert", 1, "float32"),
        ("distilbert", 1, "bfloat16"),
        ("deberta", 2, "bfloat16"),
        ("bert", 0, "bfloat16"),
    ],
)
def test_required_space_is_checked_before_weights_load(
    cache_dir, create_encoder, set_free_space, name, trained_layers, dtype
):
    activations = load_activations(create_encoder(name, trained_layers, dtype), EXAMPLES, None)
    required_bytes = torch.cat(activations).nbytes
    encoder = create_encoder(name, trained_layers, dtype)
    set_free_space(required_bytes - 1)
    for function in (require_disk_space, load_activations):
        with pytest.raises(UserError, match="use fewer rows"):
            function(encoder, EXAMPLES, cache_dir)
    assert "_parts" not in vars(encoder) and not list_section(cache_dir)
    set_free_space(required_bytes)
    load_activations(encoder, EXAMPLES, cache_dir)
    set_free_space(0)
    assert len(load_activations(encoder, EXAMPLES, cache_dir)) == len(EXAMPLES)


def test_full_disk_stops_run_before_language_model_scoring(cotrain, small_job, cache_dir, set_free_space):
    set_free_space(0)
    status, text = cotrain("run", *small_job, f"cache_dir={cache_dir}")
    assert status == 1 and "activations need about 92.2 kB" in text and "Traceback" not in text
    assert not list_section(cache_dir, "scores")


def test_cache_command_shows_section_sizes_and_limit(
    cotrain, cache_dir, activation_paths, protected_paths, monkeypatch
):
    monkeypatch.setenv("COTRAIN_CACHE", str(cache_dir))
    monkeypatch.setenv(cache_eviction.LIMIT_VARIABLE, "2.5")
    status, text = cotrain("cache")
    assert status == 0 and "activations 4 4.0 kB" in text and "replies 1 1.0 kB" in text
    assert "Size limit of activations: 2.5 GB" in text
    monkeypatch.setenv(cache_eviction.LIMIT_VARIABLE, "inf")
    assert "Size limit of activations: none" in cotrain("cache").text


def test_clear_keeps_protected_leased_and_locked_files(
    cotrain, cache_dir, activation_paths, protected_paths, create_file
):
    unlocked_path, locked_path = (
        Store(cache_dir / "scores" / f"{compute_digest(index)}.sqlite").path for index in range(2)
    )
    tensors_path = create_file(f"scores/{compute_digest(2)}.safetensors")
    release_lease = cache_eviction.lease_files(cache_dir, activation_paths[:1])
    status, text = cotrain("cache", "clear", "activations", f"cache_dir={cache_dir}")
    assert (status, text) == (0, "Removed 3.0 kB of activations. Kept 1.0 kB in use.")
    assert unlocked_path.exists()
    release_lease()
    with acquire_lock(locked_path.with_suffix(".lock"), "scoring"):
        assert cotrain("cache", "clear", f"cache_dir={cache_dir}").status == 0
    assert not any(check_existence([*activation_paths, unlocked_path, tensors_path]))
    assert all(check_existence([*protected_paths, locked_path]))


def test_clear_rejects_replies_section(cotrain, cache_dir, activation_paths, protected_paths):
    status, text = cotrain("cache", "clear", "activations", "replies", f"cache_dir={cache_dir}")
    assert status == 1 and "not replies" in text
    assert all(check_existence([*activation_paths, *protected_paths]))


def test_cache_command_creates_no_directory_and_imports_no_torch(
    workdir, cache_dir, monkeypatch, start_command
):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    text = start_command("cache", "clear", f"cache_dir={cache_dir}").communicate()[0]
    imported_modules = {line.rpartition("|")[2].strip() for line in text.splitlines()}
    assert "There is no cache" in text and not cache_dir.exists()
    assert "cotrain.storage.cache_eviction" in imported_modules and "torch" not in imported_modules
