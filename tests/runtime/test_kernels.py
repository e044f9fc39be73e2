import pytest
import torch

from cotrain.runtime.batching import to_additive_mask
from cotrain.runtime.kernels import PackedLinear, compute_attention


@pytest.mark.parametrize("shift", [0, 60, 200, -200])  # exp overflows at 200, and underflows at -200
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_equals_softmax_for_any_score_magnitude(shift, dtype):
    torch.manual_seed(0)
    query, key, value = torch.randint(-1, 2, (3, 2, 4, 9, 8)).to(dtype)  # the scores are then exact
    bias = to_additive_mask(torch.arange(9) < torch.tensor([9, 3])[:, None], dtype)[:, None, None] + shift
    expected = (query.double() @ key.double().mT * 2 + bias).softmax(dim=-1) @ value.double()
    actual = compute_attention(query, key, value, bias, 2, bias_start=0 if shift else 3)
    torch.testing.assert_close(actual.double(), expected, atol=0.03, rtol=0)


@pytest.mark.parametrize("gelu", [False, True])
def test_packed_linear_equals_linear_layer(gelu):
    torch.manual_seed(0)
    layer, inputs = torch.nn.Linear(24, 40).requires_grad_(False), torch.randn(3, 5, 24)
    expected = torch.nn.functional.gelu(layer(inputs)) if gelu else layer(inputs)
    torch.testing.assert_close(PackedLinear(layer.weight, layer.bias, gelu)(inputs), expected)
