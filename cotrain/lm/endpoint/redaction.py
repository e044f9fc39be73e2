"""Removes secrets and row text from a server's error messages, which often echo the request."""

import html
import re
from collections.abc import Iterable, Iterator, Sequence
from urllib.parse import unquote

_WORD = re.compile(r"[^\W_]+|[^\x00-\x7f\s]")  # a non-ASCII symbol, such as an emoji, counts as a word
_ESCAPE = re.compile(r"\\+(?:u([0-9a-fA-F]{4})|x([0-9a-fA-F]{2})|U000([0-9a-fA-F]{5})|[nrt])")
_MIN_PRIVATE_WORD_LENGTH = 4


def mask_secrets(message: str, secrets: Iterable[str]) -> str:
    """Servers echo a key whole, or with asterisks for its middle."""
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        # A short key, such as "x", is a placeholder that also occurs inside ordinary words.
        pattern = re.escape(secret) if len(secret) >= 8 else rf"(?<!\w){re.escape(secret)}(?!\w)"
        message = re.sub(pattern, "[key]", message)
    return re.sub(r"(?<![\w-])[\w-]+\*{3,}[\w-]*", "[key]", message)


def mask_quotations(message: str, prompt: str) -> str:
    """Mask each run of three or more words from `prompt`. The server's own wording remains."""
    message = _decode_escapes(message)
    return _mask_words(message, set(_find_shared_runs(_split_words(message), _split_words(prompt), 3)))


def mask_prompt_text(message: str, prompt: str) -> str:
    """Mask all that may come from `prompt`: shared word pairs, and longer words or their prefixes."""
    message = _decode_escapes(message)
    words, prompt_words = _split_words(message), _split_words(prompt)
    joined_prompt = " " + " ".join(prompt_words)

    def is_private(word: str) -> bool:
        if word.isascii():
            return len(word) >= _MIN_PRIVATE_WORD_LENGTH and f" {word}" in joined_prompt
        # Scripts without spaces have no word boundaries.
        return any(word[start : start + 3] in joined_prompt for start in range(max(len(word) - 2, 1)))

    indices = {index for index, word in enumerate(words) if is_private(word)}
    return _mask_words(message, indices.union(_find_shared_runs(words, prompt_words, 2)))


def _decode_escapes(message: str) -> str:
    def decode_escape(match: re.Match[str]) -> str:
        return chr(int(match[match.lastindex], 16)) if match.lastindex else " "

    text = _ESCAPE.sub(decode_escape, html.unescape(unquote(message)))
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # joins surrogate pairs


def _split_words(text: str) -> list[str]:
    return [word.casefold() for word in _WORD.findall(text)]


def _find_shared_runs(words: Sequence[str], prompt_words: Sequence[str], length: int) -> Iterator[int]:
    """The indices of `words` inside a run of `length` words that `prompt_words` also contains."""
    runs = {tuple(prompt_words[start : start + length]) for start in range(len(prompt_words) - length + 1)}
    for start in range(len(words)):
        if tuple(words[start : start + length]) in runs:
            yield from range(start, start + length)


def _mask_words(message: str, indices: set[int]) -> str:
    parts, offset = [], 0
    for index, match in enumerate(_WORD.finditer(message)):
        if index in indices:
            if index - 1 not in indices:
                parts += [message[offset : match.start()], "[…]"]
            offset = match.end()
    return "".join([*parts, message[offset:]])
