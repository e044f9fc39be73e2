"""Faster replacements for the activation, normalization and attention of a loaded language model."""

from functools import partial
from typing import Any

import torch

from cotrain.lm.local.t5_forward import T5_TYPES, run_t5_attention
from cotrain.runtime.hardware import Hardware

_ATTENTION_NAME = "cotrain"
_RMS_NORM_CLASSES = (
    "T5LayerNorm",
    "MT5LayerNorm",
    "LlamaRMSNorm",
    "MistralRMSNorm",
    "Qwen2RMSNorm",
    "Qwen3RMSNorm",
)


def patch_model(model: Any, hardware: Hardware) -> None:
    _patch_gelu(model, hardware)
    _patch_rms_norms(model)
    if model.config.model_type in T5_TYPES:
        _patch_t5_attention(model)


def _patch_gelu(model: Any, hardware: Hardware) -> None:
    """Use one kernel instead of eight. The exact GELU is faster on a CPU, and within bfloat16 rounding."""
    gelu = torch.nn.GELU("none" if hardware.is_cpu_bfloat16 else "tanh")
    for module in list(model.modules()):
        if type(getattr(module, "act", None)).__name__ == "NewGELUActivation":
            module.act = gelu


def _patch_rms_norms(model: Any) -> None:
    """Use torch's fused kernel, which exists only for CUDA."""
    for module in model.modules():
        if type(module).__name__ in _RMS_NORM_CLASSES and module.weight.is_cuda:
            weight, epsilon = module.weight, module.variance_epsilon
            module.forward = partial(
                torch.rms_norm, normalized_shape=weight.shape, weight=weight, eps=epsilon
            )


def _patch_t5_attention(model: Any) -> None:
    import transformers

    transformers.AttentionInterface.register(_ATTENTION_NAME, run_t5_attention)
    eager_mask = transformers.AttentionMaskInterface()["eager"]
    transformers.AttentionMaskInterface.register(_ATTENTION_NAME, eager_mask)
    for module in model.modules():  # the encoder and the decoder have separate configs
        if isinstance(module, transformers.PreTrainedModel):
            module.config._attn_implementation = _ATTENTION_NAME
