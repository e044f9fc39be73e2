"""API keys and row text reach only the named server, and no log or file."""

import json
import re
from urllib.parse import quote

import pytest

from cotrain.experiment.components import prepare_component
from cotrain.lm.contract import Question, Reply
from cotrain.lm.endpoint.access import find_key, is_loopback
from cotrain.lm.endpoint.redaction import mask_prompt_text
from cotrain.storage.hashing import compute_digest
from cotrain.storage.store import Store
from cotrain.types import UserError
from tests.mock_endpoint import (
    create_error_reply,
    create_text_reply,
    get_endpoint_settings,
)
from tests.numbered_questions import (
    MISSING_REPLY,
    PROMPT,
    create_questions,
    create_valid_reply,
    list_expected_replies,
)

API_KEY = "sk-test-0123456789abcdef"
UNUSED_URL = "http://127.0.0.1:1/v1"  # for tests that make no request


def test_openai_variables_are_not_sent_to_other_hosts(start_server, monkeypatch):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", API_KEY)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"X-Secret: {API_KEY}\nAuthorization: Bearer {API_KEY}")
    server, endpoint = start_server()
    endpoint.ask(create_questions(1))
    assert API_KEY not in str(server.calls) and "authorization" not in server.calls[0].headers

    assert find_key("https://api.openai.com/v1", None) == API_KEY
    for base_url in (
        "http://api.openai.com/v1",
        "https://api.openai.com.example/v1",
        "https://xapi.openai.com",
    ):
        assert find_key(base_url, None) == ""


def test_api_key_is_sent_and_never_logged_or_stored(start_server, monkeypatch, tmp_path, caplog):
    responses = {
        "1?": create_text_reply(f"Yes {API_KEY}"),
        "2?": create_error_reply(400, f"Bad {API_KEY}"),
        "10?": create_error_reply(401, "Bad sk-te****cdef"),
    }
    server, endpoint = start_server(
        lambda call: responses.get(call.text) or create_valid_reply(call), api_key_env="MY_KEY"
    )
    with pytest.raises(UserError, match="MY_KEY is not set"):
        endpoint.ask(create_questions(10))
    monkeypatch.setenv("MY_KEY", f"{API_KEY}\n")
    endpoint.ask(create_questions(10))
    with pytest.raises(UserError, match=r"Bad \[key\]\)"):
        endpoint.ask(create_questions(11))
    assert server.calls[0].headers["authorization"] == f"Bearer {API_KEY}"
    assert "Bad [key]" in caplog.text and API_KEY not in caplog.text + repr(endpoint)
    assert not any(API_KEY.encode() in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())


def test_reply_cached_under_unmasked_secret_is_reused(start_server, tmp_path):
    server, endpoint = start_server(extra_body={"api_key": API_KEY})
    description = {"base_url": server.base_url, "model": "mock", "revision": "", "top_logprobs": 20}
    key = compute_digest("endpoint", 1, description | {"extra_body": {"api_key": API_KEY}}, ["0?", 13])
    completion = {"text": "No", "thought": False, "finish_reason": "stop", "positions": []}
    Store(tmp_path / "replies.sqlite").put({key: completion})
    assert endpoint.ask(create_questions(1)) == [Reply([0, 1], {})] and not server.calls
    assert API_KEY not in json.dumps(endpoint.identity) + repr(endpoint)


@pytest.mark.parametrize("encode", [str, ascii, json.dumps, quote, str.upper, lambda text: text[:14] + "..."])
@pytest.mark.parametrize(
    "row", ["Mr Li, 12 Elm St\nl.li@mail.example", "我的订单还没有到，请退款", "Zoë hates it 😡"]
)
def test_echoed_row_text_is_masked(row, encode):
    masked = mask_prompt_text(f"Invalid input: {encode(row)} (code 7)", f"Text: {row}\nAnswer:")
    assert re.fullmatch(r"Invalid input: \W+ \(code 7\)", masked), masked


def test_echoed_row_text_does_not_affect_error_kind(start_server):
    text = "why is my credit balance so low"
    _, endpoint = start_server(
        lambda call: (
            create_error_reply(400, f"Bad: {call.text}") if text in call.text else create_valid_reply(call)
        )
    )
    assert endpoint.ask([*create_questions(9), Question(PROMPT, {"text": text})]) == [
        *list_expected_replies(9),
        MISSING_REPLY,
    ]


def test_loopback_hosts_are_recognized():
    hosts = "localhost", "LOCALHOST.", "llm.localhost", "127.0.0.2", "127.1", "[::1]", "0.0.0.0"
    assert all(is_loopback(f"http://{host}:8000/v1") for host in hosts)
    assert not any(is_loopback(f"http://{host}/v1") for host in ("localhost.example", "192.0.2.1", "gpu1"))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("base_url", f"http://me:{API_KEY}@127.0.0.1/v1"),
        ("base_url", f"http://127.0.0.1/v1?key={API_KEY}"),
        ("base_url", "localhost:8000"),
        ("base_url", "http://127.0.0.1:port/v1"),
        ("api_key_env", API_KEY),
        ("model", ""),
        ("concurrency", 0),
        ("price", [1]),
        ("price", [1, -1]),
        ("retries", 1.5),
        ("timeout", "long"),
        ("max_failure_rate", 2),
        ("extra_body", {"stream": True}),
    ],
)
def test_invalid_settings_are_rejected_without_echoing_secrets(tmp_path, name, value):
    with pytest.raises(UserError, match=f"lm.{name}") as error:
        block = get_endpoint_settings(UNUSED_URL) | {"_target_": "cotrain.Endpoint", name: value}
        prepare_component("lm", block)({"cache_dir": tmp_path})
    assert API_KEY not in str(error.value)
