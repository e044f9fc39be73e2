"""The contracts of a language model, and of the probabilities that the label model reads."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from cotrain.lm.prompts import Fields, Prompt
from cotrain.types import Example

CONTENT_FREE_INPUTS = "N/A", "", "[MASK]"  # the inputs of Calibrate Before Use (Zhao et al. 2021)


class Question(NamedTuple):
    """One prompt applied to one row.

    Args:
        prompt: The template with its answers; `prompt.render(fields)` is the text.
        fields: The row's texts by column name.
    """

    prompt: Prompt
    fields: Fields


class Reply(NamedTuple):
    """A language model's output for one question.

    Args:
        answers: Each answer's probability, not normalised; all zero for an abstention.
        related: The other likely first tokens, with their probabilities.
        missing: Whether the request failed, so that it is to be repeated. An abstention is not missing.
    """

    answers: Sequence[float]
    related: dict[str, float]
    missing: bool = False


class LanguageModel(Protocol):
    """A model that answers any question. It caches its replies, so a repeated question is free."""

    def render(self, question: Question) -> str:
        """Return the model's input for `question`."""
        ...

    def estimate(self, questions: Sequence[Question]) -> str:
        """Return a sentence that states how many of `questions` are cached, and the cost of the others."""
        ...

    def ask(self, questions: Sequence[Question]) -> list[Reply]:
        """Return one reply for each of `questions`, in order."""
        ...


class Source(Protocol):
    """The paper's φ for k prompts: the only input of the label model."""

    def phi(self, examples: Sequence[Example]) -> np.ndarray:
        """(rows, k, V): the answers in class order, then related tokens. Sums to 1, or 0 if unanswered."""
        ...

    def content_free(self) -> np.ndarray:
        """(k, classes): each prompt's answer probabilities for content-free inputs."""
        ...
