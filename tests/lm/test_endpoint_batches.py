"""State and totals that persist over several `ask` calls on one endpoint."""

import io
import logging
import pickle
import sys
import threading

import pytest

from cotrain.types import UserError
from tests.mock_endpoint import Response, create_error_reply, create_text_reply
from tests.numbered_questions import (
    create_questions,
    create_valid_reply,
    get_row_number,
    list_expected_replies,
)


class FakeTerminal(io.StringIO):
    def isatty(self):
        return True


def create_reply_with_usage(call):
    return Response(create_valid_reply(call).body | {"usage": {"prompt_tokens": 100, "completion_tokens": 2}})


def list_messages(caplog):
    return [
        record.message
        for record in caplog.records
        if record.name == "cotrain" and record.levelno > logging.DEBUG
    ]


def test_dialect_is_probed_once(start_server):
    rejection = create_error_reply(400, "temperature is not supported")
    server, endpoint = start_server(
        lambda call: rejection if "temperature" in call.body else create_valid_reply(call)
    )
    for row_count in (5, 10, 15):
        assert endpoint.ask(create_questions(row_count)) == list_expected_replies(row_count)
    assert len(server.calls) == 15 + 1
    assert all("response_format" not in call.body for call in server.calls[2:])


def test_later_batch_starts_at_learned_concurrency(start_server):
    barrier = threading.Barrier(8, timeout=10)

    def handle_call(call):
        if get_row_number(call) >= 20:
            barrier.wait()  # breaks if any request of the second batch is sent alone
        return create_valid_reply(call)

    _, endpoint = start_server(handle_call, concurrency=8, retries=0)
    endpoint.ask(create_questions(20))
    assert endpoint.ask(create_questions(28)) == list_expected_replies(28)


def test_failure_rate_covers_all_batches(start_server):
    error = create_error_reply(400, "Invalid input")
    _, endpoint = start_server(lambda call: error if get_row_number(call) >= 20 else create_valid_reply(call))
    questions = create_questions(26)
    endpoint.ask(questions[:20])
    for batch in (questions[20:23], questions[20:25]):  # a repeated failure counts once
        assert all(reply.missing for reply in endpoint.ask(batch))
    with pytest.raises(UserError, match="6 of 26 requests failed"):
        endpoint.ask(questions[25:])


def test_request_cap_covers_all_batches_without_command_directory(start_server):
    server, endpoint = start_server(max_requests=10)
    endpoint.ask(create_questions(6))
    with pytest.raises(UserError, match=r"5 requests after 6 .*lm\.max_requests=11"):
        endpoint.ask(create_questions(11))
    assert endpoint.ask(create_questions(10)) == list_expected_replies(10)
    assert len(server.calls) == 10


def ask_in_batches(endpoint, row_count, batch_size):
    questions, replies = create_questions(row_count), []
    for start in range(0, row_count, batch_size):
        endpoint.plan_requests(row_count - start)
        replies += endpoint.ask(questions[start : start + batch_size])
    return replies


def test_planned_job_above_cap_is_rejected_before_first_request(start_server, create_endpoint, caplog):
    server, endpoint = start_server()
    endpoint.ask(create_questions(7))
    with pytest.raises(UserError, match=r"up to 13 requests.*lm\.max_requests=13.*sampler\.budget"):
        ask_in_batches(create_endpoint(server.base_url, max_requests=12), 20, batch_size=5)
    assert len(server.calls) == 7
    caplog.clear()
    endpoint = create_endpoint(server.base_url, max_requests=13)
    assert ask_in_batches(endpoint, 20, batch_size=5) == list_expected_replies(20)
    (estimate,) = [message for message in list_messages(caplog) if "to pay for" in message]
    assert estimate.startswith("At most 13 requests") and "169 output tokens" in estimate


def test_cap_prompts_for_confirmation_in_terminal(start_server, monkeypatch):
    server, endpoint = start_server(max_requests=1)
    monkeypatch.setattr(sys, "stdin", FakeTerminal("n\ny\n"))
    monkeypatch.setattr(sys, "stderr", FakeTerminal())
    with pytest.raises(UserError, match="max_requests"):
        endpoint.ask(create_questions(2))
    assert not server.calls
    assert endpoint.ask(create_questions(2)) == list_expected_replies(2)


def test_one_confirmation_covers_planned_requests_only(start_server, monkeypatch):
    server, endpoint = start_server(max_requests=3)
    monkeypatch.setattr(sys, "stdin", FakeTerminal("y\nn\n"))
    monkeypatch.setattr(sys, "stderr", FakeTerminal())
    assert ask_in_batches(endpoint, 12, batch_size=4) == list_expected_replies(12)
    with pytest.raises(UserError, match="1 requests after 12"):
        endpoint.ask(create_questions(13))
    assert len(server.calls) == 12


def test_endpoint_recovers_after_failed_batch(start_server):
    server, endpoint = start_server(lambda _: create_error_reply(402, "Payment required"))
    with pytest.raises(UserError, match="exhausted"):
        endpoint.ask(create_questions(5))
    server.respond = create_valid_reply
    assert endpoint.ask(create_questions(5)) == list_expected_replies(5)


def test_messages_are_logged_once_and_totals_on_request(start_server, caplog):
    _, endpoint = start_server(
        lambda call: create_text_reply("Yes" if get_row_number(call) % 2 else "Unclear")
    )
    endpoint.ask(create_questions(4))
    assert "2 of 4 replies are abstentions" in caplog.text
    caplog.clear()
    endpoint.log_totals()
    endpoint.ask(create_questions(8))
    endpoint.ask(create_questions(12))
    assert list_messages(caplog) == []
    endpoint.log_totals()
    assert "6 of 12 replies are abstentions" in caplog.text and "used as votes" not in caplog.text


def test_usage_separates_cached_from_new_requests(start_server, create_endpoint, caplog):
    server, first_endpoint = start_server(create_reply_with_usage)
    first_endpoint.ask(create_questions(4))
    assert first_endpoint.get_usage()["new_request_count"] == 4 and "cost" not in first_endpoint.get_usage()

    endpoint = create_endpoint(server.base_url, price=(2, 10))
    assert endpoint.identity == first_endpoint.identity
    assert endpoint.get_usage()["request_count"] == 0
    endpoint.ask(create_questions(6) * 2)
    endpoint.ask(create_questions(10))
    expected_counts = {"request_count": 1, "prompt_tokens": 100, "completion_tokens": 2, "cost": 220e-6}
    expected_counts |= {"reasoning_tokens": 0, "unreported_count": 0}
    assert endpoint.get_usage() == pytest.approx(
        {name: 10 * count for name, count in expected_counts.items()}
        | {f"new_{name}": 6 * count for name, count in expected_counts.items()}
    )
    assert len(server.calls) == 10 and "at lm.price" in caplog.text


def test_usage_includes_truncated_filtered_and_unreported_replies(start_server):
    def handle_call(call):
        if call.text == "0?":
            return create_valid_reply(call)
        if call.token_limit > 100:
            return create_reply_with_usage(call)
        response = create_text_reply("Let me", "length" if call.text == "1?" else "content_filter")
        return Response(response.body | {"usage": {"prompt_tokens": 100, "completion_tokens": 16}})

    server, endpoint = start_server(handle_call, max_failure_rate=1)
    endpoint.ask(create_questions(3))
    usage = endpoint.get_usage()
    assert usage["request_count"] == len(server.calls) == 4
    assert (usage["prompt_tokens"], usage["completion_tokens"], usage["unreported_count"]) == (300, 34, 1)


def test_used_endpoint_can_be_pickled_and_reconfigured(start_server):
    first_server, endpoint = start_server()
    second_server, _ = start_server()
    endpoint.ask(create_questions(2))
    assert pickle.loads(pickle.dumps(endpoint)).ask(create_questions(2)) == list_expected_replies(2)
    endpoint.set_params(base_url=second_server.base_url).ask(create_questions(3))
    assert (len(first_server.calls), len(second_server.calls)) == (2, 3)
