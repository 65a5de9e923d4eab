"""Each CPU kernel against the plain layer that it replaces."""

import copy

import pytest
import torch

from newaconf.model import EncoderConfig, conformer, padding_mask
from newaconf.model.cpu_kernels import Dropout, SubsamplingConv2d


def test_dropout_drops_its_share_everywhere_and_keeps_the_mean():
    torch.manual_seed(0)
    dropout, x = Dropout(), torch.ones(100_001, 4)[:, :3]
    dropout.p = 0.25
    y = dropout(x)
    torch.testing.assert_close((y == 0).float().mean(0), torch.full([3], 0.25), atol=0.005, rtol=0)
    assert y.unique().tolist() == pytest.approx([0, 4 / 3])
    assert ((y == 0) & (dropout(x) == 0)).float().mean().item() == pytest.approx(0.25**2, abs=0.005)
    assert torch.equal(copy.copy(dropout).eval()(x), x)


@pytest.mark.parametrize("frames", [1, 2, 3, 8, 9])
@pytest.mark.parametrize("mels", [1, 4, 5])
def test_the_subsampling_gradient_equals_torchs(frames, mels):
    torch.manual_seed(0)
    conv, x = SubsamplingConv2d(128, 5), torch.randn(2, 128, frames, mels, requires_grad=True)
    ours, torchs = conv(x), torch.nn.Conv2d.forward(conv, x)
    assert ours.grad_fn.name() != torchs.grad_fn.name()
    gradients = (torch.autograd.grad(y.sin().sum(), [x, *conv.parameters()]) for y in (ours, torchs))
    torch.testing.assert_close(*gradients)


def test_subsampling_clip_by_clip_gives_the_batchs_frames_and_gradients(monkeypatch):
    torch.manual_seed(0)
    subsampler = conformer.Subsampler(EncoderConfig(width=8, subsampling_channels=128), mels=6).double()
    features, lengths = torch.randn(4, 19, 6).double(), torch.tensor([0, 1, 10, 15])

    def frames_and_gradients():
        x = subsampler(features, lengths)
        real = x[~padding_mask(subsampler.frame_count(lengths), x.shape[1])]
        return x.shape, real, torch.autograd.grad(real.sin().sum(), [*subsampler.parameters()])

    found = frames_and_gradients()
    monkeypatch.setattr(conformer, "is_quicker_by_clip", lambda *_: False)
    torch.testing.assert_close(found, frames_and_gradients())
