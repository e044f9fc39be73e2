"""An endpoint's settings, with their defaults and validation."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from cotrain.component import Component
from cotrain.lm.endpoint.access import check_access
from cotrain.types import UserError


@dataclass(kw_only=True)
class EndpointSettings(Component):
    """A model on an OpenAI-compatible server. Replies are cached, so a repeated question is free.

    Args:
        model: The model's name on the server.
        base_url: The server that receives your rows, such as https://api.openai.com/v1.
        api_key_env: The environment variable that holds the key. None sends OPENAI_API_KEY to OpenAI only.
        revision: Any text. Change it to request again when other weights are served under the same name.
        max_requests: A command with more requests to pay for, over all its jobs, needs a confirmation.
        price: The price per million input tokens and per million output tokens, to report the cost.
        concurrency: The maximum number of concurrent requests; fewer are sent to a slow or overloaded server.
        timeout: Seconds to wait for one reply.
        retries: Retries after a server error, a dropped connection or a timeout. A rate limit uses none.
        backoff: Seconds before the first retry. It doubles each time, and Retry-After can lengthen it.
        max_failure_rate: The job stops when a larger fraction of its requests has failed.
        max_characters: A longer prompt has its text fields truncated.
        top_logprobs: The number of top tokens to request; 0 counts the replies' text as votes.
        constrained_output: Whether to restrict replies to the answers, if the server supports it.
        spare_tokens: Output tokens beyond the longest answer, for an opening such as "The answer is".
        thinking_tokens: Further output tokens, if a reply was truncated before its answer.
        extra_body: Added to every request, for example {"reasoning_effort": "low"}.
    """

    model: str
    base_url: str
    api_key_env: str | None = None
    revision: str = ""
    max_requests: NonNegativeInt = 6000
    price: tuple[NonNegativeFloat, NonNegativeFloat] | None = None
    concurrency: Annotated[int, Field(ge=1, le=1000)] = 32
    timeout: Annotated[float, Field(gt=0, le=86400)] = 120
    retries: NonNegativeInt = 6
    backoff: Annotated[float, Field(ge=0, le=600)] = 0.5
    max_failure_rate: Annotated[float, Field(ge=0, le=1)] = 0.2
    max_characters: PositiveInt = 8000
    top_logprobs: NonNegativeInt = 20
    constrained_output: bool = True
    spare_tokens: NonNegativeInt = 12
    thinking_tokens: NonNegativeInt = 2048
    extra_body: Mapping[str, Any] = field(default_factory=dict, repr=False)  # may contain secrets

    # Set by `bind_context`.
    cache_dir: ClassVar[Path | None] = None  # None means $COTRAIN_CACHE, or else ~/.cache/cotrain
    command_directory: ClassVar[Path | None] = None  # jobs with the same directory share one `max_requests`

    def bind_context(self, cache_dir: Path | None = None, command_directory: Path | None = None) -> Self:
        """Validate the settings, and return a copy for one job.

        Args:
            cache_dir: The directory of the reply cache.
            command_directory: A directory shared by the jobs that count toward one `max_requests`.
        """
        if not self.model:
            raise UserError("lm.model is not set. Set it to the model's name on the server.")
        check_access(self.base_url, self.api_key_env)
        if {"model", "messages"} & set(self.extra_body) or self.extra_body.get("stream"):
            raise UserError("lm.extra_body cannot set model, messages or stream=true.")
        return self.copy_with(cache_dir=cache_dir, command_directory=command_directory)
