"""A digest of a custom component's Python source, independent of its file paths."""

import ast
import hashlib
import importlib.util
import inspect
import os
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from functools import cache, partial
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import CodeType
from typing import Any

import numpy as np

from cotrain.storage.hashing import compute_digest

# Upgrading one of these does not start a new run. run.log records the versions.
_LIBRARY_PACKAGES = {"cotrain", "numpy", "peft", "sklearn", "torch", "transformers", *sys.stdlib_module_names}
_MAX_STATE_DEPTH = 6


def is_library_module(module_name: str) -> bool:
    return module_name.partition(".")[0] in _LIBRARY_PACKAGES


def get_defining_module(target: Any, import_path: str) -> str:
    """Return the name of the module that defines `target`, which was imported as `import_path`."""
    module_name = getattr(target, "__module__", None) or ""
    if getattr(sys.modules.get(module_name), getattr(target, "__name__", ""), None) is target:
        return module_name
    # A partial, an instance or a decorated function reports the module of its type or of its wrapper.
    while "." in import_path and import_path not in sys.modules:
        import_path = import_path.rpartition(".")[0]
    return import_path


def compute_source_digest(target: Any, module_name: str) -> str:
    """Hash the code of `module_name` and of the user's modules that it imports, without comments."""
    if syntax_trees := parse_source_files(module_name):
        return compute_digest(sorted(map(ast.unparse, syntax_trees.values())))
    # A notebook's definitions have no source file, so their bytecode is hashed.
    members = vars(target).values() if inspect.isclass(target) else [target]
    return compute_digest(
        [_describe_code(member.__code__) for member in members if inspect.isfunction(member)]
    )


def compute_object_digest(value: Any) -> str:
    """Hash the code and the state of a function or instance that was passed from Python."""

    def describe_value(item: Any, depth: int) -> Any:
        if item is None or isinstance(item, str | int | float):
            return item
        if isinstance(item, np.ndarray | np.generic) and item.dtype != object:
            return hashlib.sha256(item.tobytes()).hexdigest()
        if isinstance(item, os.PathLike):
            return os.fspath(item)
        definition: Any = item if hasattr(item, "__qualname__") else type(item)
        if not depth:  # the depth limit also terminates reference cycles
            return definition.__qualname__
        if isinstance(item, Mapping):
            return sorted(
                ([str(key), describe_value(member, depth - 1)] for key, member in item.items()), key=str
            )
        if isinstance(item, list | tuple):
            return [describe_value(member, depth - 1) for member in item]
        if isinstance(item, partial):
            return describe_value([item.func, item.args, item.keywords], depth)
        module_name = getattr(definition, "__module__", None) or "builtins"
        if is_library_module(module_name):
            return definition.__qualname__
        closure = [cell.cell_contents for cell in getattr(item, "__closure__", None) or ()]
        state = [getattr(item, "__dict__", None), closure, getattr(item, "__defaults__", None)]
        return (
            definition.__qualname__,
            get_source_digest(definition, module_name),
            describe_value(state, depth - 1),
        )

    get_source_digest = cache(compute_source_digest)
    return compute_digest(describe_value(value, _MAX_STATE_DEPTH))


def parse_source_files(module_name: str) -> dict[Path, ast.Module]:
    """Parse `module_name` and, transitively, its imports from the same package or outside site-packages."""
    root_package = module_name.partition(".")[0]
    installed_directories = [
        *site.getsitepackages(),
        site.getusersitepackages(),
        sysconfig.get_path("stdlib"),
    ]
    syntax_trees: dict[Path, ast.Module] = {}
    pending_modules = [module_name]
    while pending_modules:
        name = pending_modules.pop()
        spec = None if is_library_module(name) else _find_spec(name)
        if spec is None or (path := Path(spec.origin or "")).suffix != ".py" or path in syntax_trees:
            continue
        if name.partition(".")[0] == root_package or not any(map(path.is_relative_to, installed_directories)):
            syntax_trees[path] = ast.parse(path.read_bytes())
            pending_modules += _list_imports(syntax_trees[path], spec.parent or "")
    return syntax_trees


def _find_spec(module_name: str) -> ModuleSpec | None:
    """Locate a module without importing it or its parent packages."""
    if module := sys.modules.get(module_name):
        if module.__spec__ is None and (file_name := getattr(module, "__file__", None)):  # a running script
            return ModuleSpec(module_name, None, origin=file_name)
        return module.__spec__
    parent_name, _, child_name = module_name.rpartition(".")
    if not parent_name:
        return importlib.util.find_spec(module_name)
    parent = _find_spec(parent_name)
    if parent is None or not parent.submodule_search_locations:
        return None
    if spec := PathFinder.find_spec(child_name, list(parent.submodule_search_locations)):
        spec.name = module_name
    return spec


def _list_imports(syntax_tree: ast.Module, package: str) -> Iterator[str]:
    for node in ast.walk(syntax_tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (base, *(f"{base}.{alias.name}" for alias in node.names))


def _describe_code(value: Any) -> Any:
    if isinstance(value, CodeType):
        return value.co_code.hex(), value.co_names, list(map(_describe_code, value.co_consts))
    return sorted(map(repr, value)) if isinstance(value, frozenset) else repr(value)
