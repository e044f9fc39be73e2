"""Linear and attention kernels that several fast paths share."""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

# bfloat16 spans 1e-38 to 3e38. These bounds on a softmax denominator leave a margin for the product with
# the values and, in training, for small gradients.
_MIN_DENOMINATOR, _MAX_DENOMINATOR, _MAX_TRAINING_DENOMINATOR = 1e-30, 1e34, 1e30
_BATCH_SIZE_HINT = 2048


class PackedLinear:
    """An inference-only linear layer. oneDNN stores the weight in its blocked layout, and fuses the GELU."""

    def __init__(self, weight: Tensor, bias: Tensor, gelu: bool = False) -> None:
        self.is_packed = weight.is_cpu and weight.dtype in _get_packable_dtypes()
        if self.is_packed:
            weight = torch.ops.mkldnn._reorder_linear_weight(weight, _BATCH_SIZE_HINT)
        self.weight, self.bias, self.gelu = weight, bias, gelu

    def __call__(self, inputs: Tensor) -> Tensor:
        if self.is_packed:
            post_op, variant = ("gelu", "none") if self.gelu else ("none", "")
            return torch.ops.mkldnn._linear_pointwise(inputs, self.weight, self.bias, post_op, [], variant)
        outputs = functional.linear(inputs, self.weight, self.bias)
        return functional.gelu(outputs) if self.gelu else outputs


def compute_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float, bias_start: int = 0
) -> Tensor:
    """Compute attention on (rows, heads, tokens, head size) tensors.

    `bias` is added to the scaled scores. It must be zero for the keys before index `bias_start`.
    """
    if not (query.is_cpu and query.dtype == torch.bfloat16):
        return functional.scaled_dot_product_attention(query, key, value, bias, scale=scale)
    # Skip softmax's subtraction of the maximum, which is most of its time, unless the exponentials overflow.
    query = query if scale == 1 else query * scale
    scores = query @ key.mT
    (scores[..., bias_start:] if bias_start else scores).add_(bias[..., bias_start:])
    weights = scores.exp_()
    denominators = weights.sum(dim=-1, keepdim=True)
    minimum, maximum = denominators.aminmax()
    upper_bound = _MAX_TRAINING_DENOMINATOR if denominators.requires_grad else _MAX_DENOMINATOR
    if minimum > _MIN_DENOMINATOR and maximum < upper_bound:
        return (weights @ value).div_(denominators)
    return (query @ key.mT).add_(bias).softmax(dim=-1) @ value


def align_bias(bias: Tensor) -> Tensor:
    """Give the rows a stride that CUDA's fused attention accepts, so that no layer has to copy the bias."""
    if not bias.is_cuda:
        return bias.contiguous()
    return functional.pad(bias, (0, -bias.shape[-1] % 16)).contiguous()[..., : bias.shape[-1]]


@cache
def _get_packable_dtypes() -> tuple[torch.dtype, ...]:
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return (torch.float32, torch.bfloat16) if has_avx512 and torch.backends.mkldnn.is_available() else ()
