"""The subsampler's convolution, whose gradient torch computes at a third of a CPU's speed."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from newaconf.model.linear import product, transposed_product


class Halving(nn.Conv2d):
    """3 by 3 with a stride of 2."""

    def __init__(self, channels_in: int, channels: int, groups: int = 1) -> None:
        super().__init__(channels_in, channels, 3, stride=2, padding=1, groups=groups)

    def forward(self, x: Tensor) -> Tensor:
        """[batch, channels, frames, mels] to half as many frames and mels, rounded up."""
        if x.is_cpu and x.requires_grad and self.groups == 1 and not torch.is_autocast_enabled("cpu"):
            return _ByMatrixProducts.apply(x, self.weight, self.bias)
        return super().forward(x)


class _ByMatrixProducts(torch.autograd.Function):
    """Its gradient is two matrix products for each of the kernel's nine places."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        context.save_for_backward(x, weight)
        return functional.conv2d(x, weight, bias, stride=2, padding=1)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, weight, gradient = (each.permute(0, 2, 3, 1) for each in (*context.saved_tensors, gradient))
        for_x, for_weight = x.new_zeros(x.shape), weight.new_empty(weight.shape)
        rows = gradient.reshape(-1, gradient.shape[-1])
        seen = x.new_empty(*gradient.shape[:-1], x.shape[-1])
        for row, column in itertools.product(range(3), repeat=2):
            (frames_in, frames_out), (mels_in, mels_out) = _reach(row, x.shape[1]), _reach(column, x.shape[2])
            seen.zero_()[:, frames_out, mels_out] = x[:, frames_in, mels_in]
            for_weight[:, row, column] = transposed_product(rows, seen.flatten(0, 2))
            spread = product(rows, weight[:, row, column].contiguous()).view(seen.shape)
            for_x[:, frames_in, mels_in].add_(spread[:, frames_out, mels_out])
        return for_x.permute(0, 3, 1, 2), for_weight.permute(0, 3, 1, 2), rows.sum(0)


def _reach(place: int, size: int) -> tuple[slice, slice]:
    """The inputs that one place of the kernel meets along an axis, and the outputs that they feed."""
    outputs = (size + 1) // 2
    if place == 0:
        return slice(1, 2 * outputs - 2, 2), slice(1, None)
    return slice(place - 1, None, 2), slice(outputs if place == 1 else size // 2)
