"""The cost estimate before a job, and the log messages about its replies."""

import logging
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from cotrain.lm.endpoint.completion import Completion, is_truncated
from cotrain.lm.endpoint.parsing import ParsedReply
from cotrain.lm.endpoint.request import Request
from cotrain.lm.endpoint.settings import EndpointSettings
from cotrain.lm.endpoint.usage import Usage, compute_cost

_BYTES_PER_TOKEN = 4
_MAX_LISTED_REASONS = 10


class LogMessage(NamedTuple):
    key: str  # the same for messages that differ only in their counts
    level: int
    text: str


@dataclass
class ReplyStatistics:
    """Counts over the distinct replies of one job."""

    reply_count: int = 0
    sampled_count: int = 0
    truncated_count: int = 0
    without_logprobs_count: int = 0
    floor_count: int = 0
    answer_mass_sum: float = 0.0
    kinds: Counter[str] = field(default_factory=Counter)
    models: Counter[str] = field(default_factory=Counter)

    def add_reply(self, completion: Completion, parsed_reply: ParsedReply) -> None:
        self.reply_count += 1
        self.sampled_count += completion.get("sampled", False)
        self.truncated_count += is_truncated(completion) and "extra_tokens" in completion
        self.without_logprobs_count += not completion["positions"]
        self.floor_count += parsed_reply.has_floor
        self.answer_mass_sum += parsed_reply.answer_mass
        self.kinds[parsed_reply.kind] += 1
        if "model" in completion:
            self.models[completion["model"]] += 1

    def list_messages(self, model: str) -> Iterator[LogMessage]:
        if len(self.models) > 1:
            counts = " and ".join(f"{name} ({count:,})" for name, count in self.models.items())
            yield LogMessage(
                f"{len(self.models)} models",
                logging.WARNING,
                f"The model behind lm.model={model} has changed. This job's replies come from {counts}. Set "
                "lm.revision to a new value to request all of them from the current model.",
            )
        if 0 < self.reply_count == self.without_logprobs_count:
            text = "The server returned no log-probabilities, so the replies' text is used as votes."
            yield LogMessage("no_logprobs", logging.WARNING, text)
        if self.kinds["probabilities"]:
            mean_mass = self.answer_mass_sum / self.kinds["probabilities"]
            text = f"On average {mean_mass:.1%} of the probability mass is on the answers."
            yield LogMessage("answer_mass", logging.INFO, text)
        for count, level, predicate in (
            (
                self.sampled_count,
                logging.WARNING,
                "are sampled, not greedy: the server rejects temperature=0, or lm.extra_body sets another "
                "temperature. A repeated request could give another answer",
            ),
            (self.truncated_count, logging.INFO, "reached the output limit set by lm.thinking_tokens"),
            (
                self.floor_count,
                logging.INFO,
                "lack an answer among the top tokens, which gets the floor value",
            ),
            (self.kinds["vote"], logging.INFO, "count as votes, without log-probabilities"),
            (self.kinds["abstention"], logging.WARNING, "are abstentions: they state no single class"),
        ):
            if count:
                yield LogMessage(predicate, level, f"{count} of {self.reply_count} replies {predicate}.")


def list_usage_messages(usage: Usage, settings: EndpointSettings) -> Iterator[LogMessage]:
    if usage.reported_count:
        counts = usage.to_dict(settings.price)
        cost = f", which cost {counts['cost']:,.4f} at lm.price" if "cost" in counts else ""
        yield LogMessage(
            "usage",
            logging.INFO,
            f"The server reported {counts['prompt_tokens']:,} input tokens and "
            f"{counts['completion_tokens']:,} output tokens ({counts['reasoning_tokens']:,} of them "
            f"thinking) for {usage.reported_count:,} replies{cost}.",
        )


def list_failure_messages(reasons: Iterable[str]) -> Iterator[LogMessage]:
    counts = Counter(reasons)
    if counts:
        text = f"{counts.total()} requests failed. The same command sends them again."
        yield LogMessage("failures", logging.WARNING, text)
    for reason, count in counts.most_common(_MAX_LISTED_REASONS):
        yield LogMessage(reason, logging.WARNING, f"  {count} × {reason}")


def format_estimate(
    settings: EndpointSettings,
    uncached_requests: Collection[Request],
    total_count: int,
    cached_usage: Usage,
    later_count: int = 0,
) -> str:
    """`later_count` is an upper bound on the requests of later batches, assumed to be of the same size."""
    request_count, details = len(uncached_requests) + later_count, ""
    if uncached_requests:
        scale = request_count / len(uncached_requests)
        byte_count = sum(len(request.text.encode()) for request in uncached_requests)
        input_tokens = round(scale * byte_count) // _BYTES_PER_TOKEN
        output_tokens = round(scale * sum(request.answer_tokens for request in uncached_requests))
        if cached_tokens := cached_usage.tokens["completion_tokens"]:
            output_tokens = cached_tokens * request_count // cached_usage.reported_count
        details = f" (about {input_tokens:,} input tokens and {output_tokens:,} output tokens"
        if settings.price is not None:
            details += f", or {compute_cost(settings.price, input_tokens, output_tokens):,.4f} at lm.price"
        if settings.thinking_tokens:
            details += f"; thinking can add up to {settings.thinking_tokens * request_count:,} tokens"
        details += ")"
    return (
        f"{'At most ' if later_count else ''}{request_count:,} requests to {settings.model} at "
        f"{settings.base_url} to pay for{details}; "
        f"{total_count - len(uncached_requests):,} replies are already stored."
    )
