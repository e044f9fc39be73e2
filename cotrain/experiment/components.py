"""Converting between components and blocks: dictionaries of a `_target_` import path and its arguments."""

import difflib
import inspect
import os
import pydoc
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, get_type_hints

import numpy as np
from pydantic import ConfigDict, NonNegativeFloat, TypeAdapter, ValidationError

from cotrain.component import Component, LazyPartial, bind_component, call_with_context
from cotrain.experiment.source_digest import compute_object_digest
from cotrain.runtime.redaction import redact_secrets
from cotrain.types import UserError

Block = dict[str, Any]
ComponentFactory = Callable[[Mapping[str, Any]], Any]  # from a run's context to the bound component

_MISSING = "???"  # OmegaConf's marker of a required value
_VALIDATION_CONFIG = ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True)


@dataclass
class PythonObject:
    """The placeholder in config.yaml for an object that was passed from Python, and has no block."""

    name: str
    digest: str

    def __post_init__(self) -> None:
        raise UserError(f"This run was given the Python object {self.name}. Repeat it from Python.")


def import_target(key: str, block: Block) -> Any:
    """Return the object that `block` names. `key` is the block's dotted name in the settings."""
    import_path = block.get("_target_")
    try:
        target = pydoc.locate(import_path) if isinstance(import_path, str) else None
    except pydoc.ErrorDuringImport as error:
        raise UserError(f"Cannot import {key}._target_={import_path}: {error.value!r}") from error
    if not callable(target):
        raise UserError(
            f"Cannot import {key}._target_={import_path}: there is no such class or function on PYTHONPATH."
        )
    return target


def prepare_component(key: str, block: Block, objects: Mapping[str, Any] | None = None) -> ComponentFactory:
    """Validate `block` against its target's annotations, without creating the component.

    `objects` holds the values of the `PythonObject` placeholders, by dotted key.
    """
    if objects and key in objects:
        return partial(bind_component, objects[key])
    target = import_target(key, block)
    arguments = _validate_arguments(key, target, block, objects or {})
    return lambda context: bind_component(call_with_context(target, context, **arguments), context)


def describe_component(key: str, component: Any, objects: dict[str, Any]) -> Block:
    """Return the block that recreates `component`. An object that has none is added to `objects`."""
    if isinstance(component, Component) and type(component).__module__.startswith("cotrain."):
        parameters = component.get_params(deep=False)
        return {"_target_": f"cotrain.{type(component).__name__}"} | describe_value(key, parameters, objects)
    objects[key] = component
    named = component if hasattr(component, "__qualname__") else type(component)
    return {
        "_target_": f"{PythonObject.__module__}.{PythonObject.__name__}",
        "name": named.__qualname__,
        "digest": compute_object_digest(component),
    }


def describe_value(key: str, value: Any, objects: dict[str, Any]) -> Any:
    """Convert a component's argument to plain data, as `describe_component` does."""
    if value is None or isinstance(value, str | int | float):
        return value.item() if isinstance(value, np.generic) else value
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {name: describe_value(f"{key}.{name}", item, objects) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [describe_value(f"{key}.{index}", item, objects) for index, item in enumerate(value)]
    if isinstance(value, partial) and not value.args and value.func.__module__.startswith("torch.optim."):
        value = LazyPartial(f"torch.optim.{value.func.__name__}", value.keywords)
    if isinstance(value, LazyPartial):
        return {"_target_": value.import_path, "_partial_": True} | describe_value(
            key, value.keywords, objects
        )
    return describe_component(key, value, objects)


def create_unknown_setting_error(key: str, valid_keys: Iterable[str]) -> UserError:
    matches = difflib.get_close_matches(key, list(valid_keys))
    hint = (
        f"Did you mean {' or '.join(matches)}?" if matches else "`cotrain run --cfg job` lists the settings."
    )
    return UserError(f"There is no setting {key}. {hint}")


def translate_validation_error(error: ValidationError, key: str = "") -> UserError:
    """Describe the first violation. Without `key`, the setting is named by the error's location."""
    violation = error.errors()[0]
    key = key or ".".join(str(name) for name in violation["loc"] if str(name).isidentifier())
    if violation["input"] == _MISSING or violation["type"] == "missing":
        return _create_missing_setting_error(key)
    if violation["type"] == "extra_forbidden":
        return create_unknown_setting_error(key, [])
    rule = violation["msg"].removeprefix("Value error, ")
    value = redact_secrets({key: violation["input"]})[key]
    return UserError(f"{key}: {rule[0].lower()}{rule[1:]}; found {value!r}.")


def _validate_arguments(key: str, target: Any, block: Block, objects: Mapping[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(target).parameters
    accepts_any_name = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    hints = get_type_hints(target.__init__ if inspect.isclass(target) else target, include_extras=True)
    arguments = {}
    for name, value in block.items():
        if name in ("_target_", "_partial_"):
            continue
        argument_key = f"{key}.{name}"
        if value == _MISSING:
            raise _create_missing_setting_error(argument_key)
        if name not in parameters and not accepts_any_name:
            raise create_unknown_setting_error(argument_key, [f"{key}.{valid}" for valid in parameters])
        if argument_key in objects:
            arguments[name] = objects[argument_key]
        elif isinstance(value, dict) and "_target_" in value:
            nested_target = import_target(argument_key, value)
            nested = partial(
                nested_target, **_validate_arguments(argument_key, nested_target, value, objects)
            )
            arguments[name] = nested if value.get("_partial_") else nested()
        else:
            hint = hints.get(name, Any)
            if getattr(target, "__module__", "").startswith("torch.optim.") and name in (
                "lr",
                "weight_decay",
            ):
                hint = NonNegativeFloat  # torch would check it only after the replies are paid for
            try:
                arguments[name] = TypeAdapter(hint, config=_VALIDATION_CONFIG).validate_python(value)
            except ValidationError as error:
                raise translate_validation_error(error, argument_key) from error
    return arguments


def _create_missing_setting_error(key: str) -> UserError:
    return UserError(f"This run needs a value for {key}: add {key}=... to the command.")
