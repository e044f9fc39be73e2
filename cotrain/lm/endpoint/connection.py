"""One HTTP request to a chat completions server, converted to a completion or an error."""

import json
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import httpx2
import openai

from cotrain.lm.endpoint.access import build_auth_headers, find_key, is_loopback, is_openai
from cotrain.lm.endpoint.completion import Completion, parse_completion
from cotrain.lm.endpoint.errors import RequestError, classify_error, parse_retry_after
from cotrain.lm.endpoint.redaction import mask_prompt_text, mask_quotations, mask_secrets
from cotrain.lm.endpoint.settings import EndpointSettings
from cotrain.runtime.redaction import redact_secrets
from cotrain.types import UserError

_STANDARD_HEADERS = {"host", "accept", "accept-encoding", "content-type", "content-length", "user-agent"}
_ROUTE = "/chat/completions"
_MAX_MESSAGE_LENGTH = 400
_MIN_SECRET_LENGTH = 12  # a shorter key is a placeholder, and could be part of any reply


class Connection:
    """Thread-safe."""

    def __init__(self, settings: EndpointSettings) -> None:
        self.is_llama_cpp = False  # known after the first completion
        self._settings = settings
        self._has_completed = False
        self._key = find_key(settings.base_url, settings.api_key_env)
        self._secrets = {self._key}
        redact_secrets(dict(settings.extra_body), self._secrets)
        url = urlsplit(settings.base_url)
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=None)
        self._openai = openai.OpenAI(
            base_url=url._replace(path=url.path.rstrip("/").removesuffix(_ROUTE), query="").geturl(),
            default_query=dict(parse_qsl(url.query)),
            api_key="replaced by _set_headers",
            timeout=httpx2.Timeout(settings.timeout, connect=min(settings.timeout, 10)),
            max_retries=0,  # its retries repeat quota errors, miss errors in a 200 and cannot be cancelled
            http_client=openai.DefaultHttpxClient(
                event_hooks={"request": [self._set_headers]},
                follow_redirects=False,
                limits=limits,
                # With an explicit transport, httpx ignores the proxy environment variables.
                transport=httpx2.HTTPTransport(limits=limits) if is_loopback(settings.base_url) else None,
            ),
        )

    def close(self) -> None:
        self._openai.close()

    def send_prompt(self, prompt: str, parameters: dict[str, Any]) -> Completion:
        """Raises RequestError, or UserError if the job cannot continue."""
        body = {"model": str(self._settings.model), "messages": [{"role": "user", "content": prompt}]}
        try:
            # Not the typed `create`, which expects OpenAI's own response schema.
            response = self._openai.post(_ROUTE, body=body | parameters, cast_to=httpx2.Response)
        except openai.APIStatusError as error:
            response = error.response
        except openai.APIConnectionError as error:
            cause = error.__cause__ or error
            reason = f"{type(cause).__name__}: {self._make_loggable(str(cause), prompt)}"
            if isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout) and not self._has_completed:
                raise UserError(
                    f"Cannot connect to {self._settings.base_url} ({reason}). Start the server, or correct "
                    "lm.base_url."
                ) from None
            is_timeout = isinstance(error, openai.APITimeoutError)
            raise RequestError(reason, "timeout" if is_timeout else "unavailable") from None
        return self._parse_response(response, prompt)

    def _parse_response(self, response: httpx2.Response, prompt: str) -> Completion:
        text = response.text
        for secret in self._secrets:
            if len(secret) >= _MIN_SECRET_LENGTH:
                text = text.replace(secret, "[key]")
        try:
            body = json.loads(text)
        except ValueError:
            body = None
        if isinstance(body, list) and body:  # Gemini wraps an error in a list
            body = body[0]
        error = body.get("error") if isinstance(body, dict) else None
        if error or not response.is_success:
            raise self._convert_error(response, error or body or text, prompt)
        try:
            completion = parse_completion(body)
        except (LookupError, TypeError, AttributeError, ValueError):
            reason = f"a reply that is not a chat completion: {self._make_loggable(text, prompt)[:80]!r}"
            if self._has_completed:
                raise RequestError(reason, "unavailable") from None
            raise UserError(
                f"{self._settings.base_url} sent {reason}. Check lm.base_url, which usually ends in /v1."
            ) from None
        self._has_completed = True
        self.is_llama_cpp = "predicted_per_second" in (body.get("timings") or ())
        if completion["finish_reason"] == "error":
            raise RequestError("an error while the reply was generated", "unavailable")
        return completion

    def _convert_error(self, response: httpx2.Response, error: Any, prompt: str) -> Exception:
        details = error if isinstance(error, dict) else {"message": error}
        status, code = response.status_code, details.get("code") or details.get("type")
        if response.is_success and str(code).isdecimal():
            status = int(str(code))
        message = f"[{code}] " if code and code != status else ""
        message += str(details.get("message") or details)
        metadata = details.get("metadata")
        if isinstance(metadata, dict) and metadata.get("raw"):  # OpenRouter puts the provider's error here
            message += f": {metadata['raw']}"
        return classify_error(
            status,
            mask_quotations(message, prompt),  # so that a row's own words cannot decide the error's kind
            self._make_loggable(message, prompt),
            parse_retry_after(response.headers),
            self._settings.base_url,
        )

    def _set_headers(self, request: httpx2.Request) -> None:
        # The openai package adds headers from OPENAI_ORG_ID, OPENAI_CUSTOM_HEADERS and similar variables.
        if not is_openai(self._settings.base_url):
            for name in set(request.headers) - _STANDARD_HEADERS:
                del request.headers[name]
        request.headers.update(build_auth_headers(self._settings.base_url, self._key))

    def _make_loggable(self, message: str, prompt: str) -> str:
        masked = mask_prompt_text(mask_secrets(message, self._secrets), prompt)
        return " ".join(masked.split())[:_MAX_MESSAGE_LENGTH]
