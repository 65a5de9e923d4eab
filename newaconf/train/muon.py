"""Muon (Jordan et al., 2024): momentum whose update is made nearly orthogonal.

torch has one too, but it takes each matrix alone and in bfloat16, which most CPUs and a T4 only emulate.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.95
_NEWTON_SCHULZ_STEPS = 5
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
# The root mean square of a typical AdamW update. Matching it lets both share one learning rate.
_UPDATE_SIZE = 0.2


class Muon(torch.optim.Optimizer):
    """A group's matrices share their shape. Like a fused optimiser, it does nothing if `found_inf` is 1."""

    found_inf = torch.tensor(0.0)

    def __init__(self, groups: Iterable[dict[str, Any]], lr: float, weight_decay: float) -> None:
        super().__init__(groups, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        taken = 1 - self.found_inf
        for group in self.param_groups:
            matrices, rate = group["params"], group["lr"] * taken
            momenta = [self._momentum(matrix) for matrix in matrices]
            gradients = torch.stack([matrix.grad for matrix in matrices]).nan_to_num_(0, 0, 0)
            advanced = torch.stack(momenta).lerp_(gradients, (1 - _MOMENTUM) * taken)
            nesterov = gradients.lerp_(advanced, _MOMENTUM).mul_(taken)
            updates = _orthogonalise(nesterov) * (_UPDATE_SIZE * max(matrices[0].shape) ** 0.5)
            updates = updates.add_(torch.stack(matrices), alpha=group["weight_decay"]).mul_(rate)
            torch._foreach_copy_(momenta, advanced.unbind())
            torch._foreach_sub_(matrices, updates.contiguous().unbind())

    def _momentum(self, matrix: Tensor) -> Tensor:
        state = self.state[matrix]
        if not state:
            state["momentum"] = torch.zeros_like(matrix)
        return state["momentum"]


def _orthogonalise(matrices: Tensor) -> Tensor:
    """Bring the singular values of each of [count, rows, columns] near to one."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalise(matrices.mT).mT
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    x = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-7)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x
