"""Replies from a loopback server, through `cotrain run`, give the class that they state."""

import json
import re
import unicodedata

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.mock_endpoint import MockEndpoint, create_text_reply, create_token_reply

ROW_COUNT = 6


@pytest.fixture
def run_teacher(cotrain, write_csv, get_tiny_model):
    """Returns the teacher's probabilities for each row. `create_reply` gets the row index and the call."""

    def run_job(classes, create_reply):
        write_csv("rows.csv", [("text",), *((f"the row {index}",) for index in range(ROW_COUNT))])

        def handle_call(call):
            row = re.search(r"the row (\d)", call.text)
            return create_reply(int(row[1]), call) if row else create_text_reply("I cannot tell")

        with MockEndpoint(handle_call) as server:
            outcome = cotrain(
                "run",
                "dataset=file",
                "dataset.path=rows.csv",
                f"dataset.labels={json.dumps(classes, ensure_ascii=False)}",
                "lm=openai",
                f"lm.base_url={server.base_url}",
                "lm.model=mock",
                "prompts.only=0",
                f"encoder.model={get_tiny_model('bert')}",
                "schedule.rounds=0",
                "cache_dir=cache",
                "run_dir=run",
            )
        assert "Traceback" not in outcome.text
        return load_file("run/baselines/prompt_raw/outputs.safetensors")["pool"]

    return run_job


def truncate_reply(text, token_limit):
    """The reply of a model that generates one word per token."""
    words = re.findall(r"\s*\S+", text)
    return create_text_reply("".join(words[:token_limit]), "length" if len(words) > token_limit else "stop")


FILLER = "I have to read the text once more before I decide. " * 3


@pytest.mark.parametrize(
    ("classes", "replies", "expected_labels"),
    [
        (
            ["billing", "bug"],
            [
                f"Hmm, could this be bug? {FILLER}No, it is billing.\n</think>\n\nbilling",
                f'{{"reason": "The billing page crashes. {FILLER}", "label": "bug"}}',
                "label: bug, reason: it is unrelated to billing",
            ],
            [0, 1, 1],
        ),
        (["spam", "not_spam"], ["non-spam", "No spam", "Spam."], [1, 1, 0]),
        (["toxic", "non_toxic"], ["Non-toxic", "Toxic"], [1, 0]),
        (["spam", "ham"], ["This does not look like spam.", "spam", "ham"], [None, 0, 1]),
        (["spam", "ham"], ["It was wrongly flagged as spam.", "[ ] spam\n[x] ham", "Spam"], [None, 1, 0]),
        (["-1", "1", "4", "5"], ["Rating: 4 out of 5", "−1", "1"], [2, 0, 1]),
        (
            [unicodedata.normalize("NFD", name) for name in ("Rückgabe", "défaut")],
            ["Rückgabe", "défaut"],
            [0, 1],
        ),
    ],
    ids=["truncated", "not_spam", "non_toxic", "negated", "implicit_negation", "numeric", "nfd"],
)
def test_rows_get_stated_class(run_teacher, classes, replies, expected_labels):
    probabilities = run_teacher(
        classes, lambda index, call: truncate_reply(replies[index % len(replies)], call.token_limit)
    )
    labels = [int(row.argmax()) if np.ptp(row) > 0.9 else None for row in probabilities]
    assert labels == expected_labels * (ROW_COUNT // len(replies))


def test_negation_spellings_are_summed(run_teacher):
    response = create_token_reply({"spam": 0.40, "not": 0.34, "Not": 0.25})
    probabilities = run_teacher(["spam", "not_spam"], lambda *_: response)
    np.testing.assert_allclose(probabilities[:, 1], 0.59 / 0.99, atol=1e-4)


def test_partial_character_token_gives_stated_class(run_teacher):
    response = create_token_reply({"\ufffd": 0.9, "好": 0.05}, {"\ufffd": 1}, {"评": 1})
    response.body["choices"][0]["message"]["content"] = "差评"
    probabilities = run_teacher(["好评", "差评", "中评"], lambda *_: response)
    assert probabilities.tolist() == [[0, 1, 0]] * ROW_COUNT
