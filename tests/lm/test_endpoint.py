"""An endpoint's requests, reply cache and request cap."""

import asyncio
import json
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from cotrain.lm.contract import Question
from cotrain.lm.endpoint.model import Endpoint
from cotrain.types import UserError
from tests.mock_endpoint import (
    create_error_reply,
    create_text_reply,
    get_endpoint_settings,
)
from tests.numbered_questions import (
    PROMPT,
    create_questions,
    create_valid_reply,
    list_expected_replies,
)

UNUSED_URL = "http://127.0.0.1:1/v1"  # for tests that make no request
JOB_SCRIPT = """
import json, pathlib, signal, sys
from cotrain.lm.contract import Question
from cotrain.lm.endpoint.model import Endpoint
from cotrain.lm.prompts import Prompt
signal.signal(signal.SIGINT, signal.default_int_handler)
endpoint = Endpoint(**json.loads(sys.argv[1])).bind_context(cache_dir=pathlib.Path(sys.argv[2]))
endpoint.ask([Question(Prompt("{{ input }}?", ("Yes", "No")), {"text": str(n)}) for n in range(100)])
"""


def test_prompt_is_sent_unchanged_and_cached(start_server, caplog):
    server, endpoint = start_server()
    estimate = endpoint.estimate(create_questions(10) * 2)
    assert estimate.startswith("10 requests") and "5 input tokens and 130 output" in estimate
    assert endpoint.render(create_questions(1)[0]) == "0?" and not server.calls

    assert endpoint.ask(create_questions(10) * 2) == list_expected_replies(10) * 2
    assert estimate in caplog.text
    assert server.calls[1].body == {
        "model": "mock",
        "messages": [{"role": "user", "content": server.calls[1].text}],
        "stream": False,
        "max_tokens": 16,
        "temperature": 0,
        "logprobs": True,
        "top_logprobs": 20,
    }
    assert endpoint.ask(create_questions(10)) == list_expected_replies(10)
    assert len(server.calls) == 10
    assert "10 replies are already stored" in endpoint.estimate(create_questions(12))


@pytest.mark.parametrize(
    ("overrides", "affects_replies"),
    [
        ({"model": "other"}, True),
        ({"revision": "2"}, True),
        ({"extra_body": {"seed": 1}}, True),
        ({"spare_tokens": 1}, True),
        ({"concurrency": 1, "max_requests": 9, "timeout": 9, "retries": 0, "api_key_env": "UNSET"}, False),
        ({"price": (1, 2)}, False),
    ],
)
def test_identity_and_cache_key_depend_only_on_reply_settings(
    create_endpoint, start_server, overrides, affects_replies
):
    server, endpoint = start_server()
    other_endpoint = create_endpoint(server.base_url, **overrides)
    assert endpoint.ask(create_questions(1)) == other_endpoint.ask(create_questions(1))
    assert len(server.calls) == 1 + affects_replies
    assert (json.dumps(endpoint.identity) != json.dumps(other_endpoint.identity)) == affects_replies


def test_long_text_is_shortened_and_counted(start_server, caplog):
    server, endpoint = start_server(lambda _: create_text_reply("Yes"), max_characters=10)
    endpoint.ask([Question(PROMPT, {"text": text}) for text in ("x" * 500, "\ud83d")])
    assert [call.text for call in server.calls] == ["??", "xxxxxxxxx?"]
    assert "1 prompts were shortened" in caplog.text


def test_job_above_cap_is_rejected_before_any_request(start_server, create_endpoint):
    server, endpoint = start_server(max_requests=5)
    with pytest.raises(UserError, match=r"lm\.max_requests=6.*dataset\.limit"):
        endpoint.ask(create_questions(6))
    assert not server.calls
    endpoint.ask(create_questions(5))
    next_job_endpoint = create_endpoint(server.base_url, max_requests=5)  # cached replies do not count
    assert next_job_endpoint.ask(create_questions(10)) == list_expected_replies(10)


def test_requests_are_concurrent_inside_event_loop(start_server):
    barrier = threading.Barrier(8, timeout=30)

    def handle_call(call):
        if call.text != "0?":
            barrier.wait()
        return create_valid_reply(call)

    async def ask_in_coroutine():
        return start_server(handle_call, concurrency=8, retries=0)[1].ask(create_questions(17))

    assert asyncio.run(ask_in_coroutine()) == list_expected_replies(17)


def test_parallel_jobs_send_each_request_once(start_server, create_endpoint):
    server, _ = start_server()
    with ThreadPoolExecutor() as pool:
        replies = pool.map(lambda _: create_endpoint(server.base_url).ask(create_questions(30)), range(3))
    assert list(replies) == [list_expected_replies(30)] * 3
    assert len(server.calls) == 30


@pytest.mark.parametrize(("signal_number", "max_lost_count"), [(signal.SIGKILL, 7), (signal.SIGINT, 0)])
def test_killed_job_resumes(start_server, tmp_path, signal_number, max_lost_count):
    def handle_call(call):
        if call.text == "40?" and job.poll() is None:
            job.send_signal(signal_number)
            time.sleep(0.3)  # so that this reply is still pending
        elif len(server.calls) > 40 and job.poll() is None:
            time.sleep(0.1)
        return create_valid_reply(call)

    server, endpoint = start_server(handle_call)
    arguments = json.dumps(get_endpoint_settings(server.base_url, concurrency=4)), str(tmp_path)
    job = subprocess.Popen([sys.executable, "-c", JOB_SCRIPT, *arguments], stderr=subprocess.DEVNULL)
    assert job.wait(120) == -signal_number
    assert len(server.calls) < 100
    assert endpoint.ask(create_questions(100)) == list_expected_replies(100)
    assert 100 <= len(server.calls) <= 100 + max_lost_count


def test_request_cap_is_shared_through_command_directory(start_server, create_endpoint, tmp_path):
    server, _ = start_server(
        lambda call: create_error_reply(400, "too long") if call.text == "9?" else create_valid_reply(call)
    )
    create_job_endpoint = partial(create_endpoint, server.base_url, tmp_path / "command", max_requests=19)
    create_job_endpoint().ask(create_questions(10))  # the failed request is not paid for, and does not count
    with pytest.raises(UserError, match=r"11 requests after 9 .*lm\.max_requests=20"):
        create_job_endpoint(revision="2").ask(create_questions(11))
    create_job_endpoint(revision="2").ask(create_questions(10))
    assert len(server.calls) == 20


def test_unbound_endpoint_uses_default_cache_directory(start_server, tmp_path, monkeypatch):
    server, _ = start_server()
    endpoint = Endpoint(model="mock", base_url=server.base_url)
    monkeypatch.setenv("COTRAIN_CACHE", str(tmp_path / "default"))
    assert endpoint.ask(create_questions(2)) == list_expected_replies(2)
    assert (tmp_path / "default/replies.sqlite").exists()


def test_construction_touches_no_file_and_does_not_import_openai(tmp_path):
    script = JOB_SCRIPT.rsplit("endpoint.ask", 1)[0] + "assert 'openai' not in sys.modules"
    subprocess.run(
        [sys.executable, "-c", script, json.dumps(get_endpoint_settings(UNUSED_URL)), tmp_path / "new"],
        check=True,
    )
    assert not (tmp_path / "new").exists()
