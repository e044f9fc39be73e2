"""One request to an endpoint, and the cache keys of its reply."""

import math
import re
from functools import cache
from typing import NamedTuple

from cotrain.lm.contract import Question
from cotrain.lm.endpoint.answers import compile_answers
from cotrain.lm.endpoint.settings import EndpointSettings
from cotrain.storage.hashing import compute_digest

_REPLY_FORMAT = 1


class Request(NamedTuple):
    text: str
    answers: tuple[str, ...]
    answer_tokens: int  # the output budget for a reply without reasoning

    @classmethod
    def from_question(cls, question: Question, settings: EndpointSettings) -> tuple["Request", bool]:
        """The request for `question`, and whether its text was shortened to `settings.max_characters`."""
        (prompt, fields), max_length = question, settings.max_characters
        compile_answers(prompt.answers)  # rejects indistinguishable answers before any request
        text = prompt.render(fields)
        if is_shortened := len(text) > max_length:
            text = prompt.render_truncated(fields, lambda text: len(text) <= max_length, "lm.max_characters")
        text = text.encode(errors="replace").decode()  # UTF-8 cannot encode a lone surrogate
        max_byte_count = max(len(_normalize_answer(answer).encode()) for answer in prompt.answers)
        return cls(
            text, tuple(prompt.answers), math.ceil(max_byte_count / 3) + settings.spare_tokens
        ), is_shortened

    def compute_key(self, server: object, constrained: bool) -> str:
        """The cache key. It omits the dialect, so that stored replies are found without a probe.

        A constrained reply also depends on the list of answers, which the text need not contain.
        """
        answers = [self.answers] if constrained else []
        return compute_digest("endpoint", _REPLY_FORMAT, server, (self.text, self.answer_tokens), *answers)


@cache
def _normalize_answer(answer: str) -> str:
    # Part of the cache key's format: it must not follow changes to how replies are parsed.
    text = re.sub(r"[\s_ĠĊ▁]+", " ", answer).casefold().replace("’", "'")
    return text.lstrip(" *`\"'“‘«([#>:").rstrip().rstrip(".?!")
