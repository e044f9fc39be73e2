"""Checking that a tokenizer can represent the user's text."""

from collections.abc import Sequence
from typing import Any

from cotrain.types import UserError

CHARACTERS_PER_TOKEN = 32  # an upper bound, by which long text is truncated before tokenization

_MAX_UNKNOWN_FRACTION = 0.3
_SAMPLE_ROW_COUNT = 500
_SAMPLE_CHARACTER_COUNT = 1000


def count_unknown_characters(tokenizer: Any, texts: Sequence[str]) -> list[float]:
    """Return, for each text, how many of its characters `tokenizer` maps to its unknown token.

    Characters are counted because one unknown token can replace a whole sentence. Python tokenizers
    give no offsets, so each word's length is weighted by its fraction of unknown tokens.
    """
    unknown_id = tokenizer.unk_token_id
    if unknown_id is None or not texts:
        return [0] * len(texts)
    options = {"add_special_tokens": False, "verbose": False}
    if tokenizer.is_fast:
        encoded = tokenizer(list(texts), return_offsets_mapping=True, **options)
        return [
            sum(end - start for token, (start, end) in zip(ids, spans, strict=True) if token == unknown_id)
            for ids, spans in zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)
        ]
    counts = {}
    for word in {word for text in texts for word in text.split()}:
        ids = tokenizer.encode(word, **options)
        counts[word] = len(word) * ids.count(unknown_id) / max(1, len(ids))
    return [sum(counts[word] for word in text.split()) for text in texts]


def require_readable(tokenizer: Any, texts: Sequence[str], name: str, alternative: str) -> None:
    """Raise UserError, suggesting `alternative`, if the model `name` cannot tokenize `texts`."""
    sample = [text[:_SAMPLE_CHARACTER_COUNT] for text in texts[:: max(1, len(texts) // _SAMPLE_ROW_COUNT)]]
    character_count = sum(len("".join(text.split())) for text in sample)
    unknown_fraction = sum(count_unknown_characters(tokenizer, sample)) / max(1, character_count)
    if unknown_fraction > _MAX_UNKNOWN_FRACTION:
        raise UserError(
            f"{name} cannot read this text: its tokenizer does not know {min(unknown_fraction, 1):.0%} "
            f"of the characters. Use a multilingual model, such as {alternative}."
        )
