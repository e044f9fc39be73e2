"""End-to-end runs with an endpoint, from the input file to the exported classifier."""

import csv
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file

import cotrain as package
from tests.llama_server import MODEL, needs_llama_server, start_llama_server
from tests.mock_endpoint import MockEndpoint, create_error_reply, create_text_reply, create_token_reply


def get_endpoint_overrides(url, model="mock"):
    return "lm=openai", f"lm.base_url={url}", f"lm.model={model}"


@pytest.fixture
def server(messages):
    """A mock endpoint that returns the gold class of each of `messages`."""

    def create_reply(call):
        gold = next((gold for text, gold in messages if text in call.text), None)
        return create_token_reply(
            {name: 0.8 if name == gold else 0.1 for name in ("billing", "delivery", "account")}
        )

    with MockEndpoint(create_reply) as mock:
        yield mock


@needs_llama_server
def test_llama_server_run_matches_local_scorer_and_exports(cotrain, small_job, tmp_path_factory, messages):
    job = [
        *small_job,
        "dataset.labels=[other,delivery]",
        "dataset.limit=10",
        "prompts.answers={other: 'No', delivery: 'Yes'}",
        "prompts.templates=Message: {{ input }}\nDoes the message mention a parcel? Answer Yes or No.",
    ]
    with start_llama_server(tmp_path_factory.getbasetemp()) as url:
        status, text = cotrain("run", *job, *get_endpoint_overrides(url, "smollm2"), "run_dir=served")
    assert status == 0 and "13 requests" in text
    cotrain("run", *job, f"lm.model={MODEL}", "dtype=float32", "schedule.rounds=0", "run_dir=local")
    served_probs, local_probs = (
        load_file(f"{run}/baselines/prompt_raw/outputs.safetensors")["pool"] for run in ("served", "local")
    )
    assert np.ptp(local_probs[:, 0]) > 0.05
    np.testing.assert_allclose(served_probs, local_probs, atol=0.01)

    assert cotrain("export", "served", "model").status == 0
    assert cotrain("predict", "model", "tickets.csv", "-o", "out.csv").status == 0
    export_table, run_table = pd.read_csv("out.csv"), pd.read_csv("served/predictions/pool.csv")
    assert export_table["body"].tolist() == [text for text, _ in messages]
    np.testing.assert_allclose(export_table["p_delivery"], run_table["p_delivery"], atol=0.03)


def test_replies_are_cached_and_api_key_is_not_written(cotrain, small_job, server, workdir, monkeypatch):
    monkeypatch.setenv("OWN_KEY", "sk-very-secret")
    job = *small_job, *get_endpoint_overrides(server.base_url), "lm.api_key_env=OWN_KEY", "cache_dir=cache"
    status, preview = cotrain("preview", *job)
    assert status == 0 and len(server.calls) == 15 and not Path("outputs").exists()
    assert "Prompt 3 of 3" in preview and "189 requests" in preview and "100%, 100%, 100%" in preview
    status, text = cotrain("run", "-m", *job, "seed=0,1")
    assert status == 0 and len(server.calls) == 189
    assert server.calls[0].headers["authorization"] == "Bearer sk-very-secret"
    assert "very-secret" not in preview + text
    assert not [path for path in workdir.rglob("*") if path.is_file() and b"very-secret" in path.read_bytes()]


def test_large_file_is_sampled_and_max_requests_is_enforced(cotrain, small_job, write_csv, server):
    write_csv("tickets.csv", [("body",), *((f"ticket number {index}",) for index in range(5000))])
    job = *small_job, *get_endpoint_overrides(server.base_url)
    assert "4,509 requests" in cotrain("preview", *job).text
    request_count = len(server.calls)
    status, text = cotrain("run", *job, "dataset.limit=null")
    assert status == 1 and "lm.max_requests" in text and len(server.calls) == request_count


def test_abstentions_and_failed_rows_are_excluded_from_training(cotrain, small_job, messages):
    def create_reply(call):
        index = next((row for row, (text, _) in enumerate(messages) if text in call.text), 3)
        if index == 7:
            return create_error_reply(400, "The prompt was filtered.", "content_filter")
        return create_text_reply("I cannot tell" if index < 3 else f"{messages[index][1].title()}.")

    with MockEndpoint(create_reply) as server:
        status, text = cotrain("run", *small_job, *get_endpoint_overrides(server.base_url), "run_dir=run")
    assert status == 0 and "votes" in text and text.count("The prompt was filtered") == 1
    assert "9 of 186 replies are abstentions" in text  # 3 rows; content-free replies are not counted
    assert not {0, 1, 2, 7} & set(load_file("run/rounds/1/encoder/outputs.safetensors")["train"])
    predictions = pd.read_csv("run/predictions/pool.csv")["prediction"]
    assert (predictions == [gold for _, gold in messages]).mean() > 0.85 and predictions.notna().all()


def test_run_fails_when_every_reply_is_an_abstention(cotrain, small_job):
    with MockEndpoint(lambda call: create_text_reply("I cannot tell")) as server:
        status, text = cotrain("run", *small_job, *get_endpoint_overrides(server.base_url), "run_dir=run")
    assert (
        status == 1 and "usable answer for no training row" in text and not Path("run/summary.json").exists()
    )


def test_endpoint_run_supports_77_classes(cotrain, workdir):
    from cotrain.cli.config import compose_config

    classes = list(compose_config(["dataset=banking77"]).dataset.labels)
    rows = [
        (f"{prefix} {name.replace('_', ' ')}", name)
        for name in classes
        for prefix in ("Help me:", "Why", "So,")
    ]
    (workdir / "banking77").mkdir()
    (workdir / "banking77/train.jsonl").write_text(
        "".join(json.dumps({"text": text}) + "\n" for text, _ in rows)
    )

    def create_reply(call):
        name = max((name for text, name in rows if text in call.text), key=len, default="none")
        return create_token_reply(*({f" {word}": 0.9, " the": 0.05} for word in name.split("_")))

    with MockEndpoint(create_reply) as server:
        job = (
            "recipe=robust",
            "dataset=banking77",
            "data_dir=.",
            "encoder=minilm",
            "schedule.rounds=2",
            "run_dir=run",
        )
        assert cotrain("run", *job, *get_endpoint_overrides(server.base_url)).status == 0
    with Path("run/predictions/pool.csv").open() as file:
        predictions = [row["prediction"] for row in csv.DictReader(file)]
    assert np.mean([predicted == name for predicted, (_, name) in zip(predictions, rows, strict=True)]) > 0.9


def test_train_function_matches_command(cotrain, small_job, server, messages):
    texts = [text for text, _ in messages]
    model_overrides = [item for item in small_job if not item.startswith(("dataset", "lm"))]
    settings = *model_overrides, *get_endpoint_overrides(server.base_url)
    labels = {"delivery": "parcels", "billing": "money", "account": ""}
    model = package.train(pd.Series(texts), labels, *settings, "run_dir=api", question="Which team?")
    assert (
        "billing: money" in "".join(call.text for call in server.calls)
        and "Which team?" in server.calls[0].text
    )
    assert model.predict(["My parcel never arrived", "You charged my card twice", ""]) == [
        "delivery",
        "billing",
        None,
    ]
    np.testing.assert_array_equal(package.load("api").predict_proba(texts), model.predict_proba(texts))
    description_overrides = (
        "dataset.question=Which team?",
        "dataset.descriptions={delivery: parcels, billing: money}",
    )
    cotrain("run", *small_job, *settings, *description_overrides, "run_dir=command")
    assert Path("api/predictions/pool.csv").read_text() == Path("command/predictions/pool.csv").read_text()
    with pytest.raises(package.UserError, match="two or more"):
        package.train(texts, "billing")
