"""Chat templates: the position at which a model's answer starts, outside any reasoning block."""

import re
from collections.abc import Sequence
from typing import Any

_QUESTION, _ANSWER = "QUESTIONPLACEHOLDER", "ANSWERPLACEHOLDER"
_TRAILING_TAG = re.compile(r"([<\[◁][^<>\[\]◁▷\s]+[>\]▷])\s*\Z")
_REASONING_NAME = re.compile("think|thought|reason|analy|scratch|reflect", re.IGNORECASE)
_CLOSING_NAME = re.compile(r"/|(?<![a-z])end", re.IGNORECASE)
_OPENING_WORD = re.compile("begin|start", re.IGNORECASE)


def render_chats(tokenizer: Any, texts: Sequence[str]) -> list[str]:
    """Render each text as a user's message, up to the first token of the assistant's answer."""
    return tokenizer.apply_chat_template(
        [[{"role": "user", "content": text}] for text in texts],
        add_generation_prompt=True,
        enable_thinking=False,
        tokenize=False,
    )


def find_answer_prefix(tokenizer: Any) -> str:
    """Return the text between the generation prompt and the answer, such as a closing reasoning tag."""
    prompt_end = render_chats(tokenizer, [_QUESTION])[0].rpartition(_QUESTION)[2]
    chat = [{"role": "user", "content": _QUESTION}, {"role": "assistant", "content": _ANSWER}]
    full_chat = tokenizer.apply_chat_template(chat, enable_thinking=False, tokenize=False)
    before_answer, answer, _ = full_chat.rpartition(_QUESTION)[2].partition(_ANSWER)
    if answer and before_answer.startswith(prompt_end) and before_answer[len(prompt_end) :].strip():
        return before_answer[len(prompt_end) :]  # the template defines the prefix
    match = _TRAILING_TAG.search(prompt_end)
    if not match or not _REASONING_NAME.search(tag := match[1]) or _CLOSING_NAME.search(tag):
        return ""
    closing_tag = _OPENING_WORD.sub(lambda word: "END" if word[0].isupper() else "end", tag)
    return "\n" + (closing_tag if closing_tag != tag else f"{tag[0]}/{tag[1:]}") + "\n\n"
