"""torch's fused attention, with the second gradient that its kernels lack."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel


def is_eager() -> bool:
    """Whether neither a compiler nor a transform of `torch.func` is at work. Those need plain torch."""
    return not (torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active())


def fused_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float = 0.0
) -> Tensor:
    """`scaled_dot_product_attention`. Only with `dropout`, whose mask is lost, it has no second gradient."""
    attended = functional.scaled_dot_product_attention(query, key, value, mask, dropout)
    if attended.requires_grad and not dropout and is_eager():
        return _WithSecondGradient.apply(attended, query, key, value, mask)
    return attended


class _WithSecondGradient(torch.autograd.Function):
    """Passes a gradient on to the fused kernel, unless that gradient is to be differentiated in its turn."""

    @staticmethod
    def forward(context: Any, attended: Tensor, *inputs: Tensor | None) -> Tensor:
        context.save_for_backward(*inputs)
        return attended

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.is_grad_enabled():
            return grad, None, None, None, None
        # Each is a new node, or a mask that was computed from the query would count twice in its gradient.
        # Autocast may have left them in different types.
        dtype = torch.promote_types(grad.dtype, torch.float32)
        inputs = [
            each.to(dtype, copy=True) if each is not None and each.is_floating_point() else each
            for each in context.saved_tensors
        ]
        with sdpa_kernel(SDPBackend.MATH):
            attended = functional.scaled_dot_product_attention(*inputs)
        are_needed = context.needs_input_grad[1:]
        needed = [each for each, is_needed in zip(inputs, are_needed, strict=True) if is_needed]
        grads = iter(torch.autograd.grad(attended, needed, grad.to(attended.dtype), create_graph=True))
        return None, *(next(grads) if is_needed else None for is_needed in are_needed)
