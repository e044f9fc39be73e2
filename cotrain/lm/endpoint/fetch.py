"""Sends a job's requests concurrently, and stores every reply as it arrives."""

import time
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from queue import SimpleQueue

from cotrain.lm.endpoint.client import Client
from cotrain.lm.endpoint.errors import RequestError
from cotrain.lm.endpoint.reply_cache import ReplyCache, ServerReply
from cotrain.lm.endpoint.request import Request
from cotrain.lm.endpoint.request_cap import RequestCap
from cotrain.lm.endpoint.settings import EndpointSettings
from cotrain.runtime.progress import log, track_progress
from cotrain.types import UserError

_OUTAGE_FAILURE_COUNT = 20  # requests that exhaust their retries with no success in between
_MAX_PROBE_COUNT = 3


class Fetcher:
    """Keeps one client for all batches of a job, so that the probe and the slow start happen once."""

    def __init__(
        self, settings: EndpointSettings, request_cap: RequestCap, failure_reasons: dict[Request, str]
    ) -> None:
        """The reason for each failed request is added to `failure_reasons`."""
        self._settings, self._request_cap, self._failure_reasons = settings, request_cap, failure_reasons
        self._create_client()

    def fetch_replies(self, requests: Mapping[Request, bool], total_count: int, cache: ReplyCache) -> None:
        """Send `requests`, and save their replies in `cache`.

        Args:
            requests: Maps each request to whether a truncated reply to it is cached.
            total_count: The job's distinct requests so far, including these and the cached ones.
            cache: Receives each reply when it arrives.
        """
        if self._client.throttle.cancelled.is_set():  # the previous batch raised an exception
            self._create_client()
        self._client.throttle.reset_rate_limit_timer()
        unsaved_replies: list[tuple[Request, ServerReply]] = []

        def submit_request(request: Request) -> Future[None]:
            def save_reply(reply: ServerReply) -> None:
                unsaved_replies.append((request, reply))

            return pool.submit(self._client.request_reply, request, requests[request], save_reply)

        def flush_replies() -> None:
            replies = unsaved_replies[:]
            cache.save_replies(dict(replies))  # one transaction for all that arrived during the previous one
            del unsaved_replies[: len(replies)]

        pool = ThreadPoolExecutor(self._settings.concurrency)
        try:
            self._process_requests(requests, total_count, submit_request, flush_replies)
        except BaseException as error:
            self._client.throttle.cancel_requests()
            if isinstance(error, KeyboardInterrupt):
                log.warning("Interrupted. Waiting for the pending replies, since they are paid for.")
            raise
        finally:
            try:
                pool.shutdown(cancel_futures=True)
            finally:  # also after a second Ctrl-C
                flush_replies()

    def _create_client(self) -> None:
        self._client = Client(self._settings, self._request_cap)
        weakref.finalize(self, self._client.close)
        self._failures = _FailureTracker(self._settings, self._failure_reasons)
        self._done_count = 0

    def _process_requests(
        self,
        requests: Mapping[Request, bool],
        total_count: int,
        submit_request: Callable[[Request], Future[None]],
        flush_replies: Callable[[], None],
    ) -> None:
        # The shortest request is first: as the probe, it is the least likely to fail because of its text.
        probe = min(requests, key=lambda request: len(request.text))
        unsent_requests = chain([probe], (request for request in requests if request != probe))
        pending_futures: dict[Future[None], tuple[Request, float]] = {}
        # Not `futures.wait`: Ctrl-C can leave it holding locks that the threads need in order to finish.
        done_futures: SimpleQueue[Future[None]] = SimpleQueue()
        has_outage = False
        with track_progress(f"Asking {self._settings.model}", len(requests)) as advance_progress:
            while True:
                is_probing = (
                    self._client.is_probing and self._done_count < _MAX_PROBE_COUNT and not has_outage
                )
                # A short queue keeps the threads busy during a write, yet bounds what a kill can lose.
                queue_size = 1 if is_probing else 2 * self._settings.concurrency - 1
                for request in islice(unsent_requests, queue_size - len(pending_futures)):
                    self._failures.check_outage()
                    future = submit_request(request)
                    pending_futures[future] = request, time.monotonic()
                    future.add_done_callback(done_futures.put)
                if not pending_futures:
                    return
                futures = [done_futures.get(), *(done_futures.get() for _ in range(done_futures.qsize()))]
                flush_replies()
                for future in futures:
                    (request, submit_time), error = pending_futures.pop(future), future.exception()
                    if error is None:
                        self._failures.record_success()
                    elif not isinstance(error, RequestError):
                        raise error
                    elif not self._client.throttle.cancelled.is_set():  # else another future has the cause
                        if request == probe and len(requests) == total_count and error.kind != "row":
                            raise _build_error(
                                f"The first request to {self._settings.base_url} failed", error
                            )
                        self._failures.record_failure(request, error, submit_time, total_count)
                        has_outage |= error.retryable
                self._done_count += len(futures)
                advance_progress(len(futures))


class _FailureTracker:
    """Records the failed requests in `reasons`, and raises UserError when they must stop the job."""

    def __init__(self, settings: EndpointSettings, reasons: dict[Request, str]) -> None:
        self._settings, self._reasons = settings, reasons
        self._last_success_time = 0.0
        self._outage_errors: list[RequestError] = []

    def record_success(self) -> None:
        self._last_success_time = time.monotonic()
        self._outage_errors.clear()

    def record_failure(
        self, request: Request, error: RequestError, submit_time: float, total_count: int
    ) -> None:
        self._reasons[request] = str(error)
        # Failures arrive late, after their retries. One counts only if nothing succeeded during them.
        if error.retryable and submit_time > self._last_success_time:
            self._outage_errors.append(error)
        if len(self._reasons) > (rate := self._settings.max_failure_rate) * total_count:
            counts = f"{len(self._reasons)} of {total_count}"
            raise _build_error(f"{counts} requests failed, above lm.max_failure_rate={rate}", error)

    def check_outage(self) -> None:
        if len(self._outage_errors) >= _OUTAGE_FAILURE_COUNT:
            raise _build_error(f"{self._settings.base_url} has stopped responding", self._outage_errors[-1])


def _build_error(cause: str, error: RequestError) -> UserError:
    return UserError(f"{cause}: {error}. Fix the cause and repeat the command; received replies are cached.")
