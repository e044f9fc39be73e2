"""The class that a reply's text states as its answer, in JSON or in prose."""

import json
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from cotrain.lm.endpoint import lexicon
from cotrain.lm.endpoint.answers import Answers, Mention, normalize_text, strip_markup
from cotrain.lm.endpoint.prose import find_opening_answer, find_prose_answer
from cotrain.lm.endpoint.reasoning import mask_reasoning

# Not `json.loads`: a value's offset is needed, and the object may be truncated or have Python's quotes.
_OBJECT_START = re.compile(r"""\{\s*["']""")
_JSON_TOKEN = re.compile(
    r"""(?P<string>"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')(?P<colon>\s*:)?|(?P<unterminated>["'].*)"""
    r"|(?P<bracket>[{}\[\]])|(?P<scalar>[-+.\w]+)(?=\s*[,}\]])",
    re.DOTALL,
)
_KEY_QUALIFIER = r"(?:(?:predicted|correct|best|chosen|selected|assigned|primary|main|ticket|text) ?)?"
_ANSWER_KEYS = [  # in order of precedence
    re.compile(rf"final ?(?:answer|label|class|category|classification|{lexicon.SECONDARY_KEY})?"),
    re.compile(rf"{_KEY_QUALIFIER}(?:label|answer|class|category|{lexicon.PRIMARY_KEY})"),
    re.compile(
        rf"{_KEY_QUALIFIER}(?:{lexicon.PRIMARY_KEY}|{lexicon.SECONDARY_KEY}|labels|categories)(?: name)?"
    ),
]
_NON_ANSWER_KEY = re.compile(f"{lexicon.NON_ANSWER_KEY}|{lexicon.NEGATOR}|{lexicon.HEDGE}")
_APPLICABILITY_KEY = re.compile(
    r"(?:is )?(?:applies|applicable|match|matches|correct|present|detected|value)"
)
_SYNONYMS = {"true": "yes", "false": "no", "yes": "true", "no": "false"} | {
    word: str(number) for number, word in enumerate(lexicon.NUMBER_WORDS)
}


class Statement(NamedTuple):
    label: int
    preceding_text: str | None  # normalized; None if the reply does not spell the answer


class _Field(NamedTuple):
    keys: tuple[str, ...]  # of the enclosing objects, outermost first; "" for an array
    value: str
    start: int

    @property
    def key(self) -> str:
        return next(filter(None, reversed(self.keys)), "")


@lru_cache(maxsize=10_000)
def find_statement(text: str, is_truncated: bool, answers: Answers) -> Statement | None:
    """The class that `text` states as its answer, or None unless there is exactly one."""
    normalized = normalize_text(text)
    mention = _find_answer(mask_reasoning(normalized), is_truncated, answers)
    if mention is None:
        return None
    return Statement(mention.label, normalized[: mention.start] if mention.end > mention.start else None)


def _find_answer(text: str, is_truncated: bool, answers: Answers) -> Mention | None:
    if object_start := _OBJECT_START.search(text):
        return _find_json_answer(text, object_start.start(), is_truncated, answers)
    return find_opening_answer(text, answers) if is_truncated else _parse_value(text, answers)


def _parse_value(text: str, answers: Answers) -> Mention | None:
    value = strip_markup(text)
    start = len(text.rstrip()) - len(value)
    value = value.rstrip(" .!*`\"'")
    if value in answers.names and not (f"-{value}" in answers.names and "-" in text[:start]):
        label: int | None = answers.names.index(value)
    elif answers.find_mentions(text):
        return None if value in answers.names else find_prose_answer(text, answers)
    elif _SYNONYMS.get(value) in answers.names and (len(answers.names) == 2 or value in lexicon.NUMBER_WORDS):
        return Mention(answers.names.index(_SYNONYMS[value]), start, start)
    else:
        label = answers.match_abbreviation(value)
    return None if label is None else Mention(label, start, start + len(value))


def _find_json_answer(text: str, start: int, is_truncated: bool, answers: Answers) -> Mention | None:
    fields, end = _scan_fields(text, start)
    if is_truncated:
        # Text before the object may be reasoning, and a nested or secondary key may precede the answer.
        if re.sub(r"```\w*", "", text[:start]).strip():
            return None
        fields = [field for field in fields if len(field.keys) == 1]
    mentions = list(_list_field_answers(fields, _ANSWER_KEYS[:2] if is_truncated else None, answers))
    if not is_truncated:
        remainder = "\n" * end + text[end:]
        if "final answer" in remainder:
            return _find_answer(remainder, False, answers)
        if _OBJECT_START.search(remainder):
            mentions.append(_find_answer(remainder, False, answers))
        elif conclusion := find_prose_answer(text[:start] + remainder[start:], answers):
            mentions.append(conclusion)
    labels = {mention and mention.label for mention in mentions}
    return mentions[0] if len(labels) == 1 else None


def _list_field_answers(
    fields: list[_Field], required_keys: list[re.Pattern[str]] | None, answers: Answers
) -> Iterator[Mention | None]:
    """The class in each field that holds the answer, or None where such a field holds no class."""
    fields = [field for field in fields if not any(map(_NON_ANSWER_KEY.search, field.keys[:-1]))]
    if any(field.value == "false" and _APPLICABILITY_KEY.fullmatch(field.key) for field in fields):
        yield None
    for pattern in required_keys or _ANSWER_KEYS:
        if selected := [field for field in fields if pattern.fullmatch(field.key)]:
            depth = min(len(field.keys) for field in selected)
            yield from (_parse_field(field, answers) for field in selected if len(field.keys) == depth)
            return
    for field in [] if required_keys else fields:
        flag = _parse_value(field.key.removeprefix("is "), answers)  # {"is_spam": false}
        if flag and field.value in ("true", "yes"):
            yield Mention(flag.label, 0, 0)
        elif flag and field.value in ("false", "no") and flag.label in answers.negative_labels:
            yield Mention(answers.negative_labels[flag.label], 0, 0)
        elif not _NON_ANSWER_KEY.search(field.key) and (mention := _parse_field(field, answers)):
            yield mention


def _parse_field(field: _Field, answers: Answers) -> Mention | None:
    value = field.value
    if "\\" in value:
        value = normalize_text(re.sub(r"(?:\\u[0-9a-f]{4}|\\[nt/\"])+", _decode_escapes, value))
    mention = _parse_value(value, answers)
    if mention is None:
        return None
    start = field.start + mention.start
    return Mention(mention.label, start, field.start + mention.end if value == field.value else start)


def _decode_escapes(match: re.Match[str]) -> str:
    return str(json.loads(f'"{match[0]}"'))


def _scan_fields(text: str, start: int) -> tuple[list[_Field], int]:
    """The complete scalar values of the object at offset `start`, and the offset of its end."""
    fields: list[_Field] = []
    keys: list[str] = []
    for token in _JSON_TOKEN.finditer(text, start):
        if token["bracket"] in ("{", "["):
            keys.append("")
        elif token["bracket"]:
            keys.pop()
            if not keys:
                return fields, token.end()
        elif token["colon"]:
            keys[-1] = token["string"][1:-1]
        elif token["string"]:
            fields.append(_Field(tuple(keys), token["string"][1:-1], token.start() + 1))
        elif token["scalar"]:
            fields.append(_Field(tuple(keys), token["scalar"], token.start()))
    return fields, len(text)
