"""A server's reply as it is stored: one schema for all servers, with no class parsed from it yet."""

import re
from typing import Any, NotRequired, TypedDict

from cotrain.lm.endpoint.reasoning import mask_reasoning

TOKEN_COUNT_NAMES = "prompt_tokens", "completion_tokens", "reasoning_tokens"
_FINISH_REASONS = {
    "length": re.compile(r"length|max_(output_)?tokens"),
    "content_filter": re.compile(r"content_filter|safety|recitation|prohibited_content|blocklist"),
}
_ABSENT_LOGPROB = -9999  # OpenAI's value for a token outside the top tokens


class Position(TypedDict):
    token: str  # the one generated
    top: list[tuple[str, float]]  # the likely tokens, that one included, with their log-probabilities


class Completion(TypedDict):
    text: str
    thought: bool  # whether the server reported reasoning apart from the text
    finish_reason: str | None
    positions: list[Position]  # empty without log-probabilities
    model: NotRequired[str]  # the model name in the response
    usage: NotRequired[dict[str, int]]  # prompt_tokens, completion_tokens and reasoning_tokens, if reported
    extra_tokens: NotRequired[int]  # the output budget that the request allowed beyond the answer
    sampled: NotRequired[bool]  # whether the request was sent without temperature 0


def parse_completion(body: dict[str, Any]) -> Completion:
    """Raises LookupError, TypeError, AttributeError or ValueError if `body` is not a chat completion."""
    choice = body["choices"][0]
    finish_reason = _normalize_finish_reason(choice.get("finish_reason"))
    # Gemini omits `message` if its content filter or the token limit left no output.
    message = (choice.get("message") or {}) if finish_reason in _FINISH_REASONS else choice["message"]
    content = message.get("content") or message.get("refusal") or ""
    parts = [{"text": content}] if isinstance(content, str) else content
    text_parts = [part for part in parts if part.get("type", "text") == "text" and not part.get("thought")]
    usage = _parse_usage(body.get("usage") or {})
    reasoning = message.get("reasoning_content") or message.get("reasoning") or usage.get("reasoning_tokens")
    completion = Completion(
        text="".join(part.get("text", "") for part in text_parts),
        thought=bool(reasoning) or len(text_parts) < len(parts),
        finish_reason=finish_reason,
        positions=_parse_positions(choice.get("logprobs")),
    )
    if body.get("model"):
        completion["model"] = str(body["model"])
    if usage:
        completion["usage"] = usage
    return completion


def is_truncated(completion: Completion) -> bool:
    """Whether generation stopped at the token limit."""
    return _normalize_finish_reason(completion["finish_reason"]) == "length"


def is_empty(completion: Completion) -> bool:
    """Whether the completion has no text other than reasoning."""
    return not mask_reasoning(completion["text"]).strip()


def _normalize_finish_reason(finish_reason: str | None) -> str | None:
    """OpenAI's name for a provider's `finish_reason`, such as "content_filter: PROHIBITED_CONTENT"."""
    names = (name for name, pattern in _FINISH_REASONS.items() if pattern.search(str(finish_reason).lower()))
    return next(names, finish_reason)


def _parse_usage(usage: dict[str, Any]) -> dict[str, int]:
    counts = usage | (usage.get("completion_tokens_details") or {})
    return {name: counts[name] for name in TOKEN_COUNT_NAMES if isinstance(counts.get(name), int)}


def _parse_positions(logprobs: Any) -> list[Position]:
    if not isinstance(logprobs, dict):
        return []
    if content := logprobs.get("content"):
        generated = [(_parse_token(entry), entry.get("logprob")) for entry in content]
        tops = [_parse_top_tokens(entry.get("top_logprobs")) for entry in content]
    else:  # parallel lists, as in the legacy completions API and at Together
        tokens = logprobs.get("tokens") or []
        tops = [_parse_top_tokens(top) for top in logprobs.get("top_logprobs") or [None] * len(tokens)]
        scores = logprobs.get("token_logprobs") or [None] * len(tokens)
        generated = list(zip(tokens, scores, strict=False)) or [(None, None)] * len(tops)
    positions = []
    for (token, score), top in zip(generated, tops, strict=False):
        if token is not None and token not in dict(top):
            top.append((token, score))
        # The comparison is also false for -inf and NaN.
        top = [
            (str(text), float(value)) for text, value in top if value is not None and value > _ABSENT_LOGPROB
        ]
        if not top:
            break
        positions.append(Position(token=max(top, key=lambda t: t[1])[0] if token is None else token, top=top))
    return positions


def _parse_top_tokens(top: Any) -> list[tuple[Any, Any]]:
    if isinstance(top, dict):
        return list(top.items())
    return [(_parse_token(entry), entry["logprob"]) for entry in top or []]


def _parse_token(entry: dict[str, Any]) -> str | None:
    r"""The entry's token. One that is not valid UTF-8 by itself is written as "bytes:\xe5\xb7"."""
    token_bytes = bytes(entry.get("bytes") or [])
    try:
        token_bytes.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token_bytes)
    return entry.get("token")
