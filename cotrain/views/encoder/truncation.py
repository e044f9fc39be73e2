"""Finding pool rows that truncation makes indistinguishable, as a long shared banner does."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cotrain.runtime.progress import log
from cotrain.types import Example, UserError
from cotrain.views.encoder.factory import get_token_limit
from cotrain.views.encoder.network import Encoder

_MIN_GROUP_ROWS = 4  # fewer rows with the same tokens are near-duplicates, not a shared banner
_MAX_AFFECTED_SHARE = 0.02  # of the pool's distinct rows
_MAX_AUTOMATIC_CHUNKS = 8
_NGRAM_TOKENS = 8
_MIN_BOILERPLATE_SHARE = 0.75  # of a row's n-grams
_SAMPLE_ROWS = 2048
_BLOCK_ROWS = 4096


def fit_token_limit(
    encoder: Encoder, pool: Sequence[Example], can_raise_tokens: bool, can_raise_chunks: bool
) -> Encoder:
    """Return an encoder that distinguishes the rows of `pool`, or raise UserError.

    While shared text fills most of what the encoder reads, `max_tokens` doubles up to the model's limit,
    and then `max_chunks` does.
    """
    distinct = list({example.texts: example for example in pool}.values())
    tolerated_count, limit = _MAX_AFFECTED_SHARE * len(distinct), get_token_limit(encoder)
    is_embedding = encoder.pooling != "head" and not encoder.trained_layers
    supports_chunks = is_embedding and encoder.tokenizer.is_fast
    truncated = _tokenize_truncated_rows(encoder, distinct)
    while (boilerplate_count := _count_boilerplate_rows(truncated)) > tolerated_count:
        if can_raise_tokens and encoder.max_tokens < limit:
            name, value = "max_tokens", min(2 * encoder.max_tokens, limit)
            extended = replace(encoder, max_tokens=value)
        elif can_raise_chunks and supports_chunks and encoder.max_chunks < _MAX_AUTOMATIC_CHUNKS:
            name, value = "max_chunks", 2 * encoder.max_chunks
            extended = replace(encoder, max_chunks=value)
        else:
            break
        log.info(
            "Shared text fills most of the %s that the encoder reads in %d rows: encoder.%s is raised to %d.",
            *(encoder.describe_length_limit(), boilerplate_count, name, value),
        )
        encoder = extended
        truncated = _tokenize_truncated_rows(encoder, distinct)
    group_sizes = Counter(tokens.tobytes() for tokens in truncated).values()
    if (identical_count := sum(size for size in group_sizes if size >= _MIN_GROUP_ROWS)) > tolerated_count:
        alternative = "raise encoder.max_chunks" if supports_chunks else "use a longer-context encoder"
        if encoder.max_tokens < limit:
            alternative = f"raise encoder.max_tokens (up to {limit})"
        raise UserError(
            f"{identical_count:,} of {len(distinct):,} different rows are identical for "
            f"{encoder.checkpoint.name}: they differ only outside the {encoder.describe_length_limit()} that "
            f"it reads. Remove the text that they share, such as a banner, or {alternative}."
        )
    if duplicate_count := sum(size for size in group_sizes if size > 1):
        log.warning(
            "%d different rows are identical to another row within the %s that the encoder reads.",
            *(duplicate_count, encoder.describe_length_limit()),
        )
    return encoder


def _tokenize_truncated_rows(encoder: Encoder, examples: Sequence[Example]) -> list[np.ndarray]:
    """Return the token ids that the encoder reads, for each row that it truncates."""
    # A token covers at least one byte, so shorter rows fit, with a margin for a prompt and special tokens.
    candidates = [
        example
        for example in examples
        if sum(len(text.encode(errors="replace")) for text in example.texts) > encoder.max_tokens // 2
    ]
    truncated = []
    for start in range(0, len(candidates), _BLOCK_ROWS):
        chunks = encoder.split_rows(candidates[start : start + _BLOCK_ROWS])
        rows = encoder.tokenize(chunks.examples)
        token_ids = np.split(rows.inputs["input_ids"], rows.offsets[chunks.offsets[1:]])
        indices = np.flatnonzero(chunks.find_truncated_rows(rows.truncated))
        truncated += [token_ids[index].copy() for index in indices]
    return truncated


def _count_boilerplate_rows(rows: Sequence[np.ndarray]) -> int:
    """Estimate how many rows consist mostly of n-grams that other rows have too, at any offset."""
    if not (sample := [tokens.tolist() for tokens in rows[:: len(rows) // _SAMPLE_ROWS + 1]]):
        return 0
    ngrams = [
        list(map(hash, zip(*(tokens[offset:] for offset in range(_NGRAM_TOKENS)), strict=False)))
        for tokens in sample
    ]
    row_counts = Counter(ngram for row in ngrams for ngram in set(row))
    boilerplate_count = sum(
        sum(row_counts[ngram] >= _MIN_GROUP_ROWS for ngram in row) > _MIN_BOILERPLATE_SHARE * len(row)
        for row in ngrams
    )
    return round(boilerplate_count * len(rows) / len(sample))
