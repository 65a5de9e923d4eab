"""A linear layer that multiplies in 8 bits, for a large encoder on a CPU."""

import platform
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

# oneDNN has these kernels for x86 alone.
HAS_KERNELS = torch.backends.mkldnn.is_available() and platform.machine().lower() in ("x86_64", "amd64")

# Without VNNI, two products are summed in 16 bits, which weights of 8 full bits would overflow.
_LARGEST_WEIGHT = 63
_LARGEST_INPUT, _ZERO = 127, 128


class _Packed(NamedTuple):
    source: tuple[int, int]  # Where the weights lay, and how often they had been changed.
    weight: Tensor
    scales: Tensor
    zeros: Tensor


class Int8Linear(nn.Linear):
    """Each frame and each output has a scale of its own, so a loud frame costs the others no precision.

    The weights stay float32, and are rounded on first use.
    """

    _packed: _Packed | None = None

    def forward(self, x: Tensor, int8: bool = False) -> Tensor:
        if int8:
            return self._in_int8(x.flatten(0, -2).float()).unflatten(0, x.shape[:-1])
        if torch.is_grad_enabled():  # A fused optimiser may now change the weights, and not count it.
            self._packed = None
        return super().forward(x)

    def _in_int8(self, rows: Tensor) -> Tensor:
        _, weight, weight_scales, zeros = self._pack()
        rounded, scales = _round_rows(rows, _LARGEST_INPUT)
        unsigned = rounded.view(torch.uint8).bitwise_xor_(_ZERO)
        no_more: Any = (None, 1.0, 0, torch.float32, "none", [], "")  # No bias, output scale or activation.
        y = torch.ops.onednn.qlinear_pointwise(unsigned, 1.0, _ZERO, weight, weight_scales, zeros, *no_more)
        return y.mul_(scales) if self.bias is None else torch.addcmul(self.bias.detach(), y, scales, out=y)

    def _pack(self) -> _Packed:
        source = self.weight.data_ptr(), 0 if self.weight.is_inference() else self.weight._version
        if self._packed is None or self._packed.source != source:
            rounded, scales = _round_rows(self.weight.detach(), _LARGEST_WEIGHT)
            packed = torch.ops.onednn.qlinear_prepack(rounded, None)
            self._packed = _Packed(source, packed, scales[:, 0], torch.zeros(len(scales), dtype=torch.long))
        return self._packed

    def __getstate__(self) -> dict[str, Any]:
        """oneDNN's tensors cannot be copied."""
        return {**super().__getstate__(), "_packed": None}


def _round_rows(rows: Tensor, largest: int) -> tuple[Tensor, Tensor]:
    """Integers up to `largest` in size, and what one of them stands for in each row, [rows, 1]."""
    scales = (
        torch.maximum(rows.amax(1, keepdim=True), -rows.amin(1, keepdim=True)).clamp_(min=1e-20) / largest
    )
    return (rows * scales.reciprocal()).round_().to(torch.int8), scales
