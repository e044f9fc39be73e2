"""Hydra settings, sweep syntax, replays, and overrides that would have no effect."""

import json
import shlex
from pathlib import Path

import pytest
import yaml

from cotrain.cli.config import Composer
from cotrain.cli.sweep import compose_command
from tests.mock_endpoint import MockEndpoint, create_error_reply, create_token_reply

SECRET = "correct-horse-battery"

LABEL_MODEL_SOURCE = """
import numpy as np
from cotrain.types import Predictions

class AlternatingView:
    def __init__(self, classes):
        self.class_count = len(classes)
    def initial(self, pool):
        return self
    def predict(self, examples):
        return Predictions(np.eye(self.class_count, dtype="float32")[[row.id % 2 for row in examples]])
    def save(self, directory):
        (directory / "alternating").touch()
"""


@pytest.fixture
def dataset(write_csv):
    write_csv("rows.csv", [("body",), *((f"row number {index}",) for index in range(8))])
    return [
        "recipe=robust",
        "dataset=file",
        "dataset.path=rows.csv",
        "dataset.labels=[yes,no]",
        "schedule.rounds=0",
    ]


@pytest.fixture
def precomputed_job(dataset, write_csv):
    """Overrides for a run that loads no model."""
    write_csv("probs.csv", [("id", "p_yes", "p_no"), *((index, index % 2, 0.5) for index in range(8))])
    return [*dataset, "lm=precomputed", "lm.path=probs.csv"]


@pytest.fixture
def server():
    def create_reply(call):
        probability = 0.9 if any(f"number {digit}" in call.text for digit in "0246") else 0.1
        return create_token_reply({"yes": probability, "no": 1 - probability})

    with MockEndpoint(create_reply) as mock:
        yield mock


@pytest.fixture
def endpoint_job(dataset, server):
    return [*dataset, "lm=openai", f"lm.base_url={server.base_url}", "lm.model=mock", "cache_dir=cache"]


def write_config(name, text):
    path = Path("conf", f"{name}.yaml")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def read_configs(directory):
    paths = sorted(Path(directory).rglob("config.yaml"))
    return {path.parent.as_posix(): yaml.safe_load(path.read_text()) for path in paths}


def read_seeds(directory):
    return {name: config["seed"] for name, config in read_configs(directory).items()}


def find_files_containing(text):
    return [path for path in Path().rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def test_multirun_mode_sweeps_without_the_flag(cotrain, precomputed_job):
    status, text = cotrain(
        "run", *precomputed_job, "hydra.mode=MULTIRUN", "seed=sort(range(0,5,2),reverse=true)"
    )
    assert status == 0 and "3 of 3 jobs finished" in text
    assert text.index("seed=4") < text.index("seed=2") < text.index("seed=0")
    assert sorted(read_seeds("outputs").values()) == [0, 2, 4]


def test_experiment_file_sweeps_into_its_directory(cotrain, precomputed_job):
    write_config(
        "experiment/grid",
        "# @package _global_\n"
        "hydra:\n"
        "  mode: MULTIRUN\n"
        "  run: {dir: single}\n"
        "  sweep: {dir: grid}\n"
        "  sweeper: {params: {seed: '3,5', dataset.question: 'Read this, then answer'}}\n",
    )
    job = "--config-dir=conf", *precomputed_job, "+experiment=grid"
    status, text = cotrain("run", *job)
    assert status == 0 and "2 of 2 jobs finished" in text
    assert read_seeds(".") == {"grid/0": 3, "grid/1": 5}
    assert read_configs("grid")["grid/1"]["dataset"]["question"] == "Read this, then answer"
    assert cotrain("run", *job, "seed=7", "hydra.sweep.subdir=seed ${seed} (${hydra.job.num})").status == 0
    assert read_seeds(".") == {"grid/0": 3, "grid/1": 5, "grid/seed 7 (0)": 7}
    assert "Add -m" in cotrain("run", *job, "hydra.mode=RUN").text
    assert "expand to 2 jobs" in cotrain("preview", *job).text


def test_hydra_run_dir_is_the_run_directory(cotrain, precomputed_job):
    assert cotrain("run", *precomputed_job, "hydra.run.dir=runs/${seed}", "hydra.job.chdir=false").status == 0
    assert read_seeds(".") == {"runs/0": 0} and Path("runs/0/summary.json").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("hydra.job.chdir=true", "hydra.job.chdir. Set run_dir"),
        ("hydra.output_subdir=.hydra", "hydra.output_subdir"),
        ("+hydra.job.env_set.A=1", "Export the variables"),
        ("hydra/job_logging=default", "run.log"),
        ("hydra.help.header=x", "does not support hydra.help.header"),
        ("hydra.sweep.dir=a", "Add -m"),
        ("launcher=joblib", "Add -m"),
        ("-m hydra.run.dir=a", "Set hydra.sweep.dir"),
        ("-m hydra.sweep.subdir=a", "Set hydra.sweep.dir too"),
        ("-m hydra.mode=RUN", "contradicts"),
        ("hydra.mode=SOMETIMES", "MULTIRUN"),
        ("hydra.run.dir=a run_dir=b", "both set the run directory"),
        ("-m seed=0,1 run_dir=a", "Several jobs would write to a"),
        ("-m launcher=in_turn,joblib", "differs between the jobs"),
        ("-m seed=range(0,0)", "no values"),
        ("-m seed=interval(0,1)", "use range()"),
        ("-m seed=-1,-2 launcher=slurm", "seed: input should be greater"),
        ("seed=range(2)", "Sweep with -m"),
        ("adapter=lora", "mode=partial trains no adapter"),
        ("+adapter.typo=1", "mode=partial trains no adapter"),
        ("mode=full selector@selection.label_model=random", "mode=full has no label model"),
        ("selector=random", "selector@selection.encoder"),
        ("label_model=liner", "The choices are: linear"),
        ("~label_model", "label_model=..."),
        ("--config-name=other", "no config other.yaml"),
    ],
)
def test_unsupported_setting_is_rejected_before_any_write(cotrain, workdir, arguments, message):
    status, text = cotrain("run", *arguments.split())
    assert status == 1 and message in text and "Traceback" not in text
    assert not list(workdir.iterdir())


def test_unsupported_setting_in_config_file_is_rejected(cotrain):
    write_config("experiment/moved", "# @package _global_\nhydra: {job: {chdir: true}}\n")
    status, text = cotrain("run", "--config-dir=conf", "+experiment=moved")
    assert status == 1 and "hydra.job.chdir" in text
    write_config("config", "seed: 1\n")
    status, text = cotrain("run", "--config-dir=conf", "--config-name=config")
    assert status == 1 and "name of a built-in config" in text


def test_unused_values_are_reported_unless_some_job_uses_them(cotrain, precomputed_job, captured_log):
    compose_command(
        Composer(), ["mode=partial,full", "adapter=lora", "adapter.train.epochs=1"], multirun=True
    )
    assert not captured_log.records
    status, text = cotrain("run", *precomputed_job, "adapter.train.epochs=1", "encoder=minilm")
    assert status == 0 and "mode=partial trains no adapter: adapter.train.epochs." in text
    assert "schedule.rounds=0 trains no model: encoder." in text


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("dataset.question=Read this, then pick a team", ["Read this, then pick a team"]),
        ("dataset.question=red,green or blue?", ["red,green or blue?"]),
        ("dataset.question='Which, if any?',\"Why?\"", ["Which, if any?", "Why?"]),
        ("dataset.question=choice(Which,Why)", ["Which", "Why"]),
        ("prompts.templates={{ input }}, {{ question }}", [["{{ input }}, {{ question }}"]]),
        ("prompts.templates=Read, then answer", [["Read, then answer"]]),
        ("prompts.templates=['{{ a }}, b'],['c']", [["{{ a }}, b"], ["c"]]),
        ("+dataset.descriptions.billing=charges,refunds", ["charges,refunds"]),
        ("dataset.labels=spam,ham", [["spam", "ham"]]),
        ("dataset.labels=[true,01],[é,b?]", [["true", "01"], ["é", "b?"]]),
        ("dataset.path=01,café (1).csv", ["01", "café (1).csv"]),
        ("dataset.path=Tickets, March.csv", ["Tickets, March.csv"]),
        ("dataset.path=a,b.csv", ["a,b.csv"]),
        ("dataset.text=Größe,Ticket body", ["Größe", "Ticket body"]),
        ("+lm.system=Be brief, please", ["Be brief, please"]),
        ("seed=0, 1", [0, 1]),
        ("seed=sort(range(5,0,-2))", [1, 3, 5]),
        ("seed=sort(sweep=range(1,9,3),reverse=true)", [7, 4, 1]),
        ("recipe=glob([pap*,auth*])", ["authors", "paper"]),
    ],
)
def test_sweep_override_expands_to_expected_values(workdir, override, expected):
    Path("a,b.csv").touch()
    values = [job.settings for job in compose_command(Composer(), [override], multirun=True).jobs]
    for name in override.lstrip("+").partition("=")[0].split("."):
        values = [value[name] for value in values]
    assert values == expected


def test_label_model_is_a_config_group(cotrain, precomputed_job, workdir, monkeypatch):
    Path("alternating_view.py").write_text(LABEL_MODEL_SOURCE)
    monkeypatch.syspath_prepend(workdir)
    write_config("label_model/mine", "_target_: alternating_view.AlternatingView\n")
    job = "--config-dir=conf", *precomputed_job
    for index, choice in enumerate([["label_model=mine"], ["~label_model", "+label_model=mine"]]):
        status, text = cotrain("run", *job, *choice, f"run_dir=run{index}")
        assert status == 0 and Path(f"run{index}/rounds/0/prompt_model/alternating").exists(), text
    for conflict in (["baseline=majority_vote"], ["mode=full"]):
        status, text = cotrain("run", *job, "label_model=mine", *conflict)
        assert status == 1 and conflict[0] in text


def test_run_directory_is_replayed(cotrain, precomputed_job):
    assert (
        cotrain("run", *precomputed_job, "seed=3", "dataset.question=Is ${x} 01?", "run_dir=first").status
        == 0
    )
    replay = "run", "--config-dir=first", "--config-name=config"
    assert "already finished" in cotrain(*replay).text
    assert cotrain(*replay, "run_dir=second").status == 0
    configs = read_configs(".")
    assert configs["second"] == configs["first"] | {"run_dir": "second"}
    assert len({json.loads(Path(name, "run.json").read_text())["hash"] for name in configs}) == 1
    assert "does not use the group encoder" in cotrain(*replay, "encoder=minilm").text
    status, text = cotrain("run", "--config-dir=first")
    assert status == 1 and "--config-name=config" in text


def test_replay_requires_base_url_and_secrets(cotrain, endpoint_job, server):
    secret = f"lm.extra_body.api_key={SECRET}"
    assert cotrain("run", *endpoint_job, f"+{secret}", "run_dir=first").status == 0
    replay = "run", "--config-dir=first", "--config-name=config", "run_dir=second"
    assert "lm.base_url=URL" in cotrain(*replay).text
    assert "lm.extra_body.api_key=..." in cotrain(*replay, f"lm.base_url={server.base_url}").text
    request_count = len(server.calls)
    assert cotrain(*replay, f"lm.base_url={server.base_url}", secret).status == 0
    assert len(server.calls) == request_count and Path("second/summary.json").exists()


@pytest.mark.parametrize(
    "arguments",
    [
        f"run +lm.extra_body.api_key={SECRET} --cfg all",
        f"run +lm.extra_body.api_key={SECRET},{SECRET}2",
        f"run lm.extra_body={{api_key:{SECRET}}}",
        f"run +lm.password=1 +lm.password={SECRET}",
        f"run +lm.max_tokens={{token:{SECRET}}} ++lm.max_tokens={{token:{SECRET}}}",
        f"run -m launcher=slurm 'hydra.launcher.setup=[export API_KEY={SECRET}]'",
        f"preview +lm.extra_body={{api_key:{SECRET}}}",
        f"reproduce table1 --list --profile=cpu dataset=rte seed=0 +lm.extra_body.api_key={SECRET}",
    ],
)
def test_messages_contain_no_secret(cotrain, arguments):
    text = cotrain(*shlex.split(arguments)).text
    assert text and SECRET not in text and "Traceback" not in text and not find_files_containing(SECRET)


def test_sweep_redacts_a_secret_that_the_server_echoes(cotrain, endpoint_job, server):
    server.respond = lambda call: create_error_reply(401, f"{call.body['api_key']} is not valid")
    directories = "hydra.sweep.dir=out", "hydra.sweep.subdir=${hydra.job.override_dirname}"
    status, text = cotrain("run", "-m", *endpoint_job, f"+lm.extra_body.api_key={SECRET}", *directories)
    assert status == 1 and "is not valid" in text and SECRET not in text
    assert not find_files_containing(SECRET) and not any(SECRET in str(path) for path in Path().rglob("*"))


@pytest.mark.parametrize("launcher", ["launcher=in_turn", "launcher=joblib", "hydra/launcher=submitit_local"])
def test_jobs_share_the_request_cap_and_write_no_secret(
    cotrain, start_command, endpoint_job, server, launcher
):
    write_config("experiment/keyed", f"# @package _global_\nlm:\n  extra_body:\n    api_key: {SECRET}-1\n")
    sweep = "dataset.question='One, or two?','Three?'", "prompts.count=1", "lm.max_requests=18"
    secrets = "--config-dir=conf", "+experiment=keyed", f"+lm.extra_body.password={SECRET}-2"
    command = "run", "-m", *endpoint_job, *sweep, *secrets, launcher
    text = cotrain(*command).text if "in_turn" in launcher else start_command(*command).communicate()[0]
    assert "1 of 2 jobs finished" in text and 8 <= len(server.calls) <= 18, text
    assert {(call.body["api_key"], call.body["password"]) for call in server.calls} == {
        (f"{SECRET}-1", f"{SECRET}-2")
    }
    assert SECRET not in text and find_files_containing(SECRET) == [Path("conf/experiment/keyed.yaml")]
