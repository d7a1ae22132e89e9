"""The backward pass for 4-bit layers that bitsandbytes has repacked. The oracle is the weight from before that."""

import pytest
import torch

from kvplugins.hf import repacked


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("kind", ["nf4", "fp4"])
def test_gradients_pass_through_a_layer_that_bitsandbytes_has_repacked(kind, nested):
    bnb = pytest.importorskip("bitsandbytes", minversion="0.49")
    torch.manual_seed(0)
    layer = bnb.nn.Linear4bit(128, 96, quant_type=kind, compress_statistics=nested).to("cpu")
    weight, state = layer.weight, layer.weight.quant_state
    matrix = bnb.functional.dequantize_4bit(weight.data, state)
    weight.data, _ = bnb.functional._convert_weight_packed_for_cpu(weight.data, state)
    layer.forward = lambda x: x.detach() @ matrix.T  # as its kernel, which only some processors have
    before = weight.data.clone(), state.absmax.clone()

    x, gradient = torch.randn(2, 5, 128, requires_grad=True), torch.randn(2, 5, 96)
    with torch.enable_grad(), repacked.differentiable(layer):
        layer(x).add_(1).backward(gradient)
    torch.testing.assert_close(x.grad, gradient @ matrix, rtol=0, atol=0.01)  # the scales are now bfloat16
    torch.testing.assert_close((weight.data, weight.quant_state.absmax), before, rtol=0, atol=0)
    assert weight.quant_state.packing_format_for_cpu
    assert not layer._forward_hooks
