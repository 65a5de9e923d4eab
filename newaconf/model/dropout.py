"""Dropout that does not spend a third of a CPU step on drawing its mask."""

from functools import lru_cache

import torch
from torch import Tensor, nn

_STARTS = 1 << 20


class Dropout(nn.Dropout):
    """It starts switched off, because its rate belongs to a training run: see `Model.set_dropout`."""

    def __init__(self) -> None:
        super().__init__(0.0)

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.p and x.is_cpu):
            return super().forward(x)
        # torch draws a double for each value, on one thread. A stretch of one long mask costs nothing.
        mask = _long_mask(1 << (x.numel() + _STARTS).bit_length(), self.p, x.dtype)
        start = int(torch.randint(_STARTS, ()))
        return x * mask[start : start + x.numel()].view(x.shape)


@lru_cache(maxsize=8)
def _long_mask(size: int, probability: float, dtype: torch.dtype) -> Tensor:
    kept = torch.rand(size, generator=torch.Generator().manual_seed(0)) >= probability
    return kept.to(dtype) / (1 - probability)
