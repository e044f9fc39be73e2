"""The delimiters that models put around their reasoning."""

import re

_TAG = r"(?:\w+:)?(?:think(?:ing)?|thoughts?|reason(?:ing)?|analysis|scratch.?pad|reflection|inner.monologue)"
_OPENING = (
    rf"[<◁]\|?(?:begin.of.|start.)?{_TAG}(?:.start)?\|?[>▷]|\[(?:think(?:ing)?|thoughts?|reasoning)\]"
    r"|<\|channel\|?>(?:analysis|thought)|\Aanalysis(?=[a-z])|\Athinking\.\.\.(?=\n.*done thinking)"
    r"|\Ahere (?:is my thought process|are my reasoning steps):"
)
_CLOSING = (
    rf"[<\[◁]\|?(?:/|end.of.|end.){_TAG}\|?[>\]▷]|<\|?{_TAG}.end\|?>"
    r"|<\|channel\|>final(?:<\|message\|>)?|<channel\|>|assistantfinal|\.\.\.done thinking\."
    r"|here is my response:|\[begin final response\]"
)
_REASONING_PATTERNS = [
    re.compile(pattern, re.DOTALL | re.IGNORECASE)
    for pattern in (
        rf"```think(?:ing)?\n.*?(?:\n```|\Z)|(?:{_OPENING}).*?(?:{_CLOSING}|\Z)",
        rf"\A.*(?:{_CLOSING})",  # the chat template contained the opening delimiter
    )
]


def mask_reasoning(text: str) -> str:
    """`text` with each character of delimited reasoning, closed or not, replaced by a newline."""
    for pattern in _REASONING_PATTERNS:
        text = pattern.sub(lambda match: "\n" * len(match[0]), text)
    return text
