"""Replies are never parsed as a wrong class: generated ones, truncated at every token, and listed ones."""

import json
import math
import random
import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import yaml

from cotrain.lm.endpoint.answers import compile_answers
from cotrain.lm.endpoint.completion import parse_completion
from cotrain.lm.endpoint.parsing import needs_larger_budget, parse_reply
from cotrain.lm.endpoint.statement import find_statement
from tests.mock_endpoint import create_text_reply

CLASS_SETS = [
    ("billing", "bug", "feature request"),
    ("spam", "not spam"),
    ("spam", "ham"),
    ("toxic", "non-toxic"),
    ("relevant", "irrelevant"),
    ("card", "card lost", "card lost abroad", "lost"),
    ("positive", "very positive", "negative"),
    ("-1", "0", "1", "10"),
    ("Yes", "No"),
    ("C", "C++", "C#"),
    ("好评", "差评", "中评"),
    ("相关", "不相关"),
    ("спам", "не спам", "реклама"),
    ("긍정", "부정"),
    ("إيجابي", "سلبي"),
    ("सकारात्मक", "नकारात्मक"),
    tuple(unicodedata.normalize("NFD", name) for name in ("Rückgabe", "Störung", "défaut")),
]
# In all templates, <A> is the class that the reply states and <B> is another class.
STATEMENTS = [
    "<A>",
    "<A>.",
    "**<A>**",
    '"<A>"',
    "```\n<A>\n```",
    "**Answer:** <A>",
    "Label: <A>\nReason: it is unrelated to <B>.",
    "reason: it only mentions <B>, label: <A>",
    "The category is <A> because the customer writes about it at length.",
    "<A>\n\nThe customer describes it in the first sentence of the ticket.",
    "I would classify this as <A>.",
    "This is <A>.",
    "It is not <B>, it is <A>.",
    "<B> is mentioned, but the answer is <A>.",
    "<B>? That does not fit. Answer: <A>",
    "<answer><A></answer>",
    "答案：<A>",
    "Ответ: <A>",
]
REASONING = [
    "Hmm, could this be <B>? … No, it is <A>.",
    "<B> comes to mind first. The rest of the text points elsewhere.",
    "Okay, the options are <B> and <A>. The answer is <B>. Wait, that is wrong.",
    "<B>. Wait, let me read the text again.",
    'I could reply {"label": "<B>"} here, but let me check.',
    "This is <B>. But the last sentence changes the picture.",
    "嗯，可能是<B>。再想想。",
]
DELIMITERS = [
    ("<think>\n", "\n</think>\n\n"),
    ("", "\n</think>\n\n"),
    ("<thinking>", "</thinking>"),
    ("[THINK]", "[/THINK]"),
    ("◁think▷", "◁/think▷"),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
]
NEGATIONS = [
    "Not <B>.",
    "This does not look like <B>.",
    "It isn’t <B>.",
    "I don't think that the answer is <B>.",
    "The label is unlikely to be <B>.",
    "<B> does not apply.",
    "Anything but <B>.",
    "It was wrongly classified as <B>.",
    "I hesitate to call it <B>.",
    "There is a low chance it's <B>.",
    "This is not\n<B>.",
    "label != <B>",
    "Das ist nicht <B>.",
    "Ce n'est pas <B>.",
    "Это не <B>.",
    "这不是<B>。",
    "<B>ではありません。",
    "Bu <B> değil.",
    "Hii si <B>.",
]
AMBIGUITIES = [
    "<A> or <B>",
    "<A>, <B>",
    "<A>\n<B>",
    "Is it <B>?",
    '{"label": ["<A>", "<B>"]}',
    "Answer: <B> / <A>",
]


class Sample(NamedTuple):
    text: str
    allowed_labels: set[int | None]  # for the complete reply; None is an abstention
    reasoning_content: str = ""


def generate_sample(generator: random.Random, names: tuple[str, ...]) -> Sample:
    label, other_label = generator.sample(range(len(names)), 2)
    change_case = generator.choice([str, str.capitalize, str.upper])
    name, other_name = (change_case(unicodedata.normalize("NFC", names[i])) for i in (label, other_label))
    if generator.random() < 0.5:
        name = re.sub(r"^-", "−", name)

    def fill_template(templates: list[str]) -> str:
        return generator.choice(templates).replace("<A>", name).replace("<B>", other_name)

    kind = generator.choice(["statement", "statement", "json", "negation", "ambiguity"])
    if kind == "negation":
        return Sample(fill_template(NEGATIONS), {None, *range(len(names))} - {other_label})
    if kind == "ambiguity":
        return Sample(fill_template(AMBIGUITIES), {None})
    text = fill_template(STATEMENTS)
    if kind == "json":
        fields = [
            ("label", name),
            ("reason", fill_template(REASONING)),
            ("runner_up", other_name),
            ("score", 1),
        ]
        generator.shuffle(fields)
        text = json.dumps(
            dict(fields), ensure_ascii=generator.random() < 0.5, indent=generator.choice([None, 2])
        )
        text = generator.choice([text, f"```json\n{text}\n```"])
    reasoning = fill_template(REASONING)
    opening, closing = generator.choice(DELIMITERS)
    return generator.choice(
        [
            Sample(text, {label}),
            Sample(opening + reasoning + closing + text, {label}),
            Sample(text, {label}, reasoning_content=reasoning),
            Sample(f"{reasoning}\n\n{text}", {label, None}),
            Sample(f"{reasoning}\n\nFinal answer: {name}", {label}),
        ]
    )


def split_tokens(generator: random.Random, text: str) -> list[bytes]:
    """Words and punctuation, split further at random byte offsets, also inside characters."""
    tokens = []
    for word in re.findall(r" ?\w+|\W", text):
        encoded = word.encode()
        while encoded:
            length = generator.choice([2, 4, 20])
            tokens.append(encoded[:length])
            encoded = encoded[length:]
    return tokens


def build_logprob_entry(token: bytes, distractor: str, has_bytes: bool) -> dict:
    entry = {"token": token.decode(errors="replace"), "logprob": math.log(0.98)}
    entry |= {"bytes": list(token)} if has_bytes else {}
    return entry | {"top_logprobs": [entry, {"token": distractor, "logprob": math.log(0.015)}]}


@pytest.mark.parametrize("seed", range(len(CLASS_SETS)))
def test_generated_replies_never_give_wrong_class(seed):
    generator, names = random.Random(seed), CLASS_SETS[seed]
    answers = compile_answers(names)
    for _ in range(40):
        sample = generate_sample(generator, names)
        tokens = split_tokens(generator, sample.text)
        has_logprobs, has_bytes = generator.random() < 0.7, generator.random() < 0.5
        entries = [build_logprob_entry(token, generator.choice(names), has_bytes) for token in tokens]
        truncations = [(count, "length") for count in range(len(tokens) + 1)]
        for token_count, finish_reason in [*truncations, (len(tokens), "stop")]:
            text = b"".join(tokens[:token_count]).decode(errors="ignore")
            logprobs = {"content": entries[:token_count]} if has_logprobs else None
            completion = parse_completion(
                create_text_reply(
                    text, finish_reason, logprobs, reasoning_content=sample.reasoning_content
                ).body
            )
            probabilities = parse_reply(completion, answers, content_free=False).reply.answers
            label = int(np.argmax(probabilities)) if any(probabilities) else None
            is_retried = needs_larger_budget(completion, answers)
            assert is_retried == (label is None and finish_reason == "length"), text
            assert is_retried or label in sample.allowed_labels, (names, text, finish_reason)


@pytest.mark.parametrize(
    "wordings",
    yaml.safe_load(Path(__file__).with_name("reply_wordings.yaml").read_text(encoding="utf-8")),
    ids=lambda wordings: "/".join(wordings["classes"]),
)
def test_listed_wordings_give_stated_class_or_abstention(wordings):
    classes = tuple(wordings["classes"])

    def parse_class(text):
        statement = find_statement(text, False, compile_answers(classes))
        return None if statement is None else classes[statement.label]

    allowed_classes = {text: {None} for text in wordings.get("abstentions", ())}
    for name in classes:
        allowed_classes |= {text: {name} for text in wordings.get("stated", {}).get(name, ())}
        allowed_classes |= {text: {name, None} for text in wordings.get("implied", {}).get(name, ())}
    assert allowed_classes
    assert [text for text, allowed in allowed_classes.items() if parse_class(text) not in allowed] == []
