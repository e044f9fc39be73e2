"""A sweep of six jobs: shared caches, and resuming after SIGKILL."""

import os
import signal
import sys
from pathlib import Path

import pytest
import torch

# The command imports this module as its selector. It logs every batch that a model embeds, and sends
# SIGKILL at the seed and coverage in KILL_AT.
SPY_SELECTOR_SOURCE = """
import os, signal, torch

def append_log(*fields):
    with open(os.environ["BATCH_LOG"], "a") as file:
        print(*fields, file=file)

def record_embedding(tokens, weight, *args, embedding=torch.nn.functional.embedding):
    if len(weight) > 1000:  # token embeddings, not position embeddings
        append_log({30522: "encoder"}.get(len(weight), "lm"), len(tokens))
    return embedding(tokens, weight, *args)

torch.nn.functional.embedding = record_embedding

def create_selector(seed, **unused):
    append_log("job")
    def select_rows(predictions, coverage):
        if os.environ["KILL_AT"] == f"{seed} {coverage:.1f}":
            os.kill(os.getpid(), signal.SIGKILL)
        return predictions.confidence.argsort()[-int(coverage * len(predictions)):]
    return select_rows
"""


def read_batches(name):
    """Return the (model, row count) of each batch, for each started job."""
    jobs = Path(f"{name}.batches").read_text().split("job\n")[1:]
    return [[line.split() for line in job.splitlines()] for job in jobs]


def read_outputs(name):
    return {path.relative_to(name): path.read_bytes() for path in Path(name).rglob("outputs.safetensors")}


def extract_table(text):
    """Return the sweep's table. The log follows it, because `text` has stdout before stderr."""
    return text[text.index("Test accuracy") : text.index("Job 1:")]


@pytest.fixture
def spy_selector(workdir, monkeypatch):
    """Make the spy importable in this process and in subprocesses, and remove its patch after the test."""
    (workdir / "spy_selector.py").write_text(SPY_SELECTOR_SOURCE)
    monkeypatch.setenv("PYTHONPATH", str(workdir), prepend=os.pathsep)
    monkeypatch.syspath_prepend(workdir)
    monkeypatch.setattr(torch.nn.functional, "embedding", torch.nn.functional.embedding)
    yield
    sys.modules.pop("spy_selector", None)


def test_sweep_runs_each_model_once_and_resumes_after_sigkill(
    cotrain, start_command, small_job, get_tiny_model, spy_selector, monkeypatch
):
    sweep = [
        *small_job,
        "dataset.label=gold",
        "dataset.test_path=tickets.csv",
        f"lm.model={get_tiny_model('t5')}",
        f"encoder.model={get_tiny_model('bert')}",
        "encoder.max_tokens=32",
        "encoder.new_head_lr=0.05",
        "encoder.train.min_steps=6",
        "selection.encoder._target_=spy_selector.create_selector",
        "schedule.step=0.1",
        "seed=0,1,2",
        "schedule.initial=0.2,0.6",
    ]

    def prepare_sweep(name, kill_at=""):
        monkeypatch.setenv("BATCH_LOG", f"{name}.batches")
        monkeypatch.setenv("KILL_AT", kill_at)
        directories = f"cache_dir={name}-cache", f"run_dir={name}/${{seed}}-${{schedule.initial}}"
        return "run", "-m", *sweep, *directories

    killed_process = start_command(*prepare_sweep("killed", kill_at="1 0.3"))  # the third job's second round
    text = killed_process.communicate()[0]
    assert killed_process.returncode == -signal.SIGKILL, text
    assert len(list(Path("killed").glob("*/summary.json"))) == 2
    step_mtimes = {path: path.stat().st_mtime_ns for path in Path("killed").rglob("step.json")}
    assert Path("killed/1-0.2/rounds/1/encoder/step.json") in step_mtimes

    resumed_output, reference_output = (
        cotrain(*prepare_sweep(name)).text for name in ("killed", "reference")
    )
    assert "6 of 6 jobs finished" in reference_output, reference_output
    first_job, *other_jobs = read_batches("reference")
    assert sum(int(row_count) for model, row_count in first_job if model == "encoder") == 60
    assert any(model == "lm" for model, _ in first_job) and other_jobs == [[]] * 5

    assert resumed_output.count("already finished") == 2 and resumed_output.count("Resuming") == 1
    assert step_mtimes == {path: path.stat().st_mtime_ns for path in step_mtimes}
    assert read_batches("killed") == [first_job] + [[]] * (2 + 6)
    assert extract_table(resumed_output) == extract_table(reference_output)
    assert read_outputs("killed") == read_outputs("reference")
    results = {data for path, data in read_outputs("reference").items() if path.match("rounds/2/encoder/*")}
    assert len(results) == 6  # all distinct, so the comparison detects swapped results
