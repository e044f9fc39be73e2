"""A reply's prose with each mention of a class replaced by a placeholder, and without markup."""

import re

from cotrain.lm.endpoint import lexicon
from cotrain.lm.endpoint.answers import Answers, Mention
from cotrain.lm.endpoint.lexicon import CLASS

_MIN_SCALE_MAXIMUM = 3
_OPTION_LETTER = re.compile(r"(?m)^[ *]*\(?[a-z]\)(?= )")
_LIST_MARKER = re.compile(r"(?m)^[ *#]*(?:step )?\d+[.):](?=[ *]+\S)")
_STRIKETHROUGH = re.compile(r"~~.*?~~")
_SCALE_LEGEND = r"\(?(?:on a )?(?:scale (?:of|from) |(?<=\())-?\d+(?: to |-)\+?\d+\)?|-?\d+ ?(?:=|being) ?\w+"
_STOP_WORD = re.compile(lexicon.STOP_WORD)
_PRIMARY_KEY = re.compile(lexicon.PRIMARY_KEY)
# After one of these words, a number or a stop word can still be a class.
_CLASS_SUCCESSOR = re.compile(
    r"[ -](?:because|since|is|or|and|but|as|fits|category|class|it|this|the|stars?|points?|sterne?)\b"
)
_NUMBER_SUCCESSOR = re.compile(r" (?:to|on|for|due|given|based|seems|would|étoiles?|estrellas?)\b")
_REPLACEMENTS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (rf"<({lexicon.PRIMARY_KEY}|{lexicon.SECONDARY_KEY})>", r"\n\1: "),
        (r"\\boxed", "\nfinal answer: "),
        (r"\.\.\.", ". "),
        (rf"[¬≠☐]|!=|\[ \]|(?<!\S)[!~](?={CLASS})", " not "),  # operators and empty checkboxes
        (r"\[x\]", ""),
        (r"(\bnot|\bnon-?|n't)[ *]*\n\s*", r"\1 "),  # a line break does not end a negation
        (r" \| (?=\w+:)", "\n"),
        (r"```(?:[a-z]+\n)?|</?[|\w ▁/]+>|\\[a-z]*", ""),  # code fences, tags, special tokens and LaTeX
        (rf"[^\w\s{CLASS}.,:;!?()'/|&+=%→>—❌✗\u0300-\u0eff-]", ""),
        (lexicon.AFFIRMATIVE_IDIOM, ""),
        (r"(?<!\w)'|'(?!\w)(?<![cdl]')|(?<![-=])>|(?m:^[ |-]+|[ |]+$)", ""),  # quotes, bullets and tables
        (rf"\( *{CLASS} *\)", CLASS),
        (" +", " "),
    )
]


def mask_mentions(text: str, answers: Answers) -> tuple[list[Mention], str]:
    """The mentions in normalized `text` that can be answers, and the text with one `CLASS` for each."""
    for start, end in _find_ignored_spans(text, answers):
        text = text[:start] + " " * (end - start) + text[end:]
    mentions = [mention for mention in answers.find_mentions(text) if not _is_ordinary_word(text, mention)]
    offsets = [0, *(offset for mention in mentions for offset in (mention.start, mention.end)), len(text)]
    masked = CLASS.join(text[start:end] for start, end in zip(offsets[::2], offsets[1::2], strict=True))
    for pattern, replacement in _REPLACEMENTS:
        masked = pattern.sub(replacement, masked)
    return mentions, masked


def _find_ignored_spans(text: str, answers: Answers) -> list[tuple[int, int]]:
    """Struck-out text, list markers, and the numbers that describe a scale: the "5" of "4 out of 5"."""
    matches = list(_LIST_MARKER.finditer(text))
    if answers.numbers:
        max_number = max(answers.numbers)
        number_words = (word for number, word in enumerate(lexicon.NUMBER_WORDS) if number == max_number)
        maximum = "|".join([f"{max_number:g}", *number_words])
        # "4/5" is a fraction only on a rating scale; "0/1" and "-1/1" list alternatives.
        slash = " ?/ ?|" if min(answers.numbers) >= 0 and max_number >= _MIN_SCALE_MAXIMUM else ""
        denominator = rf"(?:{slash} (?:out of|of|von|sur|de|su|из) )(?:{maximum})\b(?: stars)?"
        scale = re.finditer(rf"(?<=\d)(?: stars?)?\**{denominator}|{_SCALE_LEGEND}", text)
        matches = [*(matches if len(matches) > 1 else []), *scale]  # a single "4. …" is an answer
    matches += (match for match in _OPTION_LETTER.finditer(text) if not answers.find_mentions(match[0]))
    return [match.span() for match in (*matches, *_STRIKETHROUGH.finditer(text))]


def _is_ordinary_word(text: str, mention: Mention) -> bool:
    """Whether the name of a class is used as an ordinary word: "no idea", "3 days", "answer: …"."""
    name, following = text[mention.start : mention.end], text[mention.end : mention.end + 20]
    if _PRIMARY_KEY.fullmatch(name) and re.match(r"\**:| is\b", following):
        return True
    if not re.match(r"[ '-][a-z]", following) or _CLASS_SUCCESSOR.match(following):
        return False
    return not _NUMBER_SUCCESSOR.match(following) if name.isdecimal() else bool(_STOP_WORD.fullmatch(name))
