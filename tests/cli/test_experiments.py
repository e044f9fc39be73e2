"""Baselines, launchers and custom components."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

ROOT = Path(__file__).parents[2]
GOLD_OVERRIDES = "dataset.label=gold", "dataset.test_path=tickets.csv"


def read_step_outputs(run_directory, step_name):
    return load_file(f"{run_directory}/{step_name}/outputs.safetensors")


def test_majority_vote_equals_mean_of_single_prompt_votes(cotrain, small_job):
    single_prompts = "baseline=single_prompt", "prompts.only=0,1,2", "run_dir=only${prompts.only}"
    cotrain("run", "-m", *small_job, "schedule.rounds=0", *single_prompts)
    cotrain("run", *small_job, "schedule.rounds=0", "baseline=majority_vote", "run_dir=vote")
    vote_counts = sum(
        np.eye(3)[read_step_outputs(f"only{index}", "rounds/0/prompt_model")["pool"].argmax(axis=1)]
        for index in range(3)
    )
    assert vote_counts.max(axis=1).min() < 3
    np.testing.assert_allclose(
        read_step_outputs("vote", "rounds/0/prompt_model")["pool"], vote_counts / 3, atol=0.01
    )
    assert "from 0 to 2" in cotrain("run", *small_job, "prompts.only=3").text


def test_snorkel_weights_votes_independently_of_seed(cotrain, small_job):
    job = *small_job, *GOLD_OVERRIDES, "schedule.rounds=0"
    status, text = cotrain("run", "-m", *job, "baseline=snorkel", "seed=0,1", "run_dir=snorkel${seed}")
    assert status == 0 and "2 of 2 jobs finished" in text
    cotrain("run", *job, "baseline=majority_vote", "run_dir=vote")
    snorkel_probs, other_seed_probs, majority_probs = (
        read_step_outputs(run, "rounds/0/prompt_model")["pool"] for run in ("snorkel0", "snorkel1", "vote")
    )
    is_unanimous = majority_probs.max(axis=1) > 0.9
    assert (
        is_unanimous.any()
        and (snorkel_probs.argmax(axis=1) == majority_probs.argmax(axis=1))[is_unanimous].all()
    )
    assert np.array_equal(snorkel_probs, other_seed_probs) and not np.allclose(
        snorkel_probs, majority_probs, atol=0.05
    )


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("prompts.count=2", "at least 3 prompts, and this run has 2"),
        ("prompts.only=1", "at least 3 prompts, and this run has 1"),
        ("mode=full", "Use mode=partial"),
    ],
)
def test_invalid_snorkel_settings_are_rejected_before_scoring(cotrain, small_job, setting, message):
    status, text = cotrain("run", *small_job, "baseline=snorkel", "cache_dir=cold", setting)
    assert status == 1 and message in text and not Path("cold/scores").exists()


def test_missing_snorkel_extra_is_reported_before_scoring(cotrain, small_job, monkeypatch):
    monkeypatch.setitem(sys.modules, "snorkel", None)
    status, text = cotrain("run", *small_job, "baseline=snorkel", "cache_dir=cold")
    assert status == 1 and "pip install '.[snorkel]'" in text and not Path("cold/scores").exists()


def test_k_shot_uses_one_prompt_with_four_demonstrations(cotrain, small_job):
    text = cotrain("preview", *small_job, *GOLD_OVERRIDES, "baseline=k_shot").text
    assert "Prompt 1 of 1" in text and text.count("Options:") == 5 and "model sees 56" in text


def test_training_baselines_use_expected_rows_and_models(cotrain, small_job):
    job = [setting for setting in small_job if not setting.startswith("schedule")]
    cotrain("run", *job, "baseline=distillation", "run_dir=distillation")
    cotrain("run", "-m", *small_job, "baseline=none,self_training,random_selection", "run_dir=${baseline}")
    distilled_outputs = read_step_outputs("distillation", "rounds/1/encoder")
    assert len(distilled_outputs["train"]) == 60 and not Path("distillation/rounds/2").exists()
    np.testing.assert_array_equal(
        distilled_outputs["teacher"], read_step_outputs("distillation", "rounds/0/prompt_model")["pool"]
    )
    assert Path("self_training/rounds/1/prompt_model/classifier.json").exists()
    confident_rows, random_rows = (
        read_step_outputs(run, "rounds/1/encoder")["train"] for run in ("none", "random_selection")
    )
    assert len(confident_rows) == len(random_rows) and set(confident_rows) != set(random_rows)


def test_ceiling_is_labelled_and_changes_no_other_score(cotrain, small_job, write_csv, messages):
    # A test row that is in the pool is not scored, so these are near-duplicates of the pool's rows.
    write_csv("test.csv", [("body", "gold"), *((f"{text} Thanks.", gold) for text, gold in messages[:30])])
    job = *small_job, "dataset.label=gold", "dataset.test_path=test.csv"
    text = cotrain("run", *job, "baseline=ceiling", "run_dir=ceiling").text
    cotrain("run", *job, "run_dir=plain")
    ceiling_scores, plain_scores = (
        json.loads(Path(run, "summary.json").read_text())["test"] for run in ("ceiling", "plain")
    )
    assert "GOLD" in text
    assert ceiling_scores["ceiling_encoder"]["accuracy"] > 0.95 > ceiling_scores["distilled"]["accuracy"]
    assert {name: ceiling_scores[name] for name in plain_scores} == plain_scores
    assert "trained on gold labels" in cotrain("report", "ceiling").text
    assert "dataset.label" in cotrain("run", *small_job, "baseline=ceiling").text


def test_parallel_jobs_load_language_model_once(start_command, small_job, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    job = *small_job, "dataset.limit=20", "schedule.rounds=1", "cache_dir=cold", "device=cpu"
    process = start_command("run", "-m", *job, "seed=0,1", "launcher=joblib")
    text = process.communicate()[0]
    assert process.returncode == 0 and "2 of 2 jobs finished" in text, text
    logs = "".join(path.read_text() for path in Path("outputs").glob("*/run.log"))
    assert logs.count("Loading google/flan-t5-small") == logs.count("Loading sentence-transformers") - 1 == 1
    assert sorted(re.findall(r"uses GPU (\d)", text)) == ["0", "1"]


def test_documented_custom_components_run(cotrain, small_job, workdir, monkeypatch):
    command = re.search(r"PYTHONPATH=(\S+) cotrain (.*)", (ROOT / "docs/extending.md").read_text())
    (workdir / "scripts").symlink_to(ROOT / "scripts")
    monkeypatch.syspath_prepend(command[1])
    assert cotrain(*command[2].split(), "recipe=robust", "lm=flan_t5_small", "run_dir=run").status == 0
    assert np.load("run/rounds/5/encoder/counts.npy").shape == (3, 2048)
    assert len(read_step_outputs("run", "rounds/1/prompt_model")["train"]) == 12
