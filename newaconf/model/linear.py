"""A linear layer that multiplies with oneDNN on a CPU.

torch would use MKL, which leaves AVX-512 unused on AMD's processors and so takes twice as long there.
"""

import os
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

_HAS_KERNELS = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
# oneDNN compiles a kernel for each new shape, which a small product does not repay.
_FEWEST_MULTIPLICATIONS = 1 << 22

# Each batch has new shapes, and these caches would keep gigabytes of kernels that are never used again.
for _cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_cache, "96")


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        if not _suits_onednn(x, self.out_features):
            return super().forward(x)
        return (_ByOneDnn.apply if torch.is_grad_enabled() else _linear)(x, self.weight, self.bias)

    def then_swish(self, x: Tensor) -> Tensor:
        if torch.is_grad_enabled() or not _suits_onednn(x, self.out_features):
            return functional.silu(self(x))
        return _linear(x, self.weight, self.bias, "swish")


def product(left: Tensor, right: Tensor) -> Tensor:
    """[rows, inner] times [inner, columns], with no gradient."""
    return _linear(left, right.T) if _suits_onednn(left, right.shape[1]) else left @ right


def _suits_onednn(x: Tensor, columns: int) -> bool:
    return (
        _HAS_KERNELS
        and x.is_cpu
        and x.dtype == torch.float32
        and not (torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling())
        and x.numel() * columns >= _FEWEST_MULTIPLICATIONS
    )


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str = "none") -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, activation, [], "")


class _ByOneDnn(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(x, weight)
        return _linear(x, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = context.saved_tensors
        inputs, outputs = x.flatten(0, -2), gradient.flatten(0, -2).contiguous()
        for_x, for_weight, for_bias = context.needs_input_grad
        return (
            _linear(outputs, weight.T).view(x.shape) if for_x else None,
            transposed_product(outputs, inputs) if for_weight else None,
            outputs.sum(0) if for_bias else None,
        )


def transposed_product(left: Tensor, right: Tensor) -> Tensor:
    """[rows, a] and [rows, b] to [a, b]. oneDNN needs a copy of its first factor, so that is the narrower."""
    if left.shape[1] <= right.shape[1]:
        return product(left.T, right)
    return product(right.T, left).T.contiguous()
