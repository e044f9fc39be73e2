"""Parsing a server's reply into class probabilities, a vote or an abstention."""

import logging

import pytest
from pytest import approx

from cotrain.lm.contract import Question
from cotrain.lm.endpoint.completion import is_empty, parse_completion
from cotrain.lm.endpoint.model import Endpoint
from cotrain.lm.prompts import Prompt
from cotrain.types import UserError
from tests.mock_endpoint import MockEndpoint, create_text_reply, create_token_reply, get_endpoint_settings

YES_NO = ("Yes", "No")
BILLING = ("billing error", "billing question", "bug")
SPAM = ("spam", "not spam")
MANY_CLASSES = tuple(f"card topic{number}" for number in range(77))


@pytest.fixture
def get_reply(tmp_path, caplog):
    caplog.set_level(logging.INFO, "cotrain")

    def ask_endpoint(response, answers=YES_NO, text="a row"):
        with MockEndpoint(lambda _: response) as server:
            endpoint = Endpoint(**get_endpoint_settings(server.base_url, revision=text)).bind_context(
                cache_dir=tmp_path
            )
            return endpoint.ask([Question(Prompt("Say: {{ input }}", answers), {"text": text})])[0]

    return ask_endpoint


@pytest.mark.parametrize("legacy", [False, True])
def test_answer_spellings_are_summed(get_reply, caplog, legacy):
    top = {" Yes": 0.8, "Yes": 0.001, "Ġyes": 0.01, "▁YES": 0.02, "yes.": 0.03, "No": 0.002, "Maybe": 0.1}
    reply = get_reply(create_token_reply(top, legacy=legacy))
    assert reply.answers == approx([0.861, 0.002])
    assert reply.related == approx({"Maybe": 0.1})
    assert "86.3% of the probability" in caplog.text


@pytest.mark.parametrize(
    ("answers", "positions", "expected"),
    [
        # The top tokens are taken at the position of the stated answer.
        (YES_NO, [{"The": 0.6, "No": 0.2}, {" answer is": 1}, {" yes": 0.8, " no": 0.1}], [0.8, 0.1]),
        (YES_NO, [{"-": 0.9}, {" Yes": 0.8, " No": 0.1}], [0.72, 0.09]),
        (YES_NO, [{"**": 0.9, "No": 0.05}, {"Yes": 0.8, "No": 0.1}, {"**": 1}], [0.72, 0.14]),
        (YES_NO, [{"The": 0.99}, {" answer": 1}, {" is": 1}, {" no": 0.7, " yes": 0.2}], [0.2, 0.7]),
        (YES_NO, [{"<think>": 1}, {"yes": 1}, {"</think>": 1}, {"No": 0.7, "Yes": 0.2}], [0.2, 0.7]),
        (YES_NO, [{"Yes": 0.5, "No": 0.2, "Not": 0.1, "None": 0.1}], [0.5, 0.2]),
        (("entailment", "neutral"), [{"ent": 0.6, "Ne": 0.3}, {"ailment": 1}], [0.6, 0.3]),
        (
            ("theft", "invoice", "account"),
            [{"theft": 0.4, "The": 0.2, "I": 0.2, "a": 0.1, "Inv": 0.02, "account": 0.01}],
            [0.4, 0.02, 0.01],
        ),
        (("theft", "bug"), [{"The": 0.7, "bug": 0.2}, {"ft": 0.9, " end": 0.1}], [0.63, 0.2]),
        (BILLING, [{"billing": 0.8, "bug": 0.1}, {" question": 0.75, " error": 0.25}], [0.2, 0.6, 0.1]),
        (BILLING, [{"bug": 0.7, "billing": 0.2}], [0.1, 0.1, 0.7]),
        (("card", "card lost"), [{"card": 0.9}, {".": 0.6, " lost": 0.3}], [0.63, 0.27]),
        (("1", "10"), [{"1": 0.9}, {"0": 0.8, "": 0.2}], [0.18, 0.72]),
        (("C++", "C#"), [{"C": 0.9}, {"#": 0.8, "++": 0.2}], [0.18, 0.72]),
        (("正面", "负面"), [{"负": 0.7, "正面": 0.2}, {"面": 1}], [0.2, 0.7]),
        (SPAM, [{"spam": 0.4, "not": 0.34, "Not": 0.25}], [0.4, 0.59]),
        (("toxic", "non toxic"), [{"toxic": 0.4, "Non": 0.3, "not": 0.1, "No": 0.1}], [0.4, 0.5]),
        (("relevant", "irrelevant"), [{"Re": 0.4, "Ir": 0.3, "Not": 0.2}, {"levant": 1}], [0.4, 0.5]),
        (("valid", "invalid"), [{"valid": 0.4, "In": 0.3, "in": 0.2}], [0.4, 0.5]),
        (SPAM, [{"Non": 0.7, "spam": 0.2}, {"-spam": 1}], [0.2, 0.7]),
        (("-1", "1"), [{"−": 0.6, "1": 0.3}, {"1": 1}], [0.6, 0.3]),
        (("-1", "1"), [{"1": 0.4, "-": 0.3, "−": 0.2}], [0.5, 0.4]),
        # Constrained output: the value's first token may include the quote.
        (
            YES_NO,
            [{'{"': 0.6, "Yes": 0.3}, {'label":': 1}, {' "': 1}, {"No": 0.7, "Yes": 0.2}, {'"}': 1}],
            [0.2, 0.7],
        ),
        (YES_NO, [{'{"label': 1}, {'":"No': 0.7, '":"Yes': 0.2}, {'"}': 1}], [0.2, 0.7]),
        (
            ("card", "card lost"),
            [{'{"label": "': 0.01}, {"card": 0.9}, {'"}': 0.6, " lost": 0.4}],
            [0.54, 0.36],
        ),
    ],
)
def test_top_tokens_give_answer_probabilities(get_reply, answers, positions, expected):
    assert get_reply(create_token_reply(*positions), answers).answers == approx(expected)


def test_shared_first_token_is_resolved_by_reply_text(get_reply):
    response = create_token_reply({"billing": 0.8, "bug": 0.1})
    response.body["choices"][0]["message"]["content"] = "billing question"
    assert get_reply(response, BILLING).answers == approx([0.05, 0.8, 0.1])


@pytest.mark.parametrize("token", ["\ufffd", "", r"\xe5\xb7", r"bytes:\xe5\xb7"])
@pytest.mark.parametrize("has_bytes", [False, True])
def test_partial_character_token_is_decoded_or_gives_vote(get_reply, token, has_bytes):
    response = create_token_reply({token: 0.9, "好": 0.05}, {r"\xae": 1}, {"评": 1})
    choice = response.body["choices"][0]
    choice["message"]["content"] = "差评"
    if has_bytes:
        entry = choice["logprobs"]["content"][0]
        entry["bytes"] = entry["top_logprobs"][0]["bytes"] = [0xE5, 0xB7]
    is_decodable = has_bytes or "xe5" in token
    expected = [0.05, 0.9, 0.025] if is_decodable else [0, 1, 0]
    assert get_reply(response, ("好评", "差评", "中评")).answers == approx(expected)


@pytest.mark.parametrize(
    ("reasoning_tokens", "content_tokens", "expected"),
    [
        ([], [{"No": 0.7, "Yes": 0.2}], [0.2, 0.7]),
        (
            [{"Yes": 0.9, "No": 0.1}, {"?</think>": 1}],
            [{"No": 0.7, "Yes": 0.2}, {"<|im_end|>": 1}],
            [0.2, 0.7],
        ),
        ([{"No": 0.3, " Yes": 0.2, "yes": 0.2}, {" idea yet": 1}], [], [0, 1]),
    ],
)
def test_reasoning_content_is_skipped_in_the_log_probabilities(
    get_reply, reasoning_tokens, content_tokens, expected
):
    response = create_token_reply(*reasoning_tokens, *content_tokens)
    response.body["choices"][0]["message"] |= {"content": "No", "reasoning_content": "Yes?"}
    assert get_reply(response).answers == approx(expected)


def test_parse_reads_parallel_logprob_lists_the_model_and_the_usage():
    logprobs = {"token_ids": [7], "tokens": ["No"], "token_logprobs": [-0.5], "top_logprobs": None}
    usage = {"prompt_tokens": 9, "completion_tokens": 5, "completion_tokens_details": {"reasoning_tokens": 4}}
    completion = parse_completion(
        create_text_reply("No", logprobs=logprobs).body | {"model": "served", "usage": usage}
    )
    assert completion["positions"] == [{"token": "No", "top": [("No", -0.5)]}]
    assert completion["model"] == "served" and completion["thought"]
    assert completion["usage"] == {"prompt_tokens": 9, "completion_tokens": 5, "reasoning_tokens": 4}


def test_parse_accepts_a_content_filter_without_a_message():
    completion = parse_completion({"choices": [{"finish_reason": "content_filter: PROHIBITED_CONTENT"}]})
    assert completion["finish_reason"] == "content_filter" and is_empty(completion)


def test_77_classes_are_scored_with_20_top_tokens(get_reply):
    response = create_token_reply({"Card": 0.9}, {"_topic": 1}, {"4": 0.8, "9": 0.1}, {"2": 0.75, "": 0.25})
    answers = get_reply(response, MANY_CLASSES).answers
    assert [answers[label] for label in (42, 4, 9)] == approx([0.54, 0.18, 0.09])
    assert 0 < answers[0] < 0.002


@pytest.mark.parametrize("text", ["a row", "N/A"])
def test_missing_answer_gets_floor_and_is_counted(get_reply, caplog, text):
    assert (
        get_reply(create_token_reply({"Yes": 0.9, "Sure": 0.02, "No": 1e-300}), text=text + " ").answers[1]
        < 1e-200
    )
    assert get_reply(create_token_reply({"Yes": 0.9, "Sure": 0.02}), text=text).answers == approx([0.9, 0.01])
    assert caplog.text.count("1 of 1 replies lack an answer") == 1


def test_logprob_of_minus_9999_is_treated_as_absent(get_reply):
    response = create_token_reply({"Yes": 1.0, "No": 0.5})
    response.body["choices"][0]["logprobs"]["content"][0]["top_logprobs"][1]["logprob"] = -9999
    assert get_reply(response).answers == [1, 1e-6]


@pytest.mark.parametrize(
    ("answers", "text", "label"),
    [
        (YES_NO, "**No**, it is not.", 1),
        (YES_NO, "The answer is no.", 1),
        (YES_NO, "<think>No? Hm.</think>\nYes", 0),
        (BILLING, "This is not a bug but a billing_question.", 1),
        (("A", "B"), "A good choice is B", 1),
        (("yes", "no", "not sure"), "Not sure", 2),
        (("refund request", "bug"), "Refund.", 0),
        (MANY_CLASSES, "card topic42", 42),
    ],
)
def test_reply_without_logprobs_is_vote(get_reply, caplog, answers, text, label):
    assert get_reply(create_text_reply(text), answers).answers == [
        float(n == label) for n in range(len(answers))
    ]
    assert "used as votes" in caplog.text


@pytest.mark.parametrize(
    ("answers", "response"),
    [
        (YES_NO, create_text_reply("I cannot tell")),
        (YES_NO, create_text_reply("No idea, sorry.")),
        (YES_NO, create_text_reply("There is no text here.")),
        (YES_NO, create_text_reply("Either yes, or no.")),
        (YES_NO, create_token_reply({"I": 0.9, "No": 0.03, "Yes": 0.02}, {" cannot": 1}, {" tell": 1})),
        (YES_NO, create_token_reply({"The": 0.6, "No": 0.2, "Yes": 0.1}, {" end": 1})),
        (("spam", "ham"), create_token_reply({"spam": 0.4, "not": 0.34, "Not": 0.25})),
        (("invoice", "bug"), create_token_reply({"I": 0.9, "Hm": 0.1}, {" wonder": 1})),
        (BILLING, create_token_reply({"billing": 0.9, "bug": 0.01}, {".": 1})),
        ((*MANY_CLASSES, "refund"), create_token_reply({"Which": 0.9, "Refund": 0.02}, {" topic": 1})),
    ],
)
def test_abstentions_are_counted(get_reply, caplog, answers, response):
    reply = get_reply(response, answers)
    assert (reply.answers, reply.related) == ([0] * len(answers), {})
    assert "1 of 1 replies are abstentions" in caplog.text


@pytest.mark.parametrize(
    ("answers", "response"),
    [
        (YES_NO, create_text_reply("Yes")),
        (MANY_CLASSES, create_token_reply({"card": 0.9}, {" topic42": 0.9})),
    ],
)
def test_calibration_excludes_votes_and_mostly_floored_replies(get_reply, answers, response):
    assert not any(get_reply(response, answers, text="[MASK]").answers)


def test_indistinguishable_answers_are_rejected(get_reply):
    with pytest.raises(UserError, match="distinct words"):
        get_reply(create_text_reply("*"), ("*", "**"))
