"""Matching a prompt's answers in text and in token prefixes."""

import re
import unicodedata
from functools import cache, lru_cache
from typing import NamedTuple

from cotrain.lm.endpoint.lexicon import NEGATION_PREFIXES, NEGATION_WORDS, STOP_WORD, UNSPACED_SCRIPTS
from cotrain.types import UserError

_CHARACTER_VARIANTS = str.maketrans("−–‐‑‒➖˗’‘_。、\r\t", "-------'' .,\n ", "\u200b\ufeff\ufe0f\ue000")
_LEADING_MARKUP = re.compile(r"(?:[\s*`\"'“«「【({\[#>:•]|- )*")
_SEPARATOR = re.compile(r"(?<=\w)(?: ?[-/&] ?| and | )(?=\w)")
_STOP_WORD = re.compile(STOP_WORD)
_NUMBER = re.compile(r"[-+]?\d+(?:\.\d+)?")
# A character that continues a word. `\w` excludes combining marks, such as Devanagari's vowel signs.
_WORD_CHARACTER = rf"(?:[^\W{UNSPACED_SCRIPTS}]|[\u0300-\u036f\u0900-\u0963\u0980-\u0dff])"
_BOUNDARY = rf"(?:(?<!{_WORD_CHARACTER})|(?!{_WORD_CHARACTER}))"  # anywhere but between two word characters
_MIN_ABBREVIATION_LENGTH = 3


def normalize_text(text: str) -> str:
    """`text` in NFKC, case-folded, with one form of each dash, apostrophe and space."""
    folded = unicodedata.normalize("NFKC", text).casefold().replace("i\u0307", "i").replace("\\_", "_")
    return re.sub(" +", " ", folded.translate(_CHARACTER_VARIANTS))


def strip_markup(text: str) -> str:
    """`text` without leading quotes, brackets, bullets and Markdown, or surrounding whitespace."""
    return _LEADING_MARKUP.sub("", text, count=1).rstrip()


class Mention(NamedTuple):
    label: int
    start: int
    end: int


class Answers:
    """A prompt's answers. Methods take normalized text, and identify a class by its index."""

    def __init__(self, answers: tuple[str, ...]) -> None:
        self.names = [strip_markup(normalize_text(answer)).rstrip(".?!") for answer in answers]
        if len(set(self.names) - {""}) < len(answers):
            raise UserError(
                f"The answers {', '.join(answers)} differ only in case or punctuation, so a server's "
                "replies cannot distinguish them. Give the classes distinct words."
            )
        # A question mark that is part of an answer belongs to its mentions.
        self._suffixes = [("?",) if answer.endswith("?") else () for answer in answers]
        self.negative_labels: dict[int, int] = {}  # from "spam" to "not spam"
        self._spellings = self._list_spellings()
        self._labels_by_key = {_remove_separators(text): label for text, label in self._spellings.items()}
        patterns = map(_build_pattern, sorted(self._spellings, key=len, reverse=True))
        self._mention_pattern = re.compile(rf"{_BOUNDARY}(?:{'|'.join(patterns)}){_BOUNDARY}(?!\+|#)")
        self.numbers = [float(text) for text in self._spellings if _NUMBER.fullmatch(text)]
        self.match_prefix = lru_cache(maxsize=100_000)(self._match_prefix)  # tokens recur in every reply

    def find_mentions(self, text: str) -> list[Mention]:
        """Every occurrence of an answer in `text`. Among overlapping answers, the longest matches."""
        return [
            Mention(label, match.start(), match.end() + text.startswith(self._suffixes[label], match.end()))
            for match in self._mention_pattern.finditer(text)
            if (label := self._get_label(match[0])) is not None
        ]

    def match_abbreviation(self, text: str) -> int | None:
        """The only answer that starts with `text`, as "refund request" starts with "refund"."""
        labels = [label for label, name in enumerate(self.names) if name.startswith(text)]
        if len(labels) != 1 or len(text) < _MIN_ABBREVIATION_LENGTH or _STOP_WORD.fullmatch(text):
            return None
        # "spam" does not abbreviate "spam free", nor "card" "card not working".
        is_negated = re.search(r"\b(?:not?|non|free)\b|less\b", self.names[labels[0]][len(text) :])
        return None if is_negated else labels[0]

    def find_continuations(self, prefix: str) -> set[int]:
        """The answers that are longer than `prefix` and start with it. It may end in part of a character."""
        encoded = _encode_prefix(prefix)
        return {
            label for text, label in self._encoded_spellings if text.startswith(encoded) and text != encoded
        }

    def _match_prefix(self, prefix: str) -> tuple[int, ...]:
        """The answers that share the probability of a reply of which only `prefix` is known."""
        if prefix in self._spellings:
            return (self._spellings[prefix],)
        labels = self.find_continuations(prefix)
        if not labels:
            match = self._mention_pattern.match(prefix)
            label = self._get_label(match[0]) if match else None
            return () if label is None else (label,)
        if prefix in ("-", "+"):
            return tuple(labels)
        if _STOP_WORD.fullmatch(prefix):  # "not" is evidence for "not spam", but none for "notice"
            return () if prefix in ("a", "an", "the", "i") else tuple(self.find_continuations(prefix + " "))
        return tuple(labels) if len(_encode_prefix(prefix)) > 1 or prefix.isdecimal() else ()

    def _get_label(self, text: str) -> int | None:
        if text in self._spellings:
            return self._spellings[text]
        key = _remove_separators(text)
        if _NUMBER.fullmatch(key):
            key = re.sub(r"\.0+$", "", key)
        variants = key, key.removesuffix("s"), key + "s"
        return next((self._labels_by_key[text] for text in variants if text in self._labels_by_key), None)

    def _list_spellings(self) -> dict[str, int]:
        """Each name, and each other spelling that stands for exactly one name, with its class."""
        aliases: dict[str, set[int]] = {}
        for label, name in enumerate(self.names):
            for alias in (*self._list_negative_aliases(label), *_list_number_aliases(name)):
                aliases.setdefault(alias, set()).add(label)
        name_keys = {_remove_separators(name): label for label, name in enumerate(self.names)}
        spellings = {
            alias: label
            for alias, (label, *other_labels) in aliases.items()
            if not other_labels and name_keys.get(_remove_separators(alias), label) == label
        }
        spellings |= {name: label for label, name in enumerate(self.names)}
        self._encoded_spellings = [(_encode_prefix(text), label) for text, label in spellings.items()]
        return spellings

    def _list_negative_aliases(self, label: int) -> list[str]:
        """ "non spam", "no spam" and so on if the class is "not spam". Records it in `negative_labels`."""
        name = self.names[label]
        # With a third class, "not agree" need not mean "disagree".
        prefixes = NEGATION_WORDS + (NEGATION_PREFIXES if len(self.names) == 2 else ())
        for prefix in prefixes:
            base = name.removeprefix(prefix).lstrip(" -")
            if name.startswith(prefix) and base in self.names:
                self.negative_labels[self.names.index(base)] = label
                return [f"{negation} {base}" for negation in (prefix, "not", "non", "no")] + [
                    negation + base for negation in ("un", "ir", "in", "im") if base.isascii()
                ]
        if match := re.fullmatch(r"no[nt][ -](.+)", name):
            return [f"not {match[1]}", f"non {match[1]}"]
        return []


def _list_number_aliases(name: str) -> list[str]:
    """ "4" for "4 stars", "1" for "+1" and "+1" for "1"."""
    match = re.match(rf"({_NUMBER.pattern})(?: stars?| [-:=(].*|[:(].*)?$", name)
    if not match:
        return []
    number = match[1].removeprefix("+")
    return [number, f"+{number}"] if number[0] != "-" else [number]


def _remove_separators(text: str) -> str:
    return _SEPARATOR.sub("", text)


def _encode_prefix(text: str) -> bytes:
    return re.sub(r"(?<=\w)-", " ", text).encode(errors="surrogateescape")


def _build_pattern(spelling: str) -> str:
    """A pattern for `spelling` with any separator between its words, in the singular or the plural."""
    if _NUMBER.fullmatch(spelling):  # not part of a signed number, a decimal, a range or a percentage
        return rf"(?<![-+$])(?<!\d[.,]){re.escape(spelling)}(?:\.0+)?(?![.,-]\d| ?%)"
    if re.search(r"\d\W+\d", spelling):  # "1-2" is not "12"
        return re.escape(spelling)
    pattern = rf"(?:{_SEPARATOR.pattern})?".join(map(re.escape, _SEPARATOR.split(spelling)))
    if re.search(r"[a-z]{4}s$", spelling):
        return pattern + "?"
    if re.search(r"[a-z]{3}$", spelling) and not _STOP_WORD.fullmatch(spelling) and spelling != "new":
        return pattern + "s?"
    return pattern + r"(?!-(?!\w))" if len(spelling) == 1 else pattern  # "a" is not "a-"


compile_answers = cache(Answers)
