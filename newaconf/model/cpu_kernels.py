"""Replacements for torch's layers that exist only to be faster on a CPU.

Each acts as the plain layer does, and falls back on it on other devices. `benchmarks/cpu_kernels.py`
measures what each is worth; one that saves under 3% of a training step or of transcribing does not belong.
"""

import itertools
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.grad import conv2d_input, conv2d_weight

from newaconf.model.derived import is_intercepted
from newaconf.model.fused_attention import fused_attention, is_eager
from newaconf.model.low_precision import current_precision, low_precision_conv2d

# Dropout

_MASK_OFFSETS = 1 << 20


class Dropout(nn.Dropout):
    """Dropout that takes each mask from a random offset in one long mask.

    On a CPU, torch draws a double for each value, on one thread. The rate starts at zero until training
    calls `AcousticModel.set_dropout`.
    """

    def __init__(self) -> None:
        super().__init__(0.0)

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.p and x.is_cpu) or torch.compiler.is_compiling():
            return super().forward(x)
        mask = _long_mask(1 << (x.numel() + _MASK_OFFSETS).bit_length(), self.p, x.dtype)
        start = int(torch.randint(_MASK_OFFSETS, ()))
        return x * mask[start : start + x.numel()].view(x.shape)


@lru_cache(maxsize=8)
def _long_mask(size: int, probability: float, dtype: torch.dtype) -> Tensor:
    kept = torch.rand(size, generator=torch.Generator().manual_seed(0)) >= probability
    return kept.to(dtype) / (1 - probability)


def biased_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, dropout: Dropout) -> Tensor:
    """Attention over [..., frames, head width], with `bias` [..., frames, frames] added to its scores.

    No fused CPU kernel has dropout or a gradient for the bias, and torch's fallback uses its slow dropout.
    A hook on `dropout` sees the attention weights, on any device.
    """
    if (dropout.training and query.is_cpu and not torch.compiler.is_compiling()) or is_intercepted(dropout):
        scores = ((query * query.shape[-1] ** -0.5) @ key.mT).add_(bias)
        return dropout(scores.softmax(-1)) @ value
    return fused_attention(query, key, value, bias, dropout.p if dropout.training else 0.0)


# The subsampling convolutions

_MIN_CHANNELS = 128  # With fewer, torch's own gradient is the faster, and a whole batch fits in the cache.


def is_quicker_by_clip(features: Tensor, channels: int) -> bool:
    """Whether to convolve each clip alone. It then needs no padding, and its channels stay in the cache."""
    return channels >= _MIN_CHANNELS and features.is_cpu and not torch.compiler.is_compiling()


class SubsamplingConv2d(nn.Conv2d):
    """A 3 by 3 convolution with a stride of 2. On a CPU, its gradient is computed by matrix products."""

    def __init__(self, in_channels: int, out_channels: int, groups: int = 1) -> None:
        super().__init__(in_channels, out_channels, 3, stride=2, padding=1, groups=groups)

    def forward(self, x: Tensor) -> Tensor:
        """From [batch, channels, frames, mels] to half as many frames and mels, rounded up."""
        if self.groups == 1 and self.in_channels > 1 and current_precision() != "fp32":
            return low_precision_conv2d(x, self)
        is_wide = self.groups == 1 and self.in_channels >= _MIN_CHANNELS
        if is_wide and x.is_cpu and x.requires_grad and not torch.is_autocast_enabled("cpu") and is_eager():
            return _ConvWithMatmulGradient.apply(x, self.weight, self.bias)
        return super().forward(x)


class _ConvWithMatmulGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        context.save_for_backward(x, weight)
        return functional.conv2d(x, weight, bias, stride=2, padding=1)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each of the kernel's nine taps is a linear layer over channels, so it takes two products."""
        if torch.is_grad_enabled():  # A second gradient is to come, which writing in place would spoil.
            x, weight = context.saved_tensors
            grad_x = conv2d_input(x.shape, weight, grad, stride=2, padding=1)
            return grad_x, conv2d_weight(x, weight.shape, grad, 2, 1), grad.sum((0, 2, 3))
        x, weight, grad = (each.permute(0, 2, 3, 1) for each in (*context.saved_tensors, grad))
        grad_x, grad_weight = x.new_zeros(x.shape), weight.new_empty(weight.shape)
        grad_rows = grad.reshape(-1, grad.shape[-1])
        tap_input = x.new_empty(*grad.shape[:-1], x.shape[-1])
        for row, column in itertools.product(range(3), repeat=2):
            frames_in, frames_out = _tap_slices(row, x.shape[1])
            mels_in, mels_out = _tap_slices(column, x.shape[2])
            tap_input.zero_()[:, frames_out, mels_out] = x[:, frames_in, mels_in]
            grad_weight[:, row, column] = grad_rows.T @ tap_input.flatten(0, 2)
            grad_tap = (grad_rows @ weight[:, row, column].contiguous()).view(tap_input.shape)
            grad_x[:, frames_in, mels_in].add_(grad_tap[:, frames_out, mels_out])
        return grad_x.permute(0, 3, 1, 2), grad_weight.permute(0, 3, 1, 2), grad_rows.sum(0)


def _tap_slices(tap: int, size: int) -> tuple[slice, slice]:
    """The inputs that one tap of the kernel meets along an axis of this size, and the outputs they feed."""
    outputs = (size + 1) // 2
    if tap == 0:
        return slice(1, 2 * outputs - 2, 2), slice(1, None)
    return slice(tap - 1, None, 2), slice(outputs if tap == 1 else size // 2)
