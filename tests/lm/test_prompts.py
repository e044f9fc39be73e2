from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from cotrain.lm.prompts import Prompt, resolve_answer_words
from cotrain.types import UserError


@given(st.text() | st.sampled_from(["{{ 7*7 }}", "${HOME}", "{% raw %}", "<script>"]))
def test_field_value_is_not_evaluated_as_template(text):
    assert (
        Prompt("<{{ text }}|{{ question }}>", ("a", "b"), question=text).render({"text": text})
        == f"<{text}|{text}>"
    )


@pytest.mark.parametrize(
    "template", ["{{ text.__class__.__mro__ }}", "{{ answers.__len__() }}", "{{ txet }}", "{{ text"]
)
def test_unsafe_or_invalid_template_is_rejected(template):
    with pytest.raises(UserError, match="Cannot render the template"):
        Prompt(template, ("a", "b")).render({"text": "x"})


@pytest.mark.parametrize(
    ("template", "expected_message"),
    [
        ("x" * 100_001, "longer than 100,000"),
        ("{% for a in range(999) %}{% for b in range(999) %}{% endfor %}{% endfor %}", "100,000 steps"),
        ("{% macro f(n) %}{{ n and f(n - 1) ~ f(n - 1) or '' }}{% endmacro %}{{ f(40) }}", "100,000 steps"),
        ("{% for a in range(9999) %}" + "x" * 2000 + "{% endfor %}", "10,000,000 characters"),
        ("{% set text = text ~ text %}" * 60, "10,000,000 characters"),
        ("{{ text" + " | replace('x', 'xxxx')" * 30 + " }}", "10,000,000 characters"),
        ("{{ text * 99999999999 }}", "10,000,000 characters"),
        ("{{ 9 ** (9 ** 9) }}", "out of range|too large"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
    ],
    ids=lambda value: value[:30],
)
def test_template_exceeding_budget_is_rejected(template, expected_message):
    with pytest.raises(UserError, match=expected_message):
        Prompt(template, ("a", "b")).render({"text": "x"})


def test_budget_allows_maximum_cell_length_and_class_count():
    answers, text = tuple(f"class {n}" for n in range(1000)), "X" * 10_000_000
    template = "{{ '-' * (2 ** 2 - 1) }}{% filter upper %}a{% endfilter %}"
    template += "{% for a in answers | reverse %}{{ a }},{% endfor %}{{ text | lower }}"
    rendered = Prompt(template, answers).render({"text": text})
    assert rendered == f"---A{','.join(answers[::-1])},{text.lower()}"


def test_demonstrations_precede_row_with_answers():
    prompt = Prompt("Q: {{ input }}\nA:", ("no", "yes"), demonstrations=(({"text": "one"}, 1),))
    assert prompt.render({"text": "two"}) == "Q: one\nA: yes\n\nQ: two\nA:"


@given(st.integers(30, 3000), st.integers(0, 4000))
def test_truncation_shortens_only_longest_field_to_limit(max_length, length):
    prompt, fields = Prompt("{{ a }} / {{ b }} True?", ("a", "b")), {"a": "x" * length, "b": "short"}
    text = prompt.render_truncated(fields, lambda text: len(text) <= max_length, "limit")
    assert text.endswith("/ short True?") and len(text) == min(max_length, len(prompt.render(fields)))


def test_answer_words_are_resolved_and_validated():
    assert resolve_answer_words(["card_lost", "ham"], {"ham": "personal"}) == ("card lost", "personal")
    with pytest.raises(UserError, match="non-empty and distinct"):
        resolve_answer_words(["a_b", "A b"], {})
    with pytest.raises(UserError, match="answers for spam"):
        resolve_answer_words(["a", "b"], {"spam": "x"})


@pytest.mark.parametrize("question", ["", "Which team?"])
@pytest.mark.parametrize(
    "column", ["question", "input", "answer", "answers", "descriptions", "fields", "loop"]
)
def test_column_name_does_not_change_built_in_prompts(column, question):
    config = yaml.safe_load((Path(__file__).parents[2] / "configs/prompts/auto.yaml").read_text())
    for template in config["templates"]:
        prompt = Prompt(template, ("a", "b"), question=question)
        assert prompt.render({column: "my parcel"}) == prompt.render({"text": "my parcel"})


def test_template_can_read_column_named_question():
    fields = {"passage": "It rains.", "question": "Is it wet"}
    by_name = Prompt("{{ passage }} {{ question }}?", ("a", "b"), question="Yes or no?")
    assert by_name.render(fields) == "It rains. Is it wet?"
    with_input = Prompt("{{ input[:7] }} {{ fields.question }}? {{ question }}", ("a", "b"), question="Say.")
    assert with_input.render(fields) == "passage Is it wet? Say."
