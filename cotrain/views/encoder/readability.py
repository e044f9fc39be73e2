"""Finding rows whose text a tokenizer cannot represent."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
from tokenizers import Tokenizer

from cotrain.types import Example
from cotrain.views.encoder.tokenization import RowTokenizer

_MAX_UNKNOWN_SHARE = 0.5  # of a readable row's characters
_MAX_FRAGMENTED_SHARE = 0.25  # of a readable row's letters
_MIN_FRAGMENTED_POOL_SHARE = 0.02  # of the pool's rows, for the classifier to have learned such text
_PREFIX_CHARACTERS = 1000
_SAMPLE_ROWS = 2048


def find_unknown_rows(tokenizer: RowTokenizer, examples: Sequence[Example]) -> np.ndarray:
    """Return a boolean per row: most of its characters become the unknown token."""

    def check_texts(texts: Sequence[str]) -> list[bool]:
        return [
            unknown_count > _MAX_UNKNOWN_SHARE * len("".join(text.split()))
            for text, unknown_count in zip(texts, tokenizer.count_unknown_characters(texts), strict=True)
        ]

    return _check_non_ascii_rows(examples, check_texts)


def find_fragmented_rows(tokenizer: RowTokenizer, examples: Sequence[Example]) -> np.ndarray:
    """Return a boolean per row: many of its letters are split into bytes.

    A byte-level vocabulary has no unknown token, and splits the letters of an unfamiliar script instead.
    """

    def check_texts(texts: Sequence[str]) -> list[bool]:
        backend = tokenizer.untruncated_backend
        if backend is None or not _is_byte_level(backend):
            return [False] * len(texts)
        encodings = backend.encode_batch(texts, add_special_tokens=False)
        return [_is_fragmented(text, row.offsets) for text, row in zip(texts, encodings, strict=True)]

    return _check_non_ascii_rows(examples, check_texts)


def has_fragmented_rows(tokenizer: RowTokenizer, pool: Sequence[Example]) -> bool:
    """Return whether enough of `pool` is split into bytes for a classifier to learn from such text."""
    sample = pool[:: len(pool) // _SAMPLE_ROWS + 1]
    return bool(find_fragmented_rows(tokenizer, sample).sum() > _MIN_FRAGMENTED_POOL_SHARE * len(sample))


def _check_non_ascii_rows(
    examples: Sequence[Example], check_texts: Callable[[Sequence[str]], list[bool]]
) -> np.ndarray:
    """Skip ASCII rows, which every vocabulary covers, to avoid tokenizing most input twice."""
    texts = [" ".join(example.texts)[:_PREFIX_CHARACTERS] for example in examples]
    results = np.zeros(len(texts), dtype=bool)
    if indices := [index for index, text in enumerate(texts) if not text.isascii()]:
        results[indices] = check_texts([texts[index] for index in indices])
    return results


def _is_byte_level(backend: Tokenizer) -> bool:
    return "ByteLevel" in repr(backend.pre_tokenizer) or getattr(backend.model, "byte_fallback", False)


def _is_fragmented(text: str, offsets: Sequence[tuple[int, int]]) -> bool:
    """Tokens that hold bytes of the same character have overlapping offsets."""
    split_indices = {start for (_, end), (start, _) in pairwise(offsets) if start < end}
    split_count = sum(text[index].isalpha() and not text[index].isascii() for index in split_indices)
    # A prefix space shares the offsets of the first character, so one split letter is no evidence.
    return split_count > max(1, _MAX_FRAGMENTED_SHARE * sum(map(str.isalpha, text)))
