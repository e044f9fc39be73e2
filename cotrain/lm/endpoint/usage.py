"""Request and token counts, as a server reported them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from cotrain.lm.endpoint.completion import TOKEN_COUNT_NAMES, Completion

_TOKENS_PER_PRICE_UNIT = 1_000_000


@dataclass
class Usage:
    request_count: int = 0
    unreported_count: int = 0  # replies without token counts
    tokens: Counter[str] = field(default_factory=Counter)

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.request_count + other.request_count,
            self.unreported_count + other.unreported_count,
            self.tokens + other.tokens,
        )

    @property
    def reported_count(self) -> int:
        return self.request_count - self.unreported_count

    def add_completion(self, completion: Completion) -> None:
        self.request_count += 1
        self.unreported_count += "usage" not in completion
        self.tokens.update(completion.get("usage", {}))

    def to_dict(self, price: Sequence[float] | None) -> dict[str, float]:
        counts: dict[str, float] = {
            "request_count": self.request_count,
            "unreported_count": self.unreported_count,
            **{name: self.tokens[name] for name in TOKEN_COUNT_NAMES},
        }
        if price is not None:
            counts["cost"] = compute_cost(
                price, self.tokens["prompt_tokens"], self.tokens["completion_tokens"]
            )
        return counts


def compute_cost(price: Sequence[float], input_tokens: int, output_tokens: int) -> float:
    """`price` is per million input tokens and per million output tokens."""
    input_price, output_price = price
    return (input_price * input_tokens + output_price * output_tokens) / _TOKENS_PER_PRICE_UNIT
