"""Each answer's probability, from the top tokens at the positions where a reply states its answer."""

import math
import re
from bisect import bisect_right
from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from cotrain.lm.endpoint.answers import Answers, normalize_text, strip_markup
from cotrain.lm.endpoint.completion import Completion, Position
from cotrain.lm.endpoint.reasoning import mask_reasoning

_ESCAPED_BYTES = re.compile(rb"\\x([0-9a-fA-F]{2})|<0x([0-9a-fA-F]{2})>")
_WHITESPACE_MARKERS = str.maketrans("ĠĊ▁", " \n ")  # some servers return their tokenizer's raw tokens
_SPECIAL_TOKENS = re.compile(r"(?:<[^<>]*>)*")


class AnswerMass(NamedTuple):
    mass: np.ndarray  # the probability of each answer
    related: dict[str, float]  # the tokens at the first position that identify no single answer


def find_answer_positions(completion: Completion, preceding_text: str) -> list[Position]:
    """The positions from the token that follows `preceding_text`, or from the markup before that token.

    Empty if the tokens do not spell the completion's text, as when a server drops partial characters.
    """
    positions = completion["positions"]
    tokens = [_encode_token(position["token"]) for position in positions]

    def decode_tokens(token_count: int) -> str:
        return _remove_whitespace(normalize_text(b"".join(tokens[:token_count]).decode(errors="replace")))

    generated, text = decode_tokens(len(tokens)), _remove_whitespace(normalize_text(completion["text"]))
    text_offset = generated.rfind(text)  # the tokens may include reasoning that the text excludes
    if text_offset < 0 or not _SPECIAL_TOKENS.fullmatch(generated[text_offset + len(text) :]):
        if completion["thought"] or not text.startswith(generated):
            return []
        text_offset = 0
    if not text_offset and not strip_markup(preceding_text):
        return positions
    offset = text_offset + len(_remove_whitespace(preceding_text))
    return positions[bisect_right(range(len(tokens)), offset, key=lambda i: len(decode_tokens(i + 1))) :]


def is_first_token_content(completion: Completion) -> bool:
    """Whether the first generated token belongs to the reply's content, rather than to reasoning."""
    return not completion["thought"] and mask_reasoning(completion["text"]) == completion["text"]


def compute_answer_mass(positions: list[Position], answers: Answers, stated_label: int | None) -> AnswerMass:
    """Follow the generated tokens until they identify `stated_label`, crediting each alternative token.

    A generated token that leaves the answer open, such as "**" or the "card" of "card lost" and "card found",
    passes its probability on to the next position. Without a `stated_label`, only the first position is read.
    """
    mass = np.zeros(len(answers.names))
    related: defaultdict[str, float] = defaultdict(float)
    prefix, path_probability = b"", 1.0
    for index, position in enumerate(positions):
        generated_probability = credited_probability = 0.0
        for token, logprob in position["top"]:
            probability = math.exp(min(logprob, 0))
            if token == position["token"] and stated_label is not None:
                generated_probability += probability
                continue
            labels = answers.match_prefix(_decode_prefix(prefix + _encode_token(token)))
            for label in labels:
                mass[label] += path_probability * probability / len(labels)
            credited_probability += probability if labels else 0
            if index == 0 and len(labels) != 1:
                related[token] += probability
        if stated_label is None:
            return AnswerMass(mass, dict(related))
        if (
            text := _decode_prefix(prefix)
        ) in answers.names:  # any token that continues no answer ends this one
            remainder = max(0, 1 - generated_probability - credited_probability)
            mass[answers.names.index(text)] += path_probability * remainder
        prefix += _encode_token(position["token"])
        path_probability *= generated_probability
        text = _decode_prefix(prefix)
        continuations = answers.find_continuations(text)
        is_identified = continuations == {stated_label} and answers.match_prefix(text) == (stated_label,)
        if is_identified or not (continuations or text == "-"):  # "-" may be a bullet
            break
    if not path_probability:  # the server omitted the log-probability of a generated token
        return AnswerMass(np.zeros_like(mass), {})
    if positions and stated_label is not None:
        mass[stated_label] += path_probability
    return AnswerMass(mass, dict(related))


@lru_cache(maxsize=100_000)
def _encode_token(token: str) -> bytes:
    r"""The bytes of a token, which may be part of a character: "bytes:\xe5\xb7", "\xe5\xb7" or "<0xE5>"."""
    encoded = token.removeprefix("bytes:").translate(_WHITESPACE_MARKERS).encode(errors="replace")
    return _ESCAPED_BYTES.sub(lambda match: bytes.fromhex((match[1] or match[2]).decode()), encoded)


@lru_cache(maxsize=100_000)
def _decode_prefix(prefix: bytes) -> str:
    return strip_markup(normalize_text(prefix.decode(errors="surrogateescape")))


def _remove_whitespace(text: str) -> str:
    return "".join(text.split())
