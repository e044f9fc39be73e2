"""The stored replies of one endpoint."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from cotrain.lm.endpoint.answers import compile_answers
from cotrain.lm.endpoint.completion import Completion, is_empty
from cotrain.lm.endpoint.parsing import needs_larger_budget
from cotrain.lm.endpoint.request import Request
from cotrain.lm.endpoint.settings import EndpointSettings
from cotrain.lm.endpoint.usage import Usage
from cotrain.runtime.redaction import redact_secrets
from cotrain.storage.store import Store

_BATCH_SIZE = 500  # a whole job's log-probabilities can take gigabytes


class ServerReply(NamedTuple):
    completion: Completion
    constrained: bool  # whether the server restricted the output to the request's answers


def describe_server(settings: EndpointSettings) -> dict[str, Any]:
    """The settings that select a reply, with secrets masked."""
    return {
        "base_url": settings.base_url.rstrip("/"),
        "model": str(settings.model),
        "revision": str(settings.revision),
        "top_logprobs": settings.top_logprobs,
        "extra_body": redact_secrets(dict(settings.extra_body)),
    }


class ReplyCache:
    def __init__(self, settings: EndpointSettings) -> None:
        directory = settings.cache_dir or os.environ.get("COTRAIN_CACHE") or "~/.cache/cotrain"
        self.directory = Path(directory).expanduser()
        self._store = Store(self.directory / "replies.sqlite")
        self._thinking_tokens = settings.thinking_tokens
        self._server = describe_server(settings)
        self._key_variants = [(self._server, True)] * settings.constrained_output + [(self._server, False)]
        # Version 0.1 hashed `extra_body` with its secrets.
        unmasked_server = self._server | {"extra_body": dict(settings.extra_body)}
        if unmasked_server != self._server:
            self._key_variants.append((unmasked_server, False))

    def load_completions(self, requests: Iterable[Request]) -> Iterator[tuple[Request, Completion]]:
        """The best stored completion of each request that has one. Empty completions are ignored."""
        request_list = list(requests)
        for start in range(0, len(request_list), _BATCH_SIZE):
            keys = {
                request: [request.compute_key(*variant) for variant in self._key_variants]
                for request in request_list[start : start + _BATCH_SIZE]
            }
            entries = self._store.get(key for variants in keys.values() for key in variants)
            for request, variants in keys.items():
                found = [entries[key] for key in variants if key in entries and not is_empty(entries[key])]
                final = [completion for completion in found if self._is_final(request, completion)]
                if found:
                    yield request, (final or found)[0]

    def save_replies(self, replies: Mapping[Request, ServerReply]) -> None:
        entries = {
            request.compute_key(self._server, constrained): completion
            for request, (completion, constrained) in replies.items()
            if not is_empty(completion)
        }
        if entries:
            self._store.put(entries)

    def find_uncached(self, requests: Iterable[Request]) -> tuple[dict[Request, bool], Usage]:
        """The requests to send, each with whether a truncated reply is stored; and the others' usage."""
        uncached_requests, cached_usage = dict.fromkeys(requests, False), Usage()
        for request, completion in self.load_completions(uncached_requests):
            if self._is_final(request, completion):
                del uncached_requests[request]
                cached_usage.add_completion(completion)
            else:
                uncached_requests[request] = True
        return uncached_requests, cached_usage

    def _is_final(self, request: Request, completion: Completion) -> bool:
        """False if the completion was truncated and `thinking_tokens` allows a larger output budget."""
        had_full_budget = completion.get("extra_tokens", 0) >= self._thinking_tokens
        return had_full_budget or not needs_larger_budget(completion, compile_answers(request.answers))
