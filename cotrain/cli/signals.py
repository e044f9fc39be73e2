"""Termination signals."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_SIGNALS = [member for member in signal.Signals if member.name in ("SIGTERM", "SIGHUP")]


@contextmanager
def exit_on_termination() -> Iterator[None]:
    """Convert SIGTERM and SIGHUP into SystemExit, so that temporary files are removed as after Ctrl-C."""
    # A signal that is ignored, as under nohup, stays ignored.
    handled_signals = [number for number in _SIGNALS if signal.getsignal(number) == signal.SIG_DFL]

    def raise_exit(number: int, frame: FrameType | None) -> None:
        for handled in handled_signals:  # a repeated signal must not interrupt the cleanup
            signal.signal(handled, signal.SIG_IGN)
        raise SystemExit(128 + number)

    for number in handled_signals:
        signal.signal(number, raise_exit)
    try:
        yield
    finally:
        for number in handled_signals:
            signal.signal(number, signal.SIG_DFL)
