"""The logger, the console on standard error, and progress reporting."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

log = logging.getLogger("cotrain")

# Markup is off because users' text, such as a class named [bold], passes through here.
console = Console(stderr=True, markup=False, highlight=False, emoji=False)

_LOG_INTERVAL_SECONDS = 10


@contextmanager
def track_progress(description: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Yield a callback that adds completed items. Show a bar in a terminal, or else log periodically."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    is_bar_hidden = not (console.is_terminal and log.isEnabledFor(logging.INFO))
    with Progress(
        *columns, TimeRemainingColumn(), console=console, transient=True, disable=is_bar_hidden
    ) as progress:
        task_id = progress.add_task(description, total=total)
        start_time = last_log_time = time.monotonic()
        completed_count = 0

        def advance_progress(count: int) -> None:
            nonlocal completed_count, last_log_time
            completed_count += count
            progress.advance(task_id, count)
            if (
                is_bar_hidden
                and completed_count
                and (now := time.monotonic()) - last_log_time > _LOG_INTERVAL_SECONDS
            ):
                last_log_time = now
                if total:
                    remaining_time = timedelta(
                        seconds=round((now - start_time) * (total - completed_count) / completed_count)
                    )
                    log.info("%s: %d%%, %s left", description, 100 * completed_count // total, remaining_time)
                else:
                    log.info("%s: %d completed", description, completed_count)

        yield advance_progress
