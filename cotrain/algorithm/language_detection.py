"""Detecting text that an English encoder represents poorly."""

import itertools
import unicodedata
from collections.abc import Sequence

import numpy as np
from tokenizers import Tokenizer

_SAMPLE_ROWS = 500
_PREFIX_CHARACTERS = 300
_MIN_WORD_LENGTH = 4  # shorter strings of Latin letters are often tokens by chance
_MAX_FRAGMENTED_SHARE = 0.4


def needs_multilingual_encoder(texts: Sequence[str], tokenizer: Tokenizer) -> bool:
    """Return whether an English WordPiece `tokenizer` lacks too many of the words in `texts`."""
    return compute_fragmented_share(texts, tokenizer) > _MAX_FRAGMENTED_SHARE


def compute_fragmented_share(texts: Sequence[str], tokenizer: Tokenizer) -> float:
    """Return the share of words that are split or unknown, averaged over a sample of the rows."""
    sample = texts[:: len(texts) // _SAMPLE_ROWS + 1]
    rows = [words for text in sample if (words := _extract_words(text[:_PREFIX_CHARACTERS]))]
    if not rows:
        return 0.0
    vocabulary = sorted({word for row in rows for word in row})
    encodings = tokenizer.encode_batch(vocabulary, add_special_tokens=False)
    is_fragmented = {
        word: sum(encoding.attention_mask) != 1 or encoding.tokens[0] == tokenizer.model.unk_token
        for word, encoding in zip(vocabulary, encodings, strict=True)
    }
    return float(np.mean([np.mean([is_fragmented[word] for word in row]) for row in rows]))


def _extract_words(text: str) -> set[str]:
    """A word is a run of letters and combining marks, which is a whole phrase in an unspaced script."""
    runs = itertools.groupby(text.lower(), key=lambda character: unicodedata.category(character)[0] in "LM")
    words = ("".join(characters) for is_word, characters in runs if is_word)
    return {word for word in words if len(word) >= _MIN_WORD_LENGTH or not word.isascii()}
