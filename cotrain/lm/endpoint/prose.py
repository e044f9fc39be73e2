"""The class that a reply in prose states as its answer."""

import re
from itertools import pairwise
from typing import NamedTuple

from cotrain.lm.endpoint import lexicon
from cotrain.lm.endpoint.answers import Answers, Mention
from cotrain.lm.endpoint.lexicon import CLASS, join_words
from cotrain.lm.endpoint.masking import mask_mentions
from cotrain.lm.endpoint.ranking import HEAD_NOUNS, Context, Rank, is_negated_once, rank_mention

_MIN_TRAILING_WORDS = 5  # after the answer in a truncated reply, to show that no correction follows

_COORDINATION = re.compile(
    rf"{HEAD_NOUNS}(?:[ ,/|&+(-]|{lexicon.COORDINATOR}|{lexicon.HEDGE}|{lexicon.MODIFIER})*+"
    rf"|[.\s]+(?:or|and)(?: {lexicon.HEDGE})? "
)
_CONTRAST = re.compile(lexicon.CONTRAST)
_CORRECTION = re.compile(rf"(?:^|[.!?\n—,]| -)[ *(]*(?:(?:but|no|oh|hmm+),? )*({lexicon.CORRECTION})")
_DELIBERATION = re.compile(
    rf"\?|{lexicon.CORRECTION}|{join_words('but however or no(?=,) hmm+ wait let maybe perhaps')}"
)
_OPENING = re.compile(rf"(?:(?:the )?{lexicon.PRIMARY_KEY}(?: is:?| ?:))?")
_NEXT_EXAMPLE = re.compile(r"\n(?:text|question|review|sentence|message|input|ticket|q):")


class _Candidate(NamedTuple):
    mention: Mention
    rank: Rank
    context: Context


def find_prose_answer(text: str, answers: Answers) -> Mention | None:
    """The mention that the complete, normalized `text` gives as its answer, if exactly one class is given."""
    text = _remove_next_example(text, answers)
    candidates = _rank_mentions(text, answers)
    for correction in _CORRECTION.finditer(text):
        remaining = [item for item in candidates if item.mention.start >= correction.end()]
        if remaining or correction[1] not in ("actually", "sorry"):
            candidates = remaining
    best_rank = max((candidate.rank for candidate in candidates), default=Rank.NONE)
    best = [candidate for candidate in candidates if candidate.rank == best_rank]
    if best_rank <= Rank.MENTION or len({candidate.mention.label for candidate in best}) > 1:
        return None
    later = [candidate for candidate in candidates if candidate.mention.start > best[-1].mention.start]
    return None if any(_is_contradiction(candidate, best[-1]) for candidate in later) else best[0].mention


def find_opening_answer(text: str, answers: Answers) -> Mention | None:
    """The answer of a truncated `text`: its first sentence declares it, and only an explanation follows."""
    first_example = _remove_next_example(text, answers)
    if first_example != text:
        return find_prose_answer(first_example, answers)
    mentions, masked = mask_mentions(text, answers)
    if len({mention.label for mention in mentions}) != 1 or find_prose_answer(text, answers) != mentions[0]:
        return None
    before, _, after = masked.partition(CLASS)
    name = answers.names[mentions[0].label]
    terminator = r" ?[.!]\s|[ .]*\n|,? (?:because|since) " + ("|, " if name in ("yes", "no") else "")
    is_list_item = name in ("1", "a", "i") and after.startswith(". ")
    is_list_heading = re.match(r"\W*\n\s*[-*•] ", text[mentions[0].end :])
    is_declared = _OPENING.fullmatch(before.strip()) and re.match(terminator, after)
    is_explained = len(after.split()) >= _MIN_TRAILING_WORDS and not _DELIBERATION.search(after)
    return mentions[0] if is_declared and is_explained and not (is_list_item or is_list_heading) else None


def _remove_next_example(text: str, answers: Answers) -> str:
    """`text` without the examples that a base model invents after a bare answer."""
    first_example = _NEXT_EXAMPLE.split(text)[0]
    return first_example if first_example.strip(" .\n") in answers.names else text


def _rank_mentions(text: str, answers: Answers) -> list[_Candidate]:
    mentions, masked = mask_mentions(text, answers)
    candidates = []
    for mention, match in zip(mentions, re.finditer(CLASS, masked), strict=True):
        context = Context.from_offset(masked, match.start())
        negative_label = answers.negative_labels.get(mention.label)
        if negative_label is not None and is_negated_once(context):  # "does not look like spam"
            unspelled = Mention(negative_label, mention.start, mention.start)
            candidates.append(_Candidate(unspelled, Rank.CLASSIFICATION, context))
        is_negative_word = answers.names[mention.label] in ("no", "false", "neither", "none")
        is_negative_word |= mention.label in answers.negative_labels.values()
        candidates.append(_Candidate(mention, rank_mention(context, is_negative_word), context))
    coordinated = set()
    for (first, second), segment in zip(pairwise(mentions), masked.split(CLASS)[1:], strict=False):
        # " - the " starts an explanation: "bug - the billing page crashes".
        if first.label != second.label and segment != " - the " and _COORDINATION.fullmatch(segment):
            is_rejected = any(item.mention == first and item.rank == Rank.REJECTION for item in candidates)
            if not (is_rejected and segment.strip() in (",", "-")):  # "not spam, ham" is no list
                coordinated |= {first.start, second.start}
    return [
        item._replace(rank=min(item.rank, Rank.MENTION)) if item.mention.start in coordinated else item
        for item in candidates
    ]


def _is_contradiction(later: _Candidate, answer: _Candidate) -> bool:
    """Whether a `later` mention withdraws the answer, or offers another class."""
    if later.mention.label == answer.mention.label:
        return later.rank == Rank.REJECTION
    if later.rank < Rank.MENTION or answer.rank == Rank.FINAL:
        return False
    if later.rank >= Rank.CLASSIFICATION or _CONTRAST.search(later.context.sentence_before):
        return True
    return answer.rank <= Rank.CLASSIFICATION and not later.context.sentence_before
