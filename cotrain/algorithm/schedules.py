"""Coverage schedules: the fraction of the pool that is selected in each round."""

from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import NonNegativeInt

from cotrain.component import Component
from cotrain.types import UserError


@dataclass
class LinearSchedule(Component):
    """The paper's schedule.

    Args:
        rounds: The number of rounds; 0 scores the initial prompt model only.
        initial: The first round's coverage.
        step: The increase in each round.
    """

    rounds: NonNegativeInt = 5
    initial: float = 0.5
    step: float = 0.1

    def bind_context(self) -> list[float]:
        coverages = [round(self.initial + self.step * index, 10) for index in range(self.rounds)]
        return ListSchedule(coverages).bind_context()


@dataclass
class RampSchedule(Component):
    """Coverages that increase in equal steps from `initial` to `final`.

    Args:
        rounds: The number of rounds; 0 scores the initial prompt model only.
        initial: The first round's coverage.
        final: The last round's coverage, if there are at least two rounds.
        step: The increase in each round. If it is not None, `final` is ignored.
    """

    rounds: NonNegativeInt = 5
    initial: float = 0.2
    final: float = 0.95
    step: float | None = None

    def bind_context(self) -> list[float]:
        step = max(0, self.final - self.initial) / max(1, self.rounds - 1) if self.step is None else self.step
        return LinearSchedule(self.rounds, self.initial, step).bind_context()


@dataclass
class ListSchedule(Component):
    """Explicit coverages.

    Args:
        coverages: One value above 0 and at most 1 for each round.
        rounds: Use only the first `rounds` coverages; None uses all.
    """

    coverages: Sequence[float]
    rounds: int | None = None

    def bind_context(self) -> list[float]:
        if self.rounds is not None and not 0 <= self.rounds <= len(self.coverages):
            raise UserError(
                f"schedule.rounds must be from 0 to the number of coverages; found {self.rounds}."
            )
        coverages = list(self.coverages[: self.rounds])
        for round_number, coverage in enumerate(coverages, start=1):
            if not 0 < coverage <= 1:
                raise UserError(
                    f"A coverage must be above 0 and at most 1, but the schedule gives {coverage} in round "
                    f"{round_number}."
                )
        return coverages
