"""The request parameters that a server accepts, learned from its errors."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from cotrain.lm.endpoint.access import is_in_domain
from cotrain.lm.endpoint.request import Request
from cotrain.lm.endpoint.settings import EndpointSettings

_REDUCED_TOP_LOGPROBS = 5  # the usual limit of servers that allow fewer than OpenAI
_MIN_OUTPUT_TOKENS = 16  # gateways to OpenAI's Responses API, such as OpenRouter, reject fewer
_JSON_TOKENS = 24  # the key, punctuation, indentation and a code fence
_JSON_ANSWER = re.compile(r'\{\s*"label"\s*:\s*(".*")\s*\}\s*$')  # reasoning may precede it
_CONSTRAINT_PARAMETER = re.compile(r"response_format|json_schema|grammar|guided_\w+|structured_outputs|tools")


@dataclass(frozen=True)
class Dialect:
    # The (number of top tokens, whether `logprobs` is that integer) pairs to try; the first is in use.
    logprob_options: tuple[tuple[int, bool], ...]
    constraint: Literal["json_schema", "grammar"] | None
    token_limit_name: str = "max_tokens"
    greedy: bool = True

    @classmethod
    def from_settings(cls, settings: EndpointSettings) -> Self:
        counts = dict.fromkeys([settings.top_logprobs, min(settings.top_logprobs, _REDUCED_TOP_LOGPROBS)])
        is_together = is_in_domain(settings.base_url, "together.xyz", "together.ai")
        options = [(count, form) for form in (is_together, not is_together) for count in counts if count]
        has_own_constraint = any(map(_CONSTRAINT_PARAMETER.fullmatch, settings.extra_body))
        use_constraint = settings.constrained_output and not has_own_constraint
        return cls(tuple(options), "json_schema" if use_constraint else None)

    @property
    def top_logprobs(self) -> int:
        return self.logprob_options[0][0] if self.logprob_options else 0

    def build_parameters(self, request: Request, extra_tokens: int) -> dict[str, Any]:
        token_limit = request.answer_tokens + extra_tokens
        parameters: dict[str, Any] = {"stream": False}
        if self.greedy:
            parameters["temperature"] = 0
        if self.logprob_options:
            count, is_integer = self.logprob_options[0]
            parameters |= {"logprobs": count} if is_integer else {"logprobs": True, "top_logprobs": count}
        if self.constraint == "json_schema":
            parameters["response_format"] = _build_response_format(request.answers)
            token_limit += _JSON_TOKENS
        elif self.constraint == "grammar":
            literals = (json.dumps(text, ensure_ascii=False) for text in _list_spellings(request.answers))
            parameters["grammar"] = "root ::= " + " | ".join(literals)
        return parameters | {self.token_limit_name: max(token_limit, _MIN_OUTPUT_TOKENS)}

    def remove_rejected_parameter(self, server_message: str) -> Self:
        """A dialect without the parameter that an error names. It equals this one if none is named."""
        if self.constraint and re.search(r"(?i)response.?format|schema|grammar|structured", server_message):
            return replace(self, constraint=None)
        if self.token_limit_name == "max_tokens" and re.search(r"max_(completion_)?tokens", server_message):
            return replace(self, token_limit_name="max_completion_tokens")
        if self.logprob_options and re.search(r"(?i)log.?prob|top_n_tokens", server_message):
            return replace(self, logprob_options=self.logprob_options[1:])
        if "temperature" in server_message.lower():
            return replace(self, greedy=False)
        return self

    def is_constraint_satisfied(self, text: str, answers: Sequence[str]) -> bool:
        if self.constraint == "grammar":
            return text in _list_spellings(answers)
        try:
            return any(json.loads(value) in answers for value in _JSON_ANSWER.findall(text))
        except ValueError:
            return False


def _build_response_format(answers: Sequence[str]) -> dict[str, Any]:
    schema = {
        "type": "object",
        "properties": {"label": {"type": "string", "enum": list(answers)}},
        "required": ["label"],
        "additionalProperties": False,
    }
    return {"type": "json_schema", "json_schema": {"name": "answer", "strict": True, "schema": schema}}


def _list_spellings(answers: Sequence[str]) -> list[str]:
    """A grammar that forbade the model's preferred capitalization would force a less likely answer."""
    spellings = (text for answer in answers for text in (answer, answer.lower(), answer.capitalize()))
    return list(dict.fromkeys(spellings))
