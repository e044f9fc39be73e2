"""An endpoint's retries, fatal errors and adaptation to a server's dialect."""

import random
import socket
import threading
import time
from email.utils import formatdate

import pytest

from cotrain.lm.contract import Reply
from cotrain.lm.endpoint.errors import parse_retry_after
from cotrain.types import UserError
from tests.mock_endpoint import (
    Response,
    create_error_reply,
    create_text_reply,
)
from tests.numbered_questions import (
    MISSING_REPLY,
    create_questions,
    create_valid_reply,
    get_row_number,
    list_expected_replies,
)


@pytest.mark.parametrize(
    "response",
    [
        create_error_reply(
            400, "This model's maximum context length is 4096 tokens; max_tokens is too large"
        ),
        create_error_reply(403, "Your input was flagged"),
        create_error_reply(200, "Something odd"),
        create_text_reply("", finish_reason="content_filter"),
    ],
)
def test_failed_request_is_logged_and_not_cached(start_server, caplog, response):
    server, endpoint = start_server(lambda call: response if call.text == "7?" else create_valid_reply(call))
    assert endpoint.ask(create_questions(10)) == [
        *list_expected_replies(7),
        MISSING_REPLY,
        *list_expected_replies(10)[8:],
    ]
    assert "1 requests failed" in caplog.text
    assert endpoint.ask(create_questions(10))[7] == MISSING_REPLY
    server.respond = create_valid_reply
    assert endpoint.ask(create_questions(10)) == list_expected_replies(10)
    assert len(server.calls) == 12


def test_failure_rate_above_limit_stops_job(start_server):
    server, endpoint = start_server(
        lambda _: create_error_reply(400, "The prompt is too long"), concurrency=1
    )
    with pytest.raises(UserError, match=r"21 of 100 requests failed.*lm\.max_failure_rate=0\.2"):
        endpoint.ask(create_questions(100))
    assert len(server.calls) == 21


def test_outage_stops_job_at_any_failure_rate(start_server):
    _, endpoint = start_server(
        lambda call: create_valid_reply(call) if call.text == "0?" else create_error_reply(503, "Down"),
        retries=0,
        max_failure_rate=1,
    )
    with pytest.raises(UserError, match="has stopped responding: HTTP 503"):
        endpoint.ask(create_questions(100))


@pytest.mark.parametrize(
    "response",
    [
        create_error_reply(429, "Slow down", retry_after="0.01"),
        create_error_reply(504, "The upstream took too long"),
        create_error_reply(200, "Provider failed", code=502),
        Response("<html>Wait</html>"),
        None,
        "stall",
    ],
)
def test_transient_errors_are_retried(start_server, response):
    test_finished = threading.Event()

    def handle_call(call):
        if len(server.calls) not in (2, 3):
            return create_valid_reply(call)
        if response != "stall":
            return response
        test_finished.wait(30)

    server, endpoint = start_server(handle_call, timeout=0.5 if response == "stall" else 30)
    assert endpoint.ask(create_questions(2)) == list_expected_replies(2)
    test_finished.set()
    assert len(server.calls) >= 4


def test_backoff_doubles_and_adds_to_retry_after(start_server, monkeypatch):
    responses = [
        create_error_reply(503, "Down"),
        create_error_reply(503, "Down"),
        create_error_reply(503, "Down", retry_after="60"),
    ]
    _, endpoint = start_server(
        lambda call: responses.pop(0) if responses else create_valid_reply(call), backoff=1
    )
    delays = []
    monkeypatch.setattr(
        "cotrain.lm.endpoint.throttle.Throttle.wait_for_retry", lambda _, delay: delays.append(delay)
    )
    monkeypatch.setattr("random.Random.uniform", lambda _, low, high: high)
    assert endpoint.ask(create_questions(1)) == list_expected_replies(1)
    assert delays == [1, 2, 64]


def test_retry_after_is_parsed_as_seconds_or_date(start_server, monkeypatch):
    with pytest.raises(UserError, match="Retry-After: 7200 s"):
        start_server(lambda _: create_error_reply(429, "Daily limit", retry_after="7200"))[1].ask(
            create_questions(1)
        )
    monkeypatch.setattr(time, "time", lambda: 1000)
    values = "7", formatdate(1030, usegmt=True), "soon"
    assert [parse_retry_after({"retry-after": value}) for value in values] == [7, 30, 0]
    assert parse_retry_after({"retry-after": "1", "retry-after-ms": "250"}) == 0.25
    assert parse_retry_after({}) == 0


@pytest.mark.parametrize(
    ("response", "message", "request_count"),
    [
        (create_error_reply(401, "Who are you?"), r"lm\.api_key_env", 1),
        (create_error_reply(404, "The model `mock` does not exist"), r"Check lm\.model", 1),
        (create_error_reply(400, "mock is not a valid model ID"), r"Check lm\.model", 1),
        (
            create_error_reply(429, "You exceeded your current quota", "insufficient_quota"),
            "quota .* is exhausted",
            1,
        ),
        (Response("<html>Welcome</html>"), "not a chat completion: '<html>Welcome", 1),
        (Response({"choices": []}), "not a chat completion", 1),
        (Response("", 307, {"Location": "/elsewhere"}), r"lm\.base_url", 1),
        # These two end with one attempt without the JSON schema.
        (create_error_reply(200, "Something odd"), "first request .* failed: HTTP 200: Something odd", 2),
        (create_error_reply(503, "Down"), "first request .* failed: HTTP 503", 8),
    ],
)
def test_fatal_errors_stop_job_immediately(start_server, response, message, request_count):
    server, endpoint = start_server(lambda _: response)
    with pytest.raises(UserError, match=message):
        endpoint.ask(create_questions(50))
    assert len(server.calls) == request_count


def test_exhausted_quota_keeps_paid_replies(start_server):
    server, endpoint = start_server(
        lambda call: create_valid_reply(call) if get_row_number(call) < 5 else create_error_reply(402, "Pay"),
        concurrency=1,
    )
    with pytest.raises(UserError, match="exhausted"):
        endpoint.ask(create_questions(50))
    assert len(server.calls) == 6
    assert "5 replies are already stored" in endpoint.estimate(create_questions(50))


def test_connection_error_names_base_url(create_endpoint):
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        base_url = f"http://127.0.0.1:{unused_socket.getsockname()[1]}/v1"
        with pytest.raises(UserError, match=f"Cannot connect to {base_url}"):
            create_endpoint(base_url).ask(create_questions(3))


def test_top_logprobs_limit_is_detected_once(start_server):
    error = create_error_reply(422, "`top_n_tokens` must be >= 0 and <= 5")
    server, endpoint = start_server(
        lambda call: error if call.body["top_logprobs"] > 5 else create_valid_reply(call)
    )
    assert endpoint.ask(create_questions(4)) == list_expected_replies(4)
    assert [call.body["top_logprobs"] for call in server.calls] == [20, 5, 5, 5, 5]


def test_dialect_adapts_to_reasoning_model(start_server, caplog):
    def handle_call(call):
        if "max_tokens" in call.body:
            return create_error_reply(
                400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."
            )
        if "temperature" in call.body:
            return create_error_reply(
                400, "Unsupported value: 'temperature' does not support 0 with this model."
            )
        if "logprobs" in call.body:
            return create_error_reply(403, "You are not allowed to request logprobs from this model")
        return (
            create_text_reply("No")
            if call.body["max_completion_tokens"] > 500
            else create_text_reply("", "length")
        )

    server, endpoint = start_server(handle_call)
    assert endpoint.ask(create_questions(5)) == endpoint.ask(create_questions(5)) == [Reply([0, 1], {})] * 5
    assert len(server.calls) == 5 + 6 + 2  # rejected parameters, and two truncated replies
    assert "thinks before it answers" in caplog.text and "used as votes" in caplog.text


def test_larger_thinking_budget_repeats_only_truncated_requests(create_endpoint, start_server, caplog):
    def handle_call(call):
        has_enough_tokens = call.body["max_tokens"] > (3000 if call.text == "9?" else 100)
        return (
            create_text_reply("<think>No</think>Yes")
            if has_enough_tokens
            else create_text_reply("<think>No", "length")
        )

    server, endpoint = start_server(handle_call)
    assert [reply.answers for reply in endpoint.ask(create_questions(10))] == [[1, 0]] * 9 + [[0, 0]]
    assert "raise lm.thinking_tokens" in caplog.text
    server.calls.clear()
    larger_budget_endpoint = create_endpoint(server.base_url, thinking_tokens=4000)
    assert larger_budget_endpoint.ask(create_questions(10))[9].answers == [1, 0]
    assert {call.text for call in server.calls} == {"9?"}


def test_retry_jitter_leaves_global_random_state_unchanged(start_server):
    responses = [create_error_reply(503, "Down")]
    server, endpoint = start_server(lambda call: responses.pop() if responses else create_valid_reply(call))
    random_state = random.getstate()
    assert endpoint.ask(create_questions(1)) == list_expected_replies(1)
    assert len(server.calls) == 2 and random.getstate() == random_state
