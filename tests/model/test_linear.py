import pytest
import torch
from torch.nn import functional

from newaconf.model import linear

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")


@pytest.mark.parametrize(("inputs", "outputs", "bias"), [(24, 70, True), (70, 24, True), (16, 16, False)])
def test_onednn_gives_torchs_values_and_gradients(monkeypatch, inputs, outputs, bias):
    monkeypatch.setattr(linear, "_HAS_KERNELS", True)
    monkeypatch.setattr(linear, "_FEWEST_MULTIPLICATIONS", 0)
    torch.manual_seed(0)
    layer, x = linear.Linear(inputs, outputs, bias), torch.randn(9, 3, inputs, requires_grad=True)
    ours, torchs = layer(x.transpose(0, 1)), functional.linear(x.transpose(0, 1), layer.weight, layer.bias)
    assert "OneDnn" in ours.grad_fn.name()
    torch.testing.assert_close(ours, torchs)
    leaves, gradient = [x, *layer.parameters()], torch.randn(outputs, 9, 3).permute(2, 1, 0)
    torch.testing.assert_close(*(torch.autograd.grad(each, leaves, gradient) for each in (ours, torchs)))
    with torch.no_grad():
        torch.testing.assert_close(layer.then_swish(x.transpose(0, 1)), functional.silu(torchs))
