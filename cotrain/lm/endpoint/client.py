"""From a request to its reply: retries, the server's dialect, and the output budget."""

import random
import threading
from collections.abc import Callable
from dataclasses import replace

from cotrain.lm.endpoint.answers import compile_answers
from cotrain.lm.endpoint.completion import Completion, is_empty, is_truncated
from cotrain.lm.endpoint.connection import Connection
from cotrain.lm.endpoint.dialect import Dialect
from cotrain.lm.endpoint.errors import RequestError
from cotrain.lm.endpoint.parsing import needs_larger_budget
from cotrain.lm.endpoint.reply_cache import ServerReply
from cotrain.lm.endpoint.request import Request
from cotrain.lm.endpoint.request_cap import RequestCap
from cotrain.lm.endpoint.settings import EndpointSettings
from cotrain.lm.endpoint.throttle import Throttle
from cotrain.runtime.progress import log
from cotrain.types import UserError

_MAX_BACKOFF = 30
_MAX_STORED_POSITIONS = 256  # more take megabytes, and the answer after a long output is nearly certain
_MIN_TRUNCATED_COUNT = 2  # one truncated reply does not predict the others


class Client:
    """Sends one job's requests. Thread-safe."""

    def __init__(self, settings: EndpointSettings, request_cap: RequestCap) -> None:
        self.throttle = Throttle(settings)
        self._settings, self._request_cap = settings, request_cap
        self._connection = Connection(settings)
        self._dialect = Dialect.from_settings(settings)
        self._is_constraint_checked = self._dialect.constraint is None
        self._has_logged_retry = False
        self._jitter_generator = random.Random()  # the global generator's state must not change
        self._lock = threading.Lock()
        self._truncated_count = self._sufficient_count = 0  # outcomes of requests with the small budget

    def close(self) -> None:
        self._connection.close()

    @property
    def is_probing(self) -> bool:
        """Whether the next reply can still decide the dialect or the output budget of all requests."""
        is_budget_known = self._sufficient_count > 0 or self._is_usually_truncated
        return not (self._is_constraint_checked and is_budget_known)

    @property
    def _is_usually_truncated(self) -> bool:
        return self._truncated_count >= max(_MIN_TRUNCATED_COUNT, self._sufficient_count + 1)

    def request_reply(
        self, request: Request, was_truncated: bool, save_reply: Callable[[ServerReply], None]
    ) -> None:
        """Pass the reply to `save_reply`, or raise RequestError.

        A truncated reply is saved too, and then replaced by one with the larger output budget.
        `was_truncated` requests that budget at once.
        """
        thinking_tokens = self._settings.thinking_tokens
        use_full_budget = was_truncated or self._is_usually_truncated
        completion, dialect = self._send_adapting_dialect(request, thinking_tokens if use_full_budget else 0)
        if not use_full_budget:
            must_repeat = thinking_tokens > 0 and needs_larger_budget(
                completion, compile_answers(request.answers)
            )
            self._record_budget_outcome(must_repeat)
            if must_repeat:
                save_reply(ServerReply(completion, dialect.constraint is not None))
                if not self._request_cap.try_reserve(1):
                    raise RequestError("truncated, and lm.max_requests allows no repeated request", "row")
                completion, dialect = self._send_adapting_dialect(request, thinking_tokens)
        if is_empty(completion):
            if is_truncated(completion):
                raise RequestError("the output limit came before any answer; raise lm.thinking_tokens", "row")
            raise RequestError("an empty reply", "row")
        if not self._is_constraint_checked:
            completion, dialect = self._check_constraint(request, completion, dialect)
        save_reply(ServerReply(completion, dialect.constraint is not None))

    def _record_budget_outcome(self, was_truncated: bool) -> None:
        with self._lock:
            was_usual = self._is_usually_truncated
            self._truncated_count += was_truncated
            self._sufficient_count += not was_truncated
            if self._is_usually_truncated and not was_usual:
                log.info(
                    "The model thinks before it answers, so each request now allows lm.thinking_tokens=%d "
                    "more output tokens.",
                    self._settings.thinking_tokens,
                )

    def _check_constraint(
        self, request: Request, completion: Completion, dialect: Dialect
    ) -> tuple[Completion, Dialect]:
        """Keep the JSON schema if the server obeyed it, unless another form gives better probabilities."""
        if not dialect.is_constraint_satisfied(completion["text"], request.answers):
            dialect = replace(dialect, constraint=None)
        elif not completion["thought"] and self._connection.is_llama_cpp:
            # llama.cpp reports unconstrained probabilities. Forced JSON tokens before the answer distort
            # them, and can change the top class. Under a grammar the answer is the first token.
            candidate = replace(dialect, constraint="grammar")
            alternative = self._try_dialect(request, candidate)
            if alternative and candidate.is_constraint_satisfied(alternative["text"], request.answers):
                completion, dialect = alternative, candidate
        elif not completion["thought"] and dialect.top_logprobs and not completion["positions"]:
            # Some servers omit log-probabilities from structured output only.
            candidate = replace(dialect, constraint=None)
            alternative = self._try_dialect(request, candidate)
            if alternative and alternative["positions"] and not is_empty(alternative):
                completion, dialect = alternative, candidate
        if dialect.constraint:
            log.info("The server constrains its output to the answers (%s).", dialect.constraint)
        self._dialect, self._is_constraint_checked = dialect, True
        return completion, dialect

    def _try_dialect(self, request: Request, dialect: Dialect) -> Completion | None:
        try:
            return self._send_with_retries(request, dialect, 0, self._settings.retries)
        except RequestError:
            return None

    def _send_adapting_dialect(self, request: Request, extra_tokens: int) -> tuple[Completion, Dialect]:
        """Send in the dialect that last succeeded, and adapt it while the server rejects a parameter."""
        initial_dialect = dialect = self._dialect
        retries = self._settings.retries
        while True:
            try:
                completion = self._send_with_retries(request, dialect, extra_tokens, retries)
                break
            except RequestError as error:
                adapted = dialect.remove_rejected_parameter(error.server_message)
                # A server may reject the schema without naming it, or fail on it with a 5xx status.
                may_be_constraint = error.kind == "rejected" or (error.kind == "unavailable" and retries > 0)
                if adapted == dialect and may_be_constraint and not self._is_constraint_checked:
                    adapted, retries = replace(dialect, constraint=None), 0 if error.retryable else retries
                if adapted == dialect:
                    raise
                dialect = adapted
        if dialect != initial_dialect:
            self._dialect = dialect
            self._is_constraint_checked |= dialect.constraint is None
            if 0 < dialect.top_logprobs < initial_dialect.top_logprobs:
                log.info("The server allows fewer top tokens, so %d are requested.", dialect.top_logprobs)
        return completion, dialect

    def _send_with_retries(
        self, request: Request, dialect: Dialect, extra_tokens: int, retries: int
    ) -> Completion:
        delay = self._settings.backoff
        while True:
            try:
                return self._send_once(request, dialect, extra_tokens)
            except RequestError as error:
                # The throttle delays all requests after a rate limit error, which uses no retry.
                is_rate_limit = error.kind == "rate_limit" and self._settings.retries > 0
                if not is_rate_limit and not (error.retryable and retries):
                    raise
                if not self._has_logged_retry:
                    self._has_logged_retry = True
                    log.info("Slowing down and retrying after %s", error)
                if not is_rate_limit:
                    # Jitter keeps requests that failed together from being retried together.
                    self.throttle.wait_for_retry(
                        error.retry_after + delay * self._jitter_generator.uniform(0.5, 1)
                    )
                    delay, retries = min(2 * delay, _MAX_BACKOFF), retries - 1

    def _send_once(self, request: Request, dialect: Dialect, extra_tokens: int) -> Completion:
        parameters = dialect.build_parameters(request, extra_tokens) | dict(self._settings.extra_body)
        try:
            with self.throttle.acquire_slot():
                try:
                    completion = self._connection.send_prompt(request.text, parameters)
                except UserError:
                    self.throttle.cancel_requests()  # before the slot is released to another request
                    raise
        except RequestError as error:
            if "output limit was reached" not in error.server_message:
                raise
            # OpenAI reports truncated reasoning as an error.
            completion = Completion(text="", thought=True, finish_reason="length", positions=[])
        self._request_cap.record_payment(completion)
        if completion["finish_reason"] == "content_filter":
            raise RequestError("stopped by the server's content filter", "row")
        if len(completion["positions"]) > _MAX_STORED_POSITIONS:
            completion["positions"] = []
        if extra_tokens:
            completion["extra_tokens"] = extra_tokens
        if parameters.get("temperature") != 0:
            completion["sampled"] = True
        return completion
