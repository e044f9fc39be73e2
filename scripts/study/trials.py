"""The trials that the study's YAML file specifies, and the JSON Lines file of their results."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

Config = dict[str, Any]
Result = dict[str, Any]  # the fields of a trial, and its measurements


@dataclass(frozen=True)
class Trial:
    study: str
    task: str
    teacher: str
    method: str
    budget: int | None  # in requests; None is the method's default
    seed: int

    @property
    def name(self) -> str:
        return "-".join(str(value) for value in asdict(self).values())


def iter_trials(config: Config) -> Iterator[Trial]:
    """Yield the Cartesian product of each grid of each study."""
    for study, grids in config["studies"].items():
        for grid in grids:
            axes = grid["tasks"], grid["teachers"], grid["methods"], grid.get("budgets", [None])
            for values in itertools.product(*axes, grid.get("seeds", [0])):
                yield Trial(study, *values)


def read_results(path: Path) -> dict[Trial, Result]:
    """Return the last result of each trial."""
    results = map(json.loads, path.read_text("utf-8").splitlines()) if path.exists() else ()
    return {Trial(*(result[field.name] for field in fields(Trial))): result for result in results}


def append_result(path: Path, trial: Trial, measurements: dict[str, Any]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(asdict(trial) | measurements) + "\n")
