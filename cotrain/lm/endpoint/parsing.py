"""From a stored completion to the probability of each answer."""

import math
from typing import Literal, NamedTuple

import numpy as np

from cotrain.lm.contract import Reply
from cotrain.lm.endpoint.answers import Answers, normalize_text, strip_markup
from cotrain.lm.endpoint.completion import Completion, Position, is_truncated
from cotrain.lm.endpoint.logprobs import (
    AnswerMass,
    compute_answer_mass,
    find_answer_positions,
    is_first_token_content,
)
from cotrain.lm.endpoint.statement import find_statement

_MIN_ANSWER_MASS = 0.001  # with less probability on the answers, the stated class is a vote
_MIN_CALIBRATION_MASS = 0.01  # at the first position of a content-free reply that states no class
_MIN_FLOOR = 1e-6
_MIN_TOP_TOKEN_COUNT = 5  # the number of top tokens that every server with log-probabilities allows


class ParsedReply(NamedTuple):
    reply: Reply
    kind: Literal["probabilities", "vote", "abstention", "no_calibration"]
    answer_mass: float = 0.0  # the total probability of the answers
    has_floor: bool = False  # whether an answer was absent from the top tokens


def _create_abstention(class_count: int) -> ParsedReply:
    return ParsedReply(Reply([0.0] * class_count, {}), "abstention")


def needs_larger_budget(completion: Completion, answers: Answers) -> bool:
    """Whether the token limit ended the completion before it stated a class."""
    return is_truncated(completion) and find_statement(completion["text"], True, answers) is None


def parse_reply(completion: Completion, answers: Answers, content_free: bool) -> ParsedReply:
    """The completion's probabilities or vote if it states exactly one class, and otherwise an abstention."""
    class_count = len(answers.names)
    statement = find_statement(completion["text"], is_truncated(completion), answers)
    positions: list[Position] = []
    if statement is not None and statement.preceding_text is not None:
        positions = find_answer_positions(completion, statement.preceding_text)
    elif content_free and not is_truncated(completion) and is_first_token_content(completion):
        positions = completion["positions"][:1] if statement is None else []
    answer_mass = compute_answer_mass(positions, answers, statement and statement.label)
    mass = answer_mass.mass

    if content_free:
        # Calibration divides by these probabilities. Votes, or mostly floors, would outweigh the evidence.
        top_token_count = max(len(positions[0]["top"]) if positions else 0, _MIN_TOP_TOKEN_COUNT)
        is_mostly_floors = class_count > top_token_count and 2 * np.count_nonzero(mass) < class_count
        if is_mostly_floors or mass.sum() < (_MIN_ANSWER_MASS if statement else _MIN_CALIBRATION_MASS):
            return _create_abstention(class_count)._replace(kind="no_calibration")
    elif statement is None or _is_mostly_negation(answer_mass):
        return _create_abstention(class_count)
    elif mass.sum() < _MIN_ANSWER_MASS:
        return ParsedReply(Reply(np.eye(class_count)[statement.label].tolist(), {}), "vote")

    is_missing = mass == 0
    top_probabilities = [math.exp(min(logprob, 0)) for _, logprob in positions[0]["top"]]
    unlisted_mass = 1 - sum(top_probabilities)
    floor = min(min(top_probabilities) / 2, unlisted_mass / max(is_missing.sum(), 1), mass.max() / 2)
    reply = Reply(np.where(is_missing, max(floor, _MIN_FLOOR), mass).tolist(), answer_mass.related)
    return ParsedReply(reply, "probabilities", float(mass.sum()), bool(is_missing.any()))


def _is_mostly_negation(answer_mass: AnswerMass) -> bool:
    """Whether spellings of "not" that start no answer together outweigh the most probable answer."""
    negation_mass = sum(
        probability
        for token, probability in answer_mass.related.items()
        if strip_markup(normalize_text(token)) in ("not", "non")
    )
    return negation_mass > max(answer_mass.mass.max(), 0.5)
