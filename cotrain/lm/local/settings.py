"""The settings of a local language model. This module does not import torch."""

from dataclasses import dataclass

from pydantic import PositiveInt

from cotrain.component import Component


@dataclass
class LocalModelSettings(Component):
    """An encoder-decoder or causal language model that runs in this process. Its scores are cached.

    Args:
        model: A hub name or a directory.
        max_tokens: The maximum length of a prompt. A longer row's text is truncated.
        any_case: Whether to sum each answer's probability as written, capitalised and in lower case.
        length_normalise: Whether an answer's score is its mean log-probability per token, not the sum.
        device_map: Passed to transformers; "auto" spreads a large model over several GPUs.
    """

    loads_checkpoint = True

    model: str = "google/flan-t5-base"
    max_tokens: PositiveInt = 1024
    any_case: bool = True
    length_normalise: bool = False
    device_map: str | dict[str, str | int] | None = None
