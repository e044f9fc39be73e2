"""Reading a long row as several chunks, whose embeddings are averaged."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer

from cotrain.runtime.checkpoints import CHARACTERS_PER_TOKEN
from cotrain.types import Example, UserError
from cotrain.views.encoder.tokenization import RowTokenizer, to_text_input

_RESERVED_TOKENS = 8  # for special tokens, and for a split word that is tokenized differently


@dataclass(frozen=True)
class Chunks:
    examples: Sequence[Example]  # each row's chunks are consecutive
    counts: np.ndarray  # (rows,)
    incomplete: np.ndarray  # (rows,), true where the chunks omit part of the row

    @cached_property
    def offsets(self) -> np.ndarray:
        return self.counts.cumsum() - self.counts

    def find_truncated_rows(self, truncated_chunks: np.ndarray) -> np.ndarray:
        """Return a boolean per row, from a boolean per chunk."""
        return self.incomplete | np.logical_or.reduceat(truncated_chunks, self.offsets)


def average_chunks(values: torch.Tensor, counts: np.ndarray) -> torch.Tensor:
    """Reduce (chunks, d) to (rows, d), where row i has the next `counts[i]` chunks."""
    if len(values) == len(counts):
        return values
    row_indices = torch.from_numpy(np.repeat(np.arange(len(counts)), counts)).to(values.device)
    sums = values.new_zeros(len(counts), values.shape[1]).index_add(0, row_indices, values)
    return sums / torch.from_numpy(counts).to(values.device)[:, None]


def compute_chunk_tokens(row_tokenizer: RowTokenizer) -> int:
    """Return the number of text tokens in a chunk."""
    if row_tokenizer.untruncated_backend is None:
        raise UserError("The encoder's Python tokenizer gives no token offsets. Set encoder.max_chunks=1.")
    prompt = row_tokenizer.untruncated_backend.encode(row_tokenizer.prompt, add_special_tokens=False)
    return max(row_tokenizer.max_tokens - len(prompt) - _RESERVED_TOKENS, row_tokenizer.max_tokens // 2)


def split_rows(examples: Sequence[Example], row_tokenizer: RowTokenizer, max_chunks: int) -> Chunks:
    counts, incomplete = np.ones(len(examples), dtype=np.int64), np.zeros(len(examples), dtype=bool)
    if max_chunks == 1:
        return Chunks(examples, counts, incomplete)
    chunk_tokens, chunk_examples = compute_chunk_tokens(row_tokenizer), []
    backend = row_tokenizer.untruncated_backend
    assert backend is not None  # compute_chunk_tokens has checked it
    half = max_chunks * chunk_tokens * CHARACTERS_PER_TOKEN // 2  # characters beyond it are not tokenized
    for index, example in enumerate(examples):
        if sum(len(text.encode(errors="replace")) + 1 for text in example.texts) <= chunk_tokens:
            chunk_examples.append(example)  # a token covers at least one byte
            continue
        texts = tuple(text if len(text) <= 2 * half else text[:half] + text[-half:] for text in example.texts)
        chunks, is_incomplete = split_text(to_text_input(texts), backend, chunk_tokens, max_chunks)
        counts[index], incomplete[index] = len(chunks), is_incomplete or texts != example.texts
        for chunk in chunks:
            fields = (chunk,) if isinstance(chunk, str) else chunk
            chunk_examples.append(Example(example.id, dict(zip(example.fields, fields, strict=False))))
    return Chunks(chunk_examples, counts, incomplete)


# The model card contains this function's source, so it uses only `Any`, `pairwise` and `Tokenizer`.
def split_text(text: Any, tokenizer: Tokenizer, chunk_tokens: int, max_chunks: int) -> tuple[list[Any], bool]:
    """Split a string, or a pair's longer string. Return the chunks, and whether the middle is omitted."""
    fields = [text] if isinstance(text, str) else list(text)
    offsets = [tokenizer.encode(field, add_special_tokens=False).offsets for field in fields]
    if (token_count := sum(map(len, offsets))) <= chunk_tokens:
        return [text], False
    spans = max(offsets, key=len)
    field_index, size = offsets.index(spans), max(chunk_tokens - token_count + len(spans), chunk_tokens // 2)
    if is_incomplete := len(spans) > size * max_chunks:
        spans = spans[: size * (max_chunks - max_chunks // 2)] + spans[-size * (max_chunks // 2) :]
    chunk_count, chunks = -(-len(spans) // size), []
    for start, stop in pairwise(len(spans) * index // chunk_count for index in range(chunk_count + 1)):
        chunk = fields[field_index][spans[start][0] : spans[stop - 1][1]]
        pair = (*fields[:field_index], chunk, *fields[field_index + 1 :])
        chunks.append(chunk if isinstance(text, str) else pair)
    return chunks, is_incomplete
