"""How explicitly its sentence gives one mention of a class as the answer."""

import re
from enum import IntEnum
from typing import NamedTuple

from cotrain.lm.endpoint import lexicon
from cotrain.lm.endpoint.lexicon import CLASS, join_words

_CONTEXT_LENGTH = 300  # characters examined on each side of a mention

_KEY = rf"(?:{lexicon.PRIMARY_KEY}|{lexicon.SECONDARY_KEY})"
_MODIFIERS = rf"(?: ?{lexicon.MODIFIER}){{0,4}} ?"
HEAD_NOUNS = rf"(?:[ -]?{lexicon.HEAD_NOUN}){{0,2}}"
_PREDICATE = (
    rf"(?:(?: (?:for|of|that|here|to|in|which)(?: [\w']+){{0,6}}?)?(?: would| should| must| will)? ?"
    rf"{lexicon.COPULA}(?: to be)?(?: ?:)?|(?: \([^()]*\))? ?(?:[:=→]|-+>?(?= )))\s*{_MODIFIERS}\Z"
)
_SENTENCE_END = re.compile(r"[.!?;।](?!\d)|\n")
_NEGATOR = re.compile(lexicon.NEGATOR)
_HEDGE = re.compile(lexicon.HEDGE)
_REFUSAL = re.compile(lexicon.REFUSAL)

# Patterns for the text before a mention.
_CLAUSE_START = re.compile(
    rf"{lexicon.CONJUNCTION}|(?:[,—]| -| and) ?(?={lexicon.SUBJECT}|{_KEY} ?:)|{CLASS}{HEAD_NOUNS} ?[,—-]"
)
_DIRECT_NEGATION = re.compile(rf"{lexicon.DIRECT_NEGATOR}(?:[ -]?{lexicon.NEGATION_FILLER}){{0,4}}[ -]?\Z")
_NEGATED_BELIEF = re.compile(rf"{lexicon.NEGATED_BELIEF}(?!.*(?:\bbut\b|\bso\b|{CLASS}))")
_CONDITION = re.compile(r"\b(?:if|unless|had it|were it)\b(?!.*\b(?:but|so)\b)")
_QUESTION_START = re.compile(r"(?:is|are|was|does|do|would|should|can) (?:this|it|that|the|i|we)\b")
_VERB = rf"(?:{lexicon.COPULA}|{lexicon.CLASSIFYING_VERB}|{lexicon.DESCRIBING_VERB})"
# Constructions in which one word decides whether the statement is asserted, each with an allowlist for it.
_GOVERNED_CONSTRUCTIONS = [
    (re.compile(construction), re.compile(allowlist))
    for construction, allowlist in (
        (  # "I deny that it is spam"
            rf"(\w+),? (?:that|que|dass|что) (?:{lexicon.SUBJECT}|you\b)(?<!that that)",
            lexicon.ASSERTING_VERB,
        ),
        (  # "There is a low chance it's spam"
            r"\b(\w+) (?:it|this)(?:'s| is| was| would be)\b",
            rf"{lexicon.ASSERTING_VERB}|{lexicon.INTERJECTION}|{lexicon.MODIFIER}|{lexicon.HEAD_NOUN}|{_KEY}"
            r"|that|and|like|guess|feel|for|to|on|of",
        ),
        (  # "I hesitate to call it spam"; "Avoid marking this as spam"
            rf"\b(\w+) (?:to |(?=\w+ing (?:it|this) )){_VERB}",
            rf"{lexicon.ASSERTING_GOVERNOR}|{lexicon.HEAD_NOUN}|{_KEY}",
        ),
        (  # "Only a novice would call it spam"
            rf"\b(\w+) would {lexicon.CLASSIFYING_VERB}",
            rf"i|we|it|this|that|and|{lexicon.HEAD_NOUN}",
        ),
        (rf"\b(\w+ly)(?= {_VERB}|{_MODIFIERS}\Z)", lexicon.AFFIRMATIVE_ADVERB),  # "It is rarely spam"
    )
]
_FINAL_DECLARATION = re.compile(rf"(?:final|最终) ?{_KEY}{_PREDICATE}")
_PRIMARY_DECLARATION = re.compile(rf"{lexicon.PRIMARY_KEY}(?:{_PREDICATE}|\n\s*\Z)")
_SECONDARY_DECLARATION = re.compile(rf"{lexicon.SECONDARY_KEY}{_PREDICATE}")
_INTRODUCTION = re.compile(
    rf"(?:(?:based on|according to|given|in my|in summary|in short)\b[\w ]*,)?"
    rf"(?:[ ,:-]|{lexicon.INTERJECTION}|{lexicon.MODIFIER}|{lexicon.CONJUNCTION})*+"
)
_CLASSIFICATION = re.compile(
    rf"(?:{lexicon.CLASSIFYING_VERB}:?|{join_words('so therefore thus hence')},?|[→=]|->|\b(?:it|that)'s"
    rf"|{join_words('this it that')}(?: {_KEY}| {lexicon.HEAD_NOUN})?{_MODIFIERS}(?:would |must |should )?"
    rf"{lexicon.COPULA}(?: to be)?){_MODIFIERS}\Z"
)
_DESCRIPTION = re.compile(
    rf"(?:{lexicon.COPULA}|{lexicon.DESCRIBING_VERB}|{lexicon.CONJUNCTION}|:|{CLASS}{HEAD_NOUNS} ?[,—-])"
    rf"{_MODIFIERS}\Z"
)
_NON_ANSWER_FIELD = re.compile(rf"{lexicon.NON_ANSWER_KEY} ?: ?\Z")

# Patterns for the text after a mention.
_CLAUSE_END = re.compile(
    rf"[,:()—]| - |^ {lexicon.SUBJECT}|{lexicon.CONJUNCTION}|{lexicon.EXPLANATION}|\band\b|rather than"
    rf"|{lexicon.NEGATOR}{_MODIFIERS}{CLASS}|而不是|而非"
)
_PHRASE_END = re.compile(
    rf"{HEAD_NOUNS} ?(?:$|[,:()—]|- |\d+%|{lexicon.EXPLANATION}|{lexicon.CONJUNCTION}"
    rf"|(?:and )?(?:not|rather than|instead of|than){_MODIFIERS}{CLASS})"
)
_NOUN = re.compile(rf" (?:\w+(?:$|,| {lexicon.EXPLANATION})|{lexicon.HEAD_NOUN})")
_HEADING_END = re.compile(rf"{HEAD_NOUNS} ?(?:[:()—]|- |{lexicon.SUBJECT})")
_SELECTION = re.compile(
    rf"{HEAD_NOUNS} (?:best (?:describes|fits|matches)|(?:(?:is|seems|would be)(?: to be)?(?: the| my| our)?"
    rf"(?: most| more)? (?:best|better|correct|right|closest|appropriate|likely|fitting|suitable|accurate"
    rf"|relevant|{_KEY})(?: {_KEY}| one)?|fits(?: best| better)?|applies)(?: here)?"
    rf"(?:$|,| {lexicon.EXPLANATION}))"
)
_REJECTION = re.compile(
    rf"{HEAD_NOUNS}(?:[ -]free\b|-?less\b| (?:is|would be|seems) (?:wrong|incorrect|false|out)\b"
    r"|(?:[ ,:=(—.?\n-]+(?:(?:[\w']+,? ){0,3}?"
    rf"{lexicon.NEGATOR}(?: {lexicon.APPLICABILITY}){{0,3}}|no|nope|nein|false|wrong|incorrect|❌|✗)"
    r"|[ :=(-]+(?:low|negative|0|0?\.[0-4]\d*|[1-4]?\d(?:\.\d+)? ?%))(?: ?[,.;!)\n](?!\d)| ?$))"
)
_ALTERNATIVE = re.compile(rf"{HEAD_NOUNS}[ ,(]*or\b")
_OWN_REFUSAL = re.compile(rf"\bi(?: am|'m)? {lexicon.REFUSAL}")


class Rank(IntEnum):
    REJECTION = 0  # "not billing"; "billing: no"
    NONE = 1  # in a question, a hedge or a negated clause
    MENTION = 2  # "The billing page crashes."
    DESCRIPTION = 3  # "The customer asks about billing."
    CLASSIFICATION = 4  # "This is a billing issue."
    STANDALONE = 5  # "billing" as a sentence; "Topic: billing"
    DECLARATION = 6  # "billing" as the first sentence; "Answer: billing"
    FINAL = 7  # "Final answer: billing"


class Context(NamedTuple):
    """The masked text around one mention."""

    before: str
    after: str
    sentence_before: str
    sentence_after: str
    clause_before: str
    clause_after: str

    @classmethod
    def from_offset(cls, masked_text: str, offset: int) -> "Context":
        before = masked_text[max(offset - _CONTEXT_LENGTH, 0) : offset].lstrip()
        after = masked_text[offset + 1 : offset + _CONTEXT_LENGTH]
        # A line that ends in a colon continues on the next line.
        sentence_before = _SENTENCE_END.split(re.sub(r":\s+", ": ", before))[-1].lstrip()
        sentence_after = _SENTENCE_END.split(after)[0].rstrip()
        clause_before = _CLAUSE_START.split(sentence_before)[-1]
        clause_after = _CLAUSE_END.split(sentence_after)[0]
        return cls(before, after, sentence_before, sentence_after, clause_before, clause_after)


def rank_mention(context: Context, is_negative_word: bool) -> Rank:
    """`is_negative_word` marks a class such as "no", which a following negation confirms: "No, it is not"."""
    is_hedged = _is_hedged(context)
    if _DIRECT_NEGATION.search(context.clause_before):
        return Rank.NONE if is_hedged else Rank.REJECTION
    if not is_negative_word and _REJECTION.match(context.after):
        return Rank.REJECTION
    if is_hedged or _count_negators(context) or _NEGATED_BELIEF.search(context.sentence_before):
        return Rank.NONE
    rank = _rank_affirmation(context)
    if is_negative_word and context.sentence_before.endswith(", ") and not context.sentence_after:
        rank = max(rank, Rank.DESCRIPTION)  # "The email is legitimate, not spam."
    return Rank.NONE if rank < Rank.STANDALONE and _REFUSAL.search(context.before) else rank


def is_negated_once(context: Context) -> bool:
    """Whether one negator applies directly to the mention, and no other one reverses or weakens it."""
    return (
        bool(_DIRECT_NEGATION.search(context.clause_before))
        and _count_negators(context) == 1
        and not _is_hedged(context)
        and not _NEGATED_BELIEF.search(context.sentence_before)
        and not re.match(r"[ ,:.-]*(?:no|false)\b(?! \w)", context.after)
    )


def _count_negators(context: Context) -> int:
    return len(_NEGATOR.findall(f"{context.clause_before}{CLASS}{context.clause_after}"))


def _is_hedged(context: Context) -> bool:
    is_appearance = re.search(r"\b(?:look|seem|sound|appear)", context.clause_before)
    return bool(
        context.after[len(context.sentence_after) :].lstrip(" ").startswith("?")
        or _HEDGE.search(f"{context.clause_before} {context.clause_after}")
        or _CONDITION.search(context.sentence_before)
        or _ALTERNATIVE.match(context.sentence_after)
        or _REFUSAL.search(context.sentence_before)
        or _OWN_REFUSAL.search(context.sentence_after)
        or _QUESTION_START.match(context.sentence_before)
        or not _is_asserted(context.clause_before)
        or (is_appearance and _has_contrast(context))
    )


def _is_asserted(clause: str) -> bool:
    return all(
        allowlist.fullmatch(word)
        for construction, allowlist in _GOVERNED_CONSTRUCTIONS
        for word in construction.findall(clause)
    )


def _has_contrast(context: Context) -> bool:
    return bool(re.search(rf"\b(?:but|yet)\b(?! not{_MODIFIERS}{CLASS})", context.sentence_after))


def _rank_affirmation(context: Context) -> Rank:
    before, sentence_before, sentence_after = context.before, context.sentence_before, context.sentence_after
    ends_phrase = _PHRASE_END.match(sentence_after)
    if ends_phrase:
        if _FINAL_DECLARATION.search(before):
            return Rank.FINAL
        if _PRIMARY_DECLARATION.search(before):
            return Rank.DECLARATION
        if _SECONDARY_DECLARATION.search(before):
            return Rank.STANDALONE
    if _SELECTION.match(sentence_after):
        return Rank.CLASSIFICATION
    if _INTRODUCTION.fullmatch(sentence_before):
        if _HEADING_END.match(sentence_after):  # possibly one entry in a list of the classes
            return Rank.CLASSIFICATION
        if ends_phrase:
            return Rank.STANDALONE if before else Rank.DECLARATION
    is_attribute = re.search(r"\ban? $", sentence_before) and _NOUN.match(sentence_after)
    if (ends_phrase or is_attribute) and _CLASSIFICATION.search(sentence_before):
        return Rank.CLASSIFICATION
    is_description = ends_phrase and _DESCRIPTION.search(sentence_before) and not _has_contrast(context)
    return Rank.DESCRIPTION if is_description and not _NON_ANSWER_FIELD.search(before) else Rank.MENTION
