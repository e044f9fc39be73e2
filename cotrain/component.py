"""The base class of configurable components, and the conventions that custom ones share with them."""

import inspect
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Self


@dataclass
class Component:
    """A dataclass of settings that follows scikit-learn's parameter protocol.

    The constructor only stores its arguments. A run calls `bind_context` with the context objects that its
    signature names, such as `classes` or `cache_dir`, and uses the result. The component stays unchanged.
    """

    # Whether `identity` holds a checkpoint's name as "model", and its "revision".
    loads_checkpoint: ClassVar[bool] = False

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the settings by name.

        Args:
            deep: Whether to add those of nested components, as `train__epochs`.
        """
        parameters = {field.name: getattr(self, field.name) for field in fields(self)}
        for name, value in list(parameters.items()):
            if deep and isinstance(value, Component):
                parameters |= {f"{name}__{key}": item for key, item in value.get_params().items()}
        return parameters

    def set_params(self, **parameters: Any) -> Self:
        """Change settings in place.

        Args:
            **parameters: New values, under the names that `get_params` returns.
        """
        for key, value in sorted(parameters.items()):
            if key not in (valid_keys := self.get_params()):
                raise ValueError(
                    f"{type(self).__name__} has no parameter {key}. Its parameters: {', '.join(valid_keys)}."
                )
            name, _, nested_key = key.partition("__")
            if nested_key:
                getattr(self, name).set_params(**{nested_key: value})
            else:
                setattr(self, name, value)
        return self

    def copy_with(self, **attributes: Any) -> Self:
        """Return a component with the same settings, no other state, and the extra `attributes`."""
        component = replace(self)
        vars(component).update(attributes)
        return component


@dataclass(frozen=True)
class LazyPartial:
    """Like functools.partial, for a callable that is imported only when it is called."""

    import_path: str
    keywords: Mapping[str, Any]

    def __call__(self, *arguments: Any) -> Any:
        return pkgutil.resolve_name(self.import_path)(*arguments, **self.keywords)


def call_with_context(function: Callable[..., Any], context: Mapping[str, Any], **arguments: Any) -> Any:
    """Call `function` with `arguments`, and with the entries of `context` that its signature names."""
    names = inspect.signature(function).parameters
    return function(**{name: value for name, value in context.items() if name in names} | arguments)


def bind_component(component: Any, context: Mapping[str, Any]) -> Any:
    """Return the object that a run uses: the result of `component.bind_context`, or else `component`."""
    return (
        call_with_context(component.bind_context, context)
        if hasattr(component, "bind_context")
        else component
    )


class WithDefaultHooks:
    """Delegates to `component`, and to `defaults` for the optional hooks that a custom component omits."""

    def __init__(self, component: Any, defaults: Any) -> None:
        self._component, self._defaults = component, defaults

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # copy and pickle look these up before __init__ has run
            raise AttributeError(name)
        is_default = not hasattr(self._component, name) and hasattr(self._defaults, name)
        return getattr(self._defaults if is_default else self._component, name)
