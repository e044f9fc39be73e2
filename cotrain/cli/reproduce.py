"""Run the unfinished jobs of one of the paper's tables, and print it with the published scores.

table1 has partial access (RTE, CB, TREC), and table2 full access (RTE, CB, BoolQ).
seed=0,1 and dataset=rte,cb select a subset. Any other override of `cotrain run` applies to every job.
"""

import argparse
import shlex
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from omegaconf import DictConfig, OmegaConf

from cotrain.cli.config import (
    Composer,
    add_config_directory_option,
    compose_config,
    resolve_config,
    translate_hydra_errors,
)
from cotrain.cli.display import RoundTable, stdout_console
from cotrain.cli.overrides import quote_overrides
from cotrain.cli.report import TABLE_FORMATTERS, add_output_options, select_output_format, write_table
from cotrain.cli.run import EXIT_FAILED, show_failure
from cotrain.cli.sweep import find_custom_hydra_setting
from cotrain.cli.unused import check_unused_overrides
from cotrain.experiment.settings import Settings
from cotrain.reporting.published.comparison import Comparison, JobResults
from cotrain.reporting.published.request import JobKey, TableRequest
from cotrain.reporting.published.specification import CPU_PROFILE, PAPER_PROFILE, TABLE_PATHS, TableSpec
from cotrain.runtime.progress import log
from cotrain.runtime.redaction import redact_log, redact_message, redact_secrets
from cotrain.runtime.terminal import strip_control_characters
from cotrain.storage.step_files import read_record
from cotrain.types import UserError

EXIT_INTERRUPTED = 130
_FORMATTERS: dict[str, Callable[[Any], str]] = {**TABLE_FORMATTERS, "csv": Comparison.format_csv}


def main(arguments: Sequence[str]) -> int:
    options = create_parser().parse_intermixed_args(arguments)
    format_name = select_output_format(options, _FORMATTERS)
    composer = Composer(options.config_dir)
    request = TableRequest.from_overrides(
        TableSpec.from_name(options.table), options.profile or CPU_PROFILE, options.overrides
    )
    runner = _JobRunner(request, composer.flags, finished_only=options.finished)
    if key := find_custom_hydra_setting(composer, request.get_overrides(*request.jobs[0])):
        raise UserError(
            f"reproduce runs its jobs sequentially under outputs/, and does not support {key}. "
            "Remove it, or pass the jobs that --list prints to `cotrain run`."
        )
    device = runner.get_settings(*request.jobs[0]).device
    profile, reason = (
        (options.profile, "set by --profile") if options.profile else _select_profile(request.table, device)
    )
    request = runner.request = replace(request, profile=profile)
    # Validate all jobs before running any: a setting may be invalid for only one recipe.
    job_settings = [
        runner.get_settings(job_key, request.seeds[0]).model_dump() for job_key in request.job_keys
    ]
    check_unused_overrides(list(request.user_overrides.values()), job_settings)

    conditions = [f"Profile {profile}, {reason}."]
    log.info(conditions[0])
    job_list = "\n".join(runner.format_command(*job) for job in request.jobs)
    if options.list:
        stdout_console.print(strip_control_characters(job_list), soft_wrap=True)
        return 0
    if not options.finished:
        log.info("%d jobs, as overrides for `cotrain run`:\n%s", len(request.jobs), job_list)
    conditions += [f"Substituted: {line}." for line in request.describe_substitutions(_get_default_value)]
    if request.user_overrides:
        conditions.append(
            f"Overrides applied to every job: {_format_overrides(request.user_overrides.values())}"
        )

    with TemporaryDirectory(prefix="cotrain-") as command_directory, redact_log(job_settings):
        exit_status = runner.run_all_jobs(Path(command_directory))
    write_table(
        Comparison(request, runner.results, conditions),
        format_name,
        _FORMATTERS,
        options.output,
        options.force,
    )
    return exit_status


def create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="cotrain reproduce",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("table", choices=TABLE_PATHS)
    parser.add_argument("overrides", nargs="*", default=[], metavar="KEY=VALUE")
    parser.add_argument("--profile", choices=[PAPER_PROFILE, CPU_PROFILE], help="default: by the GPU memory")
    parser.add_argument("--list", action="store_true", help="print the jobs, and exit")
    parser.add_argument("--finished", action="store_true", help="only print the table of finished runs")
    add_config_directory_option(parser)
    add_output_options(parser, _FORMATTERS)
    return parser


def _format_overrides(overrides: Iterable[str]) -> str:
    return shlex.join(redact_secrets(list(overrides)))


def _select_profile(table: TableSpec, device: str) -> tuple[str, str]:
    """Return the profile for `device`, and the reason for it."""
    import torch

    from cotrain.runtime.hardware import Hardware

    torch_device = Hardware.select_device(device).device
    memory_gib = (
        torch.cuda.get_device_properties(torch_device).total_memory / 2**30
        if torch_device.type == "cuda"
        else 0
    )
    reason = f"selected for the device {torch_device}" + (f" with {memory_gib:.0f} GiB" if memory_gib else "")
    if round(memory_gib) >= table.gpu_gib:  # a GPU reports slightly less than its nominal memory
        return PAPER_PROFILE, reason
    return CPU_PROFILE, f"{reason}: the paper's models need a CUDA GPU with {table.gpu_gib:g} GiB"


@cache
def _compose_cached_config(arguments: tuple[str, ...]) -> DictConfig:
    try:
        with translate_hydra_errors(arguments):
            return compose_config(arguments)
    except UserError as error:  # this verb has no -m
        raise UserError(
            str(error).replace("Sweep with -m", "Only seed and dataset can be swept. Give one value")
        ) from error


def _get_default_value(overrides: tuple[str, ...], key: str) -> str:
    value = OmegaConf.select(_compose_cached_config(overrides), key)
    return str(value) if value is not None else "all rows" if key.endswith("limit") else "null"


class _JobRunner:
    """Runs a request's jobs sequentially, and collects their results."""

    def __init__(self, request: TableRequest, flags: list[str], finished_only: bool) -> None:
        self.request, self.flags, self.finished_only = request, flags, finished_only
        self.results: dict[JobKey, JobResults] = defaultdict(JobResults)
        self._unplannable_keys: set[JobKey] = set()

    def format_command(self, job_key: JobKey, seed: int) -> str:
        return _format_overrides([*self.request.get_overrides(job_key, seed), *self.flags])

    def get_settings(self, job_key: JobKey, seed: int) -> Settings:
        config = _compose_cached_config(
            (*quote_overrides(self.request.get_overrides(job_key, 0)), *self.flags)
        )
        config.seed = seed  # composition is slow, so all seeds share one config
        return Settings.from_config(resolve_config(config))

    def run_all_jobs(self, command_directory: Path) -> int:
        """Return the exit status."""
        jobs = self.request.jobs
        try:
            with redirect_stdout(sys.stderr):  # standard output is reserved for the table
                for number, (job_key, seed) in enumerate(jobs, start=1):
                    self._run_job(job_key, seed, f"Job {number} of {len(jobs)}", command_directory)
                    if self._is_untrained_score_missing(job_key):
                        untrained_key = job_key._replace(without_rounds=True)
                        self._run_job(untrained_key, seed, "Scoring the untrained prompts", command_directory)
        except KeyboardInterrupt:
            log.warning("Interrupted. The same command resumes the jobs.")
            return EXIT_INTERRUPTED
        finished_count = sum(len(self.results[job_key].summaries) for job_key in self.request.job_keys)
        log.info("\n%d of %d jobs finished.", finished_count, len(jobs))
        if self.finished_only:
            return 0 if any(job_results.summaries for job_results in self.results.values()) else EXIT_FAILED
        return 0 if finished_count == len(jobs) else EXIT_FAILED

    def _is_untrained_score_missing(self, job_key: JobKey) -> bool:
        has_summary = any(
            self.results[job_key._replace(without_rounds=without_rounds)].summaries
            for without_rounds in (False, True)
        )
        return not has_summary and any(
            row.job == job_key.job and row.needs_no_rounds for row in self.request.table.rows
        )

    def _run_job(self, job_key: JobKey, seed: int, title: str, command_directory: Path) -> None:
        if job_key in self._unplannable_keys:
            return
        from cotrain.experiment.job import Job  # a slow import, which --list does not need

        if not self.finished_only:
            log.info("\n%s: %s", title, self.format_command(job_key, seed))
        job, job_results = None, self.results[job_key]
        try:
            overrides = quote_overrides(self.request.get_overrides(job_key, seed))
            job = Job(self.get_settings(job_key, seed), overrides, command_directory=command_directory)
            if (
                summary := read_record(job.directory / "summary.json")
                if self.finished_only
                else job.run(RoundTable())
            ):
                job_results.summaries.append(summary)
        except Exception as error:
            reason = redact_message(show_failure(error), self.get_settings(job_key, seed).model_dump())
            job_results.errors.append(f"{'Failed' if job else 'Cannot be run'}: {reason}")
            if job is None:  # missing data or models would fail for every seed
                self._unplannable_keys.add(job_key)
