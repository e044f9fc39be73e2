"""Calling transformers without downloading code or leaving changes in its global state."""

import gc
import logging
import os
import pickle
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

from safetensors import SafetensorError

from cotrain.runtime.checkpoints.files import matches_any
from cotrain.types import UserError

_KERNELS_VARIABLE = "USE_HUB_KERNELS"
# transformers runs these formats with kernels that it downloads during the first forward pass.
_HUB_KERNEL_QUANTIZATIONS = "eetq", "fbgemm_fp8", "fp8", "metal", "mxfp4", "mxfp8", "nvfp4"
_KERNELS_HINT = f"Set {_KERNELS_VARIABLE}=1 to allow that, or use another model."
_LISTED_WEIGHT_COUNT = 4
_UNSET = object()


@contextmanager
def disable_garbage_collection() -> Iterator[None]:
    """Disable garbage collection: imports and loading create many objects, which each pass would visit."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def override_attribute(owner: Any, name: str, value: Any) -> Iterator[None]:
    previous = getattr(owner, name, _UNSET)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if previous is _UNSET:
            delattr(owner, name)
        else:
            setattr(owner, name, previous)


@contextmanager
def suppress_warnings(logger_name: str) -> Iterator[None]:
    logger = logging.getLogger(logger_name)
    previous_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(previous_level)


@contextmanager
def silence_transformers() -> Iterator[None]:
    """Hide transformers' warnings and progress bars inside the block."""
    from transformers.utils import logging as transformers_logging

    previous_hook = transformers_logging.set_tqdm_hook(
        lambda factory, args, kwargs: factory(*args, **{**kwargs, "disable": True})
    )
    try:
        with suppress_warnings("transformers"):
            yield
    finally:
        transformers_logging.set_tqdm_hook(previous_hook)


@contextmanager
def translate_load_errors(model_name: str) -> Iterator[None]:
    """Raise the errors that damaged or unsupported model files cause as UserError."""
    try:
        yield
    except (OSError, ValueError, ImportError, EOFError, SafetensorError, pickle.UnpicklingError) as error:
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        if "trust_remote_code" in str(error):
            reason = "it needs its own Python code, which cotrain never runs. Use another model."
        raise UserError(f"Cannot load the model {model_name}: {reason}") from error


def are_hub_kernels_allowed() -> bool:
    """Return whether the user has enabled hub kernels. transformers' own default is to enable them."""
    return os.environ.get(_KERNELS_VARIABLE, "").lower() in ("1", "true", "yes", "on", "y")


@contextmanager
def block_hub_kernels() -> Iterator[None]:
    """Keep the models built inside the block from downloading compiled kernels, unless the user allows it.

    With the variable off, transformers selects its PyTorch implementations. Some architectures (RWKV,
    YOSO) and a config's `attn_implementation` ignore the variable, so the download function is replaced too.
    """
    with ExitStack() as stack:
        if not are_hub_kernels_allowed():
            from transformers.integrations import hub_kernels

            if (previous := os.environ.get(_KERNELS_VARIABLE)) is None:
                stack.callback(os.environ.pop, _KERNELS_VARIABLE, None)
            else:
                stack.callback(os.environ.update, {_KERNELS_VARIABLE: previous})
            os.environ[_KERNELS_VARIABLE] = "NO"
            stack.enter_context(override_attribute(hub_kernels, "get_kernel_hub", _reject_kernel))
        yield


def _reject_kernel(repository: str, **options: Any) -> NoReturn:
    raise ValueError(f"it would download and run the code in {repository}. {_KERNELS_HINT}")


def check_quantization(model: Any, model_name: str) -> None:
    """Reject a loaded model whose forward pass would download a kernel."""
    config = getattr(getattr(model, "hf_quantizer", None), "quantization_config", None)
    method = getattr(config, "quant_method", None)
    is_quantized = method in _HUB_KERNEL_QUANTIZATIONS and not getattr(config, "dequantize", False)
    if is_quantized and not are_hub_kernels_allowed():
        raise UserError(
            f"Cannot load the model {model_name}: its {getattr(method, 'value', method)} weights need "
            f"code that is downloaded from the hub. {_KERNELS_HINT}"
        )


def check_weights(
    model: Any, loading_info: Mapping[str, Any], optional_weights: Collection[str], model_name: str
) -> None:
    """Reject a model in which transformers initialised weights at random, except `optional_weights`."""
    invalid_weights = {
        "missing": [name for name in loading_info["missing_keys"] if not matches_any(name, optional_weights)],
        "of the wrong shape": [
            f"{name} (found {list(actual)}, expected {list(expected)})"
            for name, actual, expected in loading_info["mismatched_keys"]
        ],
    }
    descriptions = [
        f"{len(names)} {problem}: {', '.join(sorted(names)[:_LISTED_WEIGHT_COUNT])}"
        + ", ..." * (len(names) > _LISTED_WEIGHT_COUNT)
        for problem, names in invalid_weights.items()
        if names
    ]
    if descriptions:
        raise UserError(
            f"The weights of {model_name} do not match the architecture {type(model).__name__} "
            f"({'; '.join(descriptions)}). Use a complete checkpoint that loads without trust_remote_code."
        )
