"""Scoring any number of rows in bounded memory."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from cotrain.types import Example, Predictions


class Block(NamedTuple):
    examples: list[Example]  # distinct
    row_indices: list[int]  # every input row that has the text of one of `examples`
    example_indices: np.ndarray  # for each of those rows, its index in `examples`


def predict_in_blocks(
    predict: Callable[[Sequence[Example]], Predictions],
    examples: Sequence[Example],
    class_count: int,
    block_size: int,
    advance: Callable[[int], None],
) -> Predictions:
    """Score each distinct row once, in blocks of rows of similar length. An empty row abstains."""
    probs = np.zeros((len(examples), class_count), dtype=np.float32)
    for block in split_distinct_rows(examples, block_size):
        probs[block.row_indices] = predict(block.examples).probs[block.example_indices]
        advance(len(block.row_indices))
    return Predictions(probs)


def split_distinct_rows(examples: Sequence[Example], block_size: int) -> Iterator[Block]:
    """Yield the distinct non-empty `examples`, longest first, `block_size` at a time."""
    indices_by_text: dict[tuple[str, ...], list[int]] = {}
    for index, example in enumerate(examples):
        if not example.is_empty:
            indices_by_text.setdefault(example.texts, []).append(index)
    texts_by_length = sorted(indices_by_text, key=lambda texts: -sum(map(len, texts)))
    for start in range(0, len(texts_by_length), block_size):
        groups = [indices_by_text[texts] for texts in texts_by_length[start : start + block_size]]
        yield Block(
            [examples[group[0]] for group in groups],
            [index for group in groups for index in group],
            np.repeat(np.arange(len(groups)), [len(group) for group in groups]),
        )
