"""The rate limiter and the adaptive concurrency limit that all of a job's requests share."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from cotrain.lm.endpoint.errors import RequestError
from cotrain.lm.endpoint.settings import EndpointSettings
from cotrain.types import UserError

RATE_LIMIT_TIMEOUT = 180.0  # seconds of rate limit errors without a success: three one-minute windows
_MAX_PAUSE = 8.0  # seconds between attempts while the server rejects every request
_MIN_BACKOFF = 0.01
_INTERVAL_GROWTH, _INTERVAL_DECAY = 1.5, 0.9  # in equilibrium, about one request in five is rejected
_CONCURRENCY_RECOVERY = 0.1  # added to the limit by each success, once the server has been overloaded


class _Slot(NamedTuple):
    start_time: float
    concurrency: int  # the number of active requests at the start, including this one
    is_trial: bool  # whether this is the first request after a pause


class Throttle:
    """Decides when a request may be sent, from the outcomes and latencies of earlier ones. Thread-safe.

    A rate limit error pauses all requests, and lengthens the interval between them, which each success
    shortens. After the pause one trial request is sent. If it is rejected too, the pause doubles.

    Concurrency starts at 1. It grows while the server's queue is short compared with the timeout, and falls
    on errors that signal overload.
    """

    def __init__(self, settings: EndpointSettings) -> None:
        self.cancelled = threading.Event()
        self._settings = settings
        self._backoff = max(settings.backoff, _MIN_BACKOFF)
        self._condition = threading.Condition()
        self._active_count = 0
        self._concurrency_limit = 1.0
        self._was_overloaded = False
        self._success_times: deque[float] = deque(maxlen=settings.concurrency)
        self._served_concurrency = 0  # how many requests recently overlapped and succeeded
        self._min_latency = settings.timeout
        self._interval = self._pause = self._next_send_time = self._last_slowdown_time = 0.0
        self._rate_limited_since: float | None = None  # None after a success
        self._needs_trial = False
        self._trial_deadline = 0.0  # other requests wait until then for the trial request to be rejected

    def cancel_requests(self) -> None:
        """Cancel the requests that are waiting to be sent."""
        self.cancelled.set()
        with self._condition:
            self._condition.notify_all()

    def reset_rate_limit_timer(self) -> None:
        """Exclude the idle time before a batch from `RATE_LIMIT_TIMEOUT`."""
        self._rate_limited_since = None

    def wait_for_retry(self, seconds: float) -> None:
        """Delay the calling thread only. `cancel_requests` ends the delay."""
        self.cancelled.wait(seconds)

    @contextmanager
    def acquire_slot(self) -> Iterator[None]:
        """Block until a request may be sent. The body sends it, and raises RequestError if it fails."""
        slot = self._wait_for_slot()
        try:
            yield
        except RequestError as error:
            with self._condition:
                self._record_error(error, slot)
            raise
        else:
            with self._condition:
                self._record_success(slot)
        finally:
            with self._condition:
                self._active_count -= 1
                self._condition.notify()

    def _wait_for_slot(self) -> _Slot:
        with self._condition:
            while not self.cancelled.is_set():
                now = time.monotonic()
                if self._active_count >= int(self._concurrency_limit):
                    self._condition.wait()
                elif (delay := max(self._next_send_time, self._trial_deadline) - now) > 0:
                    self._condition.wait(delay)
                else:
                    is_trial, self._needs_trial = self._needs_trial, False
                    if is_trial:
                        self._trial_deadline = now + self._backoff
                    self._next_send_time = now + self._interval
                    self._active_count += 1
                    self._condition.notify()  # the limit may admit another thread
                    return _Slot(now, self._active_count, is_trial)
        raise RequestError("cancelled")

    def _record_success(self, slot: _Slot) -> None:
        start_time, concurrency, is_trial = slot
        self._rate_limited_since = None
        self._interval *= _INTERVAL_DECAY
        if is_trial:
            self._trial_deadline = 0.0
        self._success_times.append(now := time.monotonic())
        overlap_count = sum(success_time >= start_time for success_time in self._success_times)
        self._served_concurrency = min(overlap_count, concurrency)
        latency = max(now - start_time, 1e-6)
        self._min_latency = min(self._min_latency, latency)
        target_latency = self._min_latency + (self._settings.timeout - self._min_latency) / 3
        # The concurrency that meets the target even if the server handles one request at a time.
        safe_concurrency = concurrency * target_latency / latency
        limit = self._concurrency_limit
        if latency > target_latency:
            limit -= 1
        elif limit < safe_concurrency and self._was_overloaded:
            limit = max(limit + _CONCURRENCY_RECOVERY, self._served_concurrency)
        elif limit < safe_concurrency:
            limit = max(limit + 1, safe_concurrency / 8)  # later prompts may take much longer than this one
        self._concurrency_limit = min(max(limit, 1), self._settings.concurrency)

    def _record_error(self, error: RequestError, slot: _Slot) -> None:
        if error.kind == "rate_limit":
            self._record_rate_limit(error, slot)
        if slot.concurrency == 1:
            return
        if error.kind == "timeout":
            self._served_concurrency = 0
            self._reduce_concurrency(slot.concurrency // 2)
        elif error.kind == "unavailable" or (error.kind == "rate_limit" and slot.is_trial):
            self._reduce_concurrency(slot.concurrency - 1)

    def _reduce_concurrency(self, limit: int) -> None:
        # An error between concurrent successes is a random failure, and no sign of overload.
        self._concurrency_limit = min(self._concurrency_limit, max(limit, self._served_concurrency))
        self._served_concurrency -= 1
        self._was_overloaded = True

    def _record_rate_limit(self, error: RequestError, slot: _Slot) -> None:
        now = time.monotonic()
        self._next_send_time = max(self._next_send_time, now + error.retry_after)
        if slot.start_time < self._last_slowdown_time:  # requests that were rejected together count once
            return
        self._rate_limited_since = self._rate_limited_since or now
        if (duration := now - self._rate_limited_since) > RATE_LIMIT_TIMEOUT:
            raise UserError(
                f"{self._settings.base_url} has rejected every request for {duration:.0f} s ({error}). "
                "Repeat the command after its rate limit resets; received replies are cached."
            )
        if slot.is_trial:
            self._pause = max(self._backoff, min(2 * self._pause, _MAX_PAUSE))
        else:
            self._pause = self._backoff
            interval = max(_INTERVAL_GROWTH * self._interval, self._backoff / 25)
            self._interval = min(interval, 3 * self._backoff)
        self._last_slowdown_time, self._needs_trial = now, True
        self._next_send_time = max(self._next_send_time, now + self._pause)
