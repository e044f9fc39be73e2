"""Classifies a server's errors: retry the request, fail the request, or stop the job."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Literal

from cotrain.types import UserError

_ROW_ERROR = re.compile(
    r"(?i)context.(length|size|window)|too long|content.(filter|policy|management)|flagged|moderation"
)
_REQUEST_TOO_LARGE = re.compile(r"(?i)request.too.large")  # OpenAI's 429 for a prompt above the token rate
_NO_QUOTA = re.compile(r"(?i)insufficient.(quota|credit|balance)|credit balance")
_NO_MODEL = re.compile(r"(?i)model.{0,100}(not.found|not exist)|(unknown|invalid|no such|not a valid).model")
_BAD_KEY = re.compile(r"(?i)(incorrect|valid).api.key|authentication.error")
_RATE_LIMIT = re.compile(r"(?i)rate.?limit|too many requests|resource.exhausted")
_BUSY = re.compile(r"(?i)overloaded|server.error|unavailable|try again")
_PARAMETER_ERROR = re.compile(r"(?i)logprobs|response.format|json.schema|grammar|requested parameters")
_MAX_RETRY_AFTER = 600

# "row": the prompt causes it, so other requests are unaffected. "rejected": any other permanent error.
ErrorKind = Literal["rejected", "row", "rate_limit", "timeout", "unavailable"]


class RequestError(Exception):
    """One request failed. The exception's text is safe to log; `server_message` may contain row text."""

    def __init__(
        self, reason: str, kind: ErrorKind = "rejected", retry_after: float = 0, server_message: str = ""
    ) -> None:
        super().__init__(reason)
        self.kind, self.retry_after, self.server_message = kind, retry_after, server_message

    @property
    def retryable(self) -> bool:
        return self.kind not in ("rejected", "row")


def classify_error(
    status: int, message: str, loggable_message: str, retry_after: float, base_url: str
) -> RequestError | UserError:
    """A UserError if no other request could succeed either."""
    reason = f"HTTP {status}: {loggable_message}"
    is_rate_limit = status == 429 or bool(_RATE_LIMIT.search(message))
    is_transient = (
        is_rate_limit or status in (408, 409) or status >= 500 or (status == 200 and _BUSY.search(message))
    )
    if _REQUEST_TOO_LARGE.search(message) or (not is_transient and _ROW_ERROR.search(message)):
        return RequestError(reason, "row")
    if status == 402 or _NO_QUOTA.search(message):
        return UserError(
            f"The quota at {base_url} is exhausted ({reason}). Add credit and repeat the command."
        )
    if status in (403, 404, 500, 501) and _PARAMETER_ERROR.search(message):
        return RequestError(reason, server_message=message)
    if status == 401 or (status == 403 and not is_rate_limit) or _BAD_KEY.search(message):
        return UserError(
            f"{base_url} refused access ({reason}). Put a valid key in an environment variable and name "
            "that in lm.api_key_env."
        )
    if status in (404, 405) or 300 <= status < 400 or _NO_MODEL.search(message):
        return UserError(
            f"{base_url} has no such model or route ({reason}). Check lm.model, and lm.base_url, "
            "which usually ends in /v1."
        )
    if not is_transient:
        return RequestError(reason, server_message=message)
    if retry_after > _MAX_RETRY_AFTER:
        return UserError(
            f"{base_url} sent Retry-After: {retry_after:.0f} s ({reason}). Repeat the command later."
        )
    return RequestError(reason, "rate_limit" if is_rate_limit else "unavailable", retry_after)


def parse_retry_after(headers: Mapping[str, str]) -> float:
    """Seconds to wait. Retry-After is a number or a date; OpenAI and Azure also send milliseconds."""
    with suppress(KeyError, ValueError):
        return max(0.0, float(headers["retry-after-ms"]) / 1000)
    with suppress(KeyError, ValueError):
        return max(0.0, float(headers["retry-after"]))
    with suppress(KeyError, ValueError):
        return max(0.0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return 0.0
