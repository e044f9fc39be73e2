"""Prompts: sandboxed templates, their answer words and their demonstrations."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from cotrain.lm.templates import compile_template, find_variables
from cotrain.types import UserError

Fields = Mapping[str, str]

_RENDER_ERRORS = (
    TemplateError,
    ArithmeticError,
    LookupError,
    TypeError,
    ValueError,
    MemoryError,
    RecursionError,
)


@dataclass(frozen=True)
class Prompt:
    """A template with the answer text of each class. Field values are never evaluated as templates.

    The template's variables are each text field by name, `fields` (a mapping of all of them), `input` (all of
    them as one string), `answers`, `descriptions` and `question`. A field named `question`, as in BoolQ,
    shadows that variable only in a template that does not use `input`.

    Args:
        template: The Jinja source.
        answers: The answer text of each class, in class order.
        descriptions: A description of each class, in class order.
        question: The task's question.
        demonstrations: Few-shot examples, as (fields, class index) pairs.
    """

    template: str
    answers: tuple[str, ...]
    descriptions: tuple[str, ...] = ()
    question: str = ""
    demonstrations: tuple[tuple[Fields, int], ...] = ()

    def render(self, fields: Fields, limit: int | None = None) -> str:
        """Return the prompt text for one row, after the demonstrations.

        Args:
            fields: The row's text fields, by name.
            limit: The maximum number of characters of each field, or None for no truncation.
        """
        demonstration_texts = [
            f"{self._render_row(row, limit)} {self.answers[label]}" for row, label in self.demonstrations
        ]
        return "\n\n".join([*demonstration_texts, self._render_row(fields, limit)])

    def render_truncated(
        self, fields: Fields, is_within_limit: Callable[[str], bool], setting_name: str
    ) -> str:
        """Return the longest rendering within a limit. The longest fields are truncated, never the template.

        Args:
            fields: The row's text fields, by name.
            is_within_limit: Whether a rendered prompt is short enough.
            setting_name: The setting that defines the limit, for the error message.
        """
        if not is_within_limit(self.render(fields, 1)):
            raise UserError(
                f"A prompt is too long even without its text. Raise {setting_name} or shorten the template: "
                f"{self.template[:80]!r}"
            )
        rows = [fields, *(row for row, _ in self.demonstrations)]
        max_field_length = max(len(text) for row in rows for text in row.values())
        # Exponential search: its cost depends on the limit, not on the length of a huge field.
        low, high = 1, 512
        while high <= max_field_length and is_within_limit(self.render(fields, high)):
            low, high = high, 2 * high
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if is_within_limit(self.render(fields, middle)) else (low, middle)
        return self.render(fields, low)

    def _render_row(self, fields: Fields, limit: int | None) -> str:
        texts = {name: text[:limit] for name, text in fields.items()}
        named_texts = "\n".join(f"{name}: {text}" for name, text in texts.items()) if len(texts) > 1 else None
        built_in_variables = {
            "fields": texts,
            "input": named_texts or "".join(texts.values()),
            "answers": self.answers,
            "descriptions": self.descriptions or ("",) * len(self.answers),
        }
        try:
            render_template = self._compiled_template
            uses_input = "input" in self._variable_names
            question = self.question if uses_input else texts.get("question", self.question)
            variables = {**texts, **built_in_variables, "question": question}
            return render_template(variables, sum(map(len, texts.values()))).strip()
        except _RENDER_ERRORS as error:
            raise UserError(
                f"Cannot render the template {self.template[:80]!r}: {error}. "
                f"The text fields are {', '.join(fields)}."
            ) from error

    @cached_property
    def _compiled_template(self) -> Callable[[Mapping[str, Any], int], str]:
        return compile_template(self.template)

    @cached_property
    def _variable_names(self) -> set[str]:
        return find_variables(self.template)


def resolve_answer_words(classes: Sequence[str], words: Mapping[str, str]) -> tuple[str, ...]:
    """Return each class's answer: its entry in `words`, or else its name with spaces for underscores."""
    if unknown_classes := [name for name in words if name not in classes]:
        raise UserError(
            f"The prompts have answers for {', '.join(unknown_classes)}, but the classes are "
            f"{', '.join(classes)}."
        )
    answers = tuple(words.get(name, name.replace("_", " ")).strip() for name in classes)
    if len({answer.casefold() for answer in answers} - {""}) < len(answers):
        raise UserError(f"Answers must be non-empty and distinct, ignoring case: {', '.join(answers)}.")
    return answers
