"""Compare the default recipe with its alternatives, on the trials of recipe_study.yaml.

`run` appends each trial's result to DIRECTORY/results.jsonl, and skips the trials that are already there.
`report` prints Markdown tables from that file, and writes DIRECTORY/requests.png.
"""

import argparse
import gc
import os
import re
import shutil
import time
from pathlib import Path

import yaml
from study.trials import Config, append_result, iter_trials, read_results

from cotrain.cli.process import configure_process

_RESULTS_FILE = "results.jsonl"


def run_trials(config: Config, patterns: list[str], directory: Path) -> None:
    from study.measurement import run_trial  # after configure_process, whose variables are read on import

    for pattern in patterns:
        for trial in iter_trials(config):
            if not re.search(pattern, trial.name) or trial in read_results(directory / _RESULTS_FILE):
                continue
            run_directory, start_time = directory / "runs" / trial.name, time.process_time()
            shutil.rmtree(run_directory, ignore_errors=True)  # the steps of an interrupted trial
            run_directory.mkdir(parents=True)
            measurements = run_trial(config, trial, run_directory)
            cpu_seconds = round(time.process_time() - start_time, 1)
            append_result(directory / _RESULTS_FILE, trial, measurements | {"cpu_seconds": cpu_seconds})
            scores = (f"{name} {score['macro_f1']:.1%}" for name, score in measurements["scores"].items())
            print(f"{trial.name}: {', '.join(scores)}; {cpu_seconds} CPU s", flush=True)
            gc.collect()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", choices=["run", "report"])
    parser.add_argument(
        "patterns",
        nargs="*",
        default=[""],
        metavar="REGEX",
        help="run only the trials whose name, STUDY-TASK-TEACHER-METHOD-BUDGET-SEED, has a match",
    )
    parser.add_argument("--config", type=Path, default=Path(__file__).with_suffix(".yaml"), metavar="FILE")
    parser.add_argument("--directory", type=Path, default=Path("outputs/recipe_study"))
    options = parser.parse_intermixed_args()
    configure_process()
    config = yaml.safe_load(options.config.read_bytes())
    if options.command == "report":
        from study.report import write_report

        write_report(config, options.directory / _RESULTS_FILE, options.directory / "requests.png")
    elif "COTRAIN_DATA" in os.environ:
        run_trials(config, options.patterns, options.directory)
    else:
        parser.error("set COTRAIN_DATA to the directory of the datasets; see docs/datasets.md")


if __name__ == "__main__":
    main()
