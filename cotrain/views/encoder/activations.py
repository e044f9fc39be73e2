"""The frozen layers' output: computed once, then memory-mapped by every round, seed and job."""

import itertools
import random
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from cotrain.runtime.batching import map_batches
from cotrain.runtime.progress import log, track_progress
from cotrain.storage import cache_eviction
from cotrain.storage.files import write_atomically
from cotrain.storage.hashing import compute_digest
from cotrain.storage.locks import acquire_lock
from cotrain.types import Example, UserError
from cotrain.views.encoder.chunking import average_chunks
from cotrain.views.encoder.network import Encoder

ACTIVATIONS_FORMAT = 2
_SHARD_ROWS = 1024  # rows per file: enough for length sorting, and the most that an interruption loses
_POOLED_SHARD_MULTIPLIER = 16  # on an accelerator, where 1,024 pooled rows are a single batch
_SAMPLE_ROWS = 2048  # tokenized to estimate the size of the files


class _LeasedRows(list[torch.Tensor]):
    """A list subclass, because weakref.finalize does not accept list."""


def load_activations(
    encoder: Encoder, examples: Sequence[Example], cache_dir: Path | None
) -> list[torch.Tensor]:
    """Return a tensor for each example. If `cache_dir` is None, nothing is cached or logged."""
    shards = _split_shards(encoder, examples)
    if cache_dir is None:
        return [
            row
            for shard in shards
            for row in _split_states(_compute_shard(encoder, shard, lambda count: None))
        ]
    paths, result = _compute_shard_paths(encoder, shards, cache_dir), _LeasedRows()
    weakref.finalize(result, cache_eviction.lease_files(cache_dir, paths))
    stored = [_read_shard(path) for path in paths]
    missing = [index for index, rows in enumerate(stored) if not rows]
    _reserve_cache_space(encoder, [shards[index] for index in missing], cache_dir)
    with track_progress(
        "Running the encoder's frozen layers", sum(len(shards[index]) for index in missing)
    ) as advance:
        for index in missing:
            with acquire_lock(paths[index].with_suffix(".lock"), "encoding the same rows"):
                if not _read_shard(paths[index]):
                    tensors = _compute_shard(encoder, shards[index], advance)
                    with write_atomically(paths[index]) as temporary:
                        save_file(tensors, temporary)
            stored[index] = _read_shard(paths[index])
    if truncated_count := sum(int(tensors["truncated"].sum()) for tensors in stored):
        if encoder.max_chunks == 1:
            log.info(
                "The encoder reads only the first %d tokens of %d rows.", encoder.max_tokens, truncated_count
            )
        else:
            log.info("The encoder reads only %d chunks of %d rows.", encoder.max_chunks, truncated_count)
    result.extend(itertools.chain.from_iterable(map(_split_states, stored)))
    return result


def require_disk_space(encoder: Encoder, examples: Sequence[Example], cache_dir: Path) -> None:
    """Refuse rows whose activations the disk cannot hold, without loading the encoder's weights."""
    shards = _split_shards(encoder, examples)
    paths = _compute_shard_paths(encoder, shards, cache_dir)
    release = cache_eviction.lease_files(cache_dir, paths)
    try:
        missing = [shard for shard, path in zip(shards, paths, strict=True) if not path.exists()]
        _reserve_cache_space(encoder, missing, cache_dir)
    finally:
        release()


def _split_shards(encoder: Encoder, examples: Sequence[Example]) -> list[Sequence[Example]]:
    is_pooled_on_accelerator = encoder.hardware.device.type != "cpu" and not encoder.trained_layers
    size = _SHARD_ROWS * (_POOLED_SHARD_MULTIPLIER if is_pooled_on_accelerator else 1)
    return [examples[start : start + size] for start in range(0, len(examples), size)]


def _compute_shard_paths(
    encoder: Encoder, shards: Sequence[Sequence[Example]], cache_dir: Path
) -> list[Path]:
    settings = encoder.checkpoint.name, encoder.checkpoint.revision, str(encoder.hardware), encoder.max_tokens
    output_kind = encoder.trained_layers or encoder.pooling
    if encoder.max_chunks > 1:
        output_kind = f"{output_kind} of {encoder.max_chunks} chunks"
    directory = (
        cache_dir
        / "activations"
        / compute_digest(ACTIVATIONS_FORMAT, settings, output_kind, encoder.hardware.fast_paths)
    )
    return [
        directory / f"{compute_digest([example.texts for example in shard])}.safetensors" for shard in shards
    ]


def _reserve_cache_space(encoder: Encoder, shards: Sequence[Sequence[Example]], cache_dir: Path) -> None:
    if not (examples := list(itertools.chain.from_iterable(shards))):
        return
    width = encoder.embedding_size
    row_bytes, advice = width * torch.float32.itemsize, "use fewer rows"
    if encoder.trained_layers:
        sample = random.Random(0).sample(examples, min(len(examples), _SAMPLE_ROWS))
        mean_length = encoder.tokenize(sample).lengths.mean()
        row_bytes = mean_length * width * encoder.hardware.dtype.itemsize
        advice += ", a lower encoder.max_tokens or encoder.trained_layers=0, which keeps one vector per row"
    cache_eviction.evict_entries(cache_dir, round(len(examples) * row_bytes), advice)


def _compute_shard(
    encoder: Encoder, examples: Sequence[Example], advance: Callable[[int], None]
) -> dict[str, torch.Tensor]:
    """Return a cache file's tensors: the concatenated states, and each row's length and truncation flag."""
    chunks = encoder.split_rows(examples)
    rows = encoder.tokenize(chunks.examples)
    lengths = rows.lengths if encoder.trained_layers else np.ones_like(rows.lengths)
    offsets = lengths.cumsum() - lengths
    batch_states, batch_targets = [], []
    for batch, (hidden, mask) in map_batches(
        lambda batch: encoder.run_frozen_layers(rows, batch), encoder.split_batches(rows)
    ):
        # Token states can exceed device memory, so they move to the host at once, unlike pooled ones.
        batch_states.append(hidden[mask].cpu() if encoder.trained_layers else hidden[:, 0])
        columns = np.arange(hidden.shape[1])
        batch_targets.append((offsets[batch, None] + columns)[columns < lengths[batch, None]])
        advance(len(batch))
    states = torch.cat(batch_states).cpu()[np.concatenate(batch_targets).argsort()]
    if not (is_finite := states.sum(dim=1).isfinite()).all():
        index = offsets.searchsorted(int(is_finite.int().argmin()), side="right") - 1
        row_id = chunks.examples[index].id
        raise UserError(f"{encoder.checkpoint.name} returned a non-finite value for row {row_id}.")
    if not encoder.trained_layers:
        states, lengths = average_chunks(states, chunks.counts), np.ones_like(chunks.counts)
    truncated = chunks.find_truncated_rows(rows.truncated)
    return {"states": states, "lengths": torch.tensor(lengths), "truncated": torch.tensor(truncated)}


def _split_states(tensors: dict[str, torch.Tensor]) -> Sequence[torch.Tensor]:
    return tensors["states"].split(tensors["lengths"].tolist())


def _read_shard(path: Path) -> dict[str, torch.Tensor]:
    """Return the tensors in a cache file; none if it is missing or incomplete."""
    try:
        return load_file(path)
    except (FileNotFoundError, SafetensorError):
        return {}
