"""A Jinja sandbox that also limits the time and memory of one rendering."""

from collections.abc import Callable, Iterable, Mapping, Sized
from dataclasses import dataclass
from typing import Any

from jinja2 import StrictUndefined, TemplateError, nodes, pass_context
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

MAX_TEMPLATE_CHARACTERS = 100_000
MAX_RENDERED_CHARACTERS = 10_000_000  # per rendering, intermediate values included and row text excluded
MAX_STEPS = 100_000  # loop iterations and function calls
_MAX_TEXT_COPIES = 20
_BUDGET_VARIABLE = "render budget"  # not an identifier, so a template cannot access it


@dataclass
class _RenderBudget:
    remaining_characters: float
    remaining_steps: int = MAX_STEPS

    def record_usage(self, character_count: float, step_count: int = 0) -> None:
        self.remaining_characters -= character_count
        self.remaining_steps -= step_count
        if self.remaining_steps < 0:
            raise TemplateError(f"its loops and calls take more than {MAX_STEPS:,} steps")
        if self.remaining_characters < 0:
            raise TemplateError(f"it builds more than {MAX_RENDERED_CHARACTERS:,} characters")


@pass_context
def _count_value(context: Context, value: Any) -> Any:
    context[_BUDGET_VARIABLE].record_usage(len(value) if isinstance(value, str | list | tuple) else 0)
    return value


@pass_context
def _count_iterations(context: Context, items: Iterable[Any], body_length: int) -> Iterable[Any]:
    items = items if isinstance(items, Sized) else list(items)
    context[_BUDGET_VARIABLE].record_usage(len(items) * body_length, len(items))
    return items


class _BudgetTransformer(NodeTransformer):
    """Wraps each loop's iterable, and each output, concatenation and filter result, in a counting filter."""

    def generic_visit(self, node: Any, *args: Any, **kwargs: Any) -> Any:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            body_length = sum(len(text.data) for text in node.find_all(nodes.TemplateData))
            node.iter = _wrap_in_filter("_count_iterations", node.iter, nodes.Const(body_length))
        elif isinstance(node, nodes.Output):
            node.nodes = [
                child if isinstance(child, nodes.TemplateData) else _wrap_in_filter("_count_value", child)
                for child in node.nodes
            ]
        elif isinstance(node, nodes.Concat | nodes.Add) or (isinstance(node, nodes.Filter) and node.node):
            return _wrap_in_filter("_count_value", node)
        return node


def _wrap_in_filter(filter_name: str, value: nodes.Node, *arguments: nodes.Node) -> nodes.Filter:
    return nodes.Filter(value, filter_name, list(arguments), [], None, None, lineno=value.lineno)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["*", "**"])

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        context[_BUDGET_VARIABLE].record_usage(0, 1)
        return _count_value(context, super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        """Check the result's size before evaluation, because a single `*` or `**` can exhaust memory."""
        sizes = [len(operand) if isinstance(operand, Sized) else float(operand) for operand in (left, right)]
        result_size = self.binop_table[operator](*sizes)  # a huge float raises OverflowError
        if isinstance(left, Sized) or isinstance(right, Sized):
            context[_BUDGET_VARIABLE].record_usage(abs(result_size))
        return self.binop_table[operator](left, right)


_SANDBOX = _Sandbox(undefined=StrictUndefined, optimized=False)
_SANDBOX.filters |= {"_count_value": _count_value, "_count_iterations": _count_iterations}


def find_variables(source: str) -> set[str]:
    """Return the names of the variables that the template `source` reads."""
    return {node.name for node in _SANDBOX.parse(source).find_all(nodes.Name) if node.ctx == "load"}


def compile_template(source: str) -> Callable[[Mapping[str, Any], int], str]:
    """Return a function that renders `source`, given its variables and the length of the row's text."""
    if len(source) > MAX_TEMPLATE_CHARACTERS:
        raise TemplateError(f"it is longer than {MAX_TEMPLATE_CHARACTERS:,} characters")
    syntax_tree = _BudgetTransformer().visit(_SANDBOX.parse(source))
    template = _SANDBOX.from_string(syntax_tree.set_environment(_SANDBOX))

    def render_template(variables: Mapping[str, Any], text_length: int) -> str:
        budget = _RenderBudget(MAX_RENDERED_CHARACTERS + _MAX_TEXT_COPIES * text_length)
        return template.render({**variables, _BUDGET_VARIABLE: budget})

    return render_template
