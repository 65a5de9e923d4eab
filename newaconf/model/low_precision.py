"""Layers that multiply in 8 or 16 bits while a model transcribes, and are torch's own layers otherwise.

The weights stay float32, and so does everything between the products. A rounded copy of the weights is made
on first use, and passes on no gradient.

The 8-bit products call oneDNN operators that torch does not document. Its public 8-bit layers, in
`torch.ao`, are deprecated for removal, and have only one scale for all frames.
"""

import logging
import math
import platform
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from types import ModuleType
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from newaconf.model.derived import derived, is_plain
from newaconf.utils.errors import first_line

logger = logging.getLogger(__name__)

Precision = Literal["fp32", "int8", "bf16"]

HAS_INT8 = torch.backends.mkldnn.is_available() and platform.machine().lower() in ("x86_64", "amd64")
HAS_FAST_INT8 = HAS_INT8 and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")

_MAX_WEIGHT = 63  # Without VNNI, two products are summed in 16 bits, which 8-bit weights would overflow.
_MAX_INPUT, _INPUT_ZERO_POINT = 127, 128
_MAX_UNSIGNED_INPUT = 255
_MIN_PEAK = 1e-20
_FLOAT_OUTPUT = 1.0, 0, torch.float32, "none", (), ""  # oneDNN's output has no scale and no activation.

_precision: ContextVar[Precision | None] = ContextVar("precision", default=None)


class _Int8Weight(NamedTuple):
    values: Tensor  # [outputs, ...]
    scales: Tensor  # [outputs]
    zero_points: Tensor  # [outputs]


@contextmanager
def use_precision(precision: Precision) -> Iterator[None]:
    """Within this context and this thread, the layers of this module multiply in `precision`."""
    if torch.compiler.is_compiling():  # It cannot follow a context variable, and is always in fp32.
        yield
        return
    token = _precision.set(precision)
    try:
        yield
    finally:
        _precision.reset(token)


def current_precision(default: Precision = "fp32") -> Precision:
    """What `use_precision` has set, or else `default`. Compiled and exported code is always plain."""
    return "fp32" if torch.compiler.is_compiling() else _precision.get() or default


class Linear(nn.Linear):
    """A linear layer that multiplies in the current precision.

    In 8 bits, each frame and each output has a scale of its own, so a loud frame blurs no other.
    """

    def forward(self, x: Tensor) -> Tensor:
        precision = current_precision()
        return super().forward(x) if precision == "fp32" else _LINEARS[precision](x, [self])


def replace_linears(layers: Iterable[nn.Module]) -> None:
    """Make each of torch's linear layers within another library's `layers` a `Linear`."""
    for module in nn.ModuleList(layers).modules():
        if type(module) is nn.Linear:
            module.__class__ = Linear


def project(x: Tensor, *layers: Linear) -> Sequence[Tensor]:
    """The output of each of several layers. Below fp32, x is rounded and multiplied only once."""
    precision = current_precision()
    if precision == "fp32" or not _can_join(layers):
        return [layer(x) for layer in layers]
    return _LINEARS[precision](x, layers).chunk(len(layers), -1)


def can_fuse(norm: nn.LayerNorm, *linears: Linear) -> bool:
    """Whether `int8_feed_forward` may stand for these layers now."""
    if current_precision() != "int8" or not is_plain(norm, nn.LayerNorm) or norm.bias is None:
        return False
    # The compiled loop checks no bounds, and reads a float32 of the bias for each output.
    return all(
        is_plain(layer, Linear)
        and layer.bias is not None
        and (layer.bias.shape, layer.bias.dtype) == (layer.weight.shape[:1], torch.float32)
        for layer in linears
    )


def int8_feed_forward(x: Tensor, norm: nn.LayerNorm, expand: Linear, output: Linear) -> Tensor:
    """`output(silu(expand(norm(x))))`, which in 8 bits is quicker and more accurate than the four in turn.

    A trained norm makes a few channels far larger than the rest, and they would take up a frame's whole
    range. So each channel's size is shared evenly with its weights, as in SmoothQuant (Xiao et al., 2023).
    """

    def balance() -> tuple[Tensor, Tensor, tuple[_Int8Weight, Tensor | None]]:
        sizes = torch.hypot(norm.weight, norm.bias).clamp_(min=_MIN_PEAK)
        factors = (expand.weight.norm(dim=0).clamp_(min=_MIN_PEAK) / sizes).sqrt_()
        return norm.weight * factors, norm.bias * factors, _pack_linear(expand.weight / factors, expand.bias)

    gain, shift, (weight, _) = derived([expand, norm], "balanced", balance)
    rows, peaks = _round_frames(functional.layer_norm(x, norm.normalized_shape, gain, shift, norm.eps))
    sums = _multiply(rows, weight)
    hidden = torch.empty_like(sums, dtype=torch.uint8)
    arrays = sums.numpy(), expand.bias.numpy(force=True)
    _kernels().round_activated_rows(*arrays, _MAX_INPUT, _INPUT_ZERO_POINT, hidden.numpy(), peaks.numpy())
    return _int8_product(hidden, peaks, [output]).view(*x.shape[:-1], len(output.weight))


def _can_join(layers: Sequence[Linear]) -> bool:
    if not all(is_plain(layer, Linear) for layer in layers):
        return False
    return len({(layer.weight.shape, layer.bias is None) for layer in layers}) == 1


def _bf16_linear(x: Tensor, layers: Sequence[Linear]) -> Tensor:
    weight, bias = derived(layers, "bf16", lambda: _round_to_bf16(*_joined(layers)))
    return functional.linear(x.detach().bfloat16(), weight, bias).float()


def _int8_linear(x: Tensor, layers: Sequence[Linear]) -> Tensor:
    y = _int8_product(*_round_frames(x), layers)
    return y.view(*x.shape[:-1], y.shape[1])


def _int8_product(rows: Tensor, peaks: Tensor, layers: Sequence[Linear]) -> Tensor:
    """From what `_round_frames` gives to the outputs [frames, width] of all the layers."""
    weight, bias = derived(layers, "int8", lambda: _pack_linear(*_joined(layers)))
    y, peaks = _multiply(rows, weight), peaks[:, None]
    return y.mul_(peaks) if bias is None else torch.addcmul(bias.detach(), y, peaks, out=y)


def _multiply(rows: Tensor, weight: _Int8Weight) -> Tensor:
    operator = torch.ops.onednn.qlinear_pointwise.default
    return operator(rows, 1.0, _INPUT_ZERO_POINT, *weight, None, *_FLOAT_OUTPUT)


_LINEARS = {"bf16": _bf16_linear, "int8": _int8_linear}


def low_precision_conv2d(x: Tensor, conv: nn.Conv2d) -> Tensor:
    """What `conv` gives for x [batch, channels, frames, mels], in the current precision, which is not fp32.

    x must not be negative, as after a ReLU. In 8 bits it has one scale, so it should be a single clip.
    """
    geometry: tuple[Any, ...] = conv.stride, conv.padding, conv.dilation, conv.groups
    if current_precision() == "bf16":
        weight, bias = derived([conv], "bf16", lambda: _round_to_bf16(conv.weight, conv.bias))
        return functional.conv2d(x.detach().bfloat16(), weight, bias, *geometry).float()

    def pack() -> _Int8Weight:
        weight, scales, zero_points = _quantise(conv.weight)
        packed = torch.ops.onednn.qconv_prepack(weight, scales, 1.0, 0, *geometry, None)
        return _Int8Weight(packed, scales, zero_points)

    image = x.movedim(1, -1)
    row, peak = _round_frames(image.reshape(1, -1), _MAX_UNSIGNED_INPUT, 0)
    unsigned = row.view(image.shape).movedim(-1, 1)
    scale = float(peak) / _MAX_UNSIGNED_INPUT
    return torch.ops.onednn.qconv_pointwise.default(
        unsigned, scale, 0, *derived([conv], "int8", pack), conv.bias, *geometry, *_FLOAT_OUTPUT
    )


def _round_frames(
    x: Tensor, largest: int = _MAX_INPUT, zero_point: int = _INPUT_ZERO_POINT
) -> tuple[Tensor, Tensor]:
    """From [..., width] to bytes [frames, width], and the peak [frames] that `largest` stands for in each."""
    rows = x.detach().float().contiguous().view(-1, x.shape[-1])
    rounded, peaks = torch.empty_like(rows, dtype=torch.uint8), rows.new_empty(len(rows))
    _kernels().round_rows(rows.numpy(), largest, zero_point, rounded.numpy(), peaks.numpy())
    return rounded, peaks


def _kernels() -> ModuleType:
    from newaconf.model import int8_kernels  # numba is slow to load, and only 8 bits need it.

    return int8_kernels


@cache
def int8_works() -> bool:
    """Whether the operators, which any release of torch may change, and numba give the right products."""
    linear, conv = Linear(32, 16, device="meta"), nn.Conv2d(16, 16, 3, device="meta")
    for layer in linear, conv:  # Random weights would disturb a seeded run.
        layer.weight, layer.bias = nn.Parameter(_waves(layer.weight.shape)), nn.Parameter(_waves([16]))
    rows, image = _waves((4, 32)), _waves((1, 16, 4, 4)).relu()
    try:
        with torch.no_grad(), use_precision("int8"):
            found = linear(rows), low_precision_conv2d(image, conv)
            exact = nn.Linear.forward(linear, rows), conv(image)
        if all((ours - real).norm() < 0.1 * real.norm() for ours, real in zip(found, exact, strict=True)):
            return True
        reason = "its products are wrong"
    except Exception as error:  # For one, numba does not load beside a numpy that is newer than it knows.
        reason = first_line(error)
    logger.warning("Cannot multiply in 8 bits here, with torch %s: %s", torch.__version__, reason)
    return False


def _waves(shape: Sequence[int]) -> Tensor:
    return torch.arange(math.prod(shape), dtype=torch.float32, device="cpu").square().sin().view(*shape)


# Rounded copies of the weights


def _joined(layers: Sequence[Linear]) -> tuple[Tensor, Tensor | None]:
    """The weight and the bias of one layer that has the outputs of all."""
    if len(layers) == 1:
        return layers[0].weight, layers[0].bias
    weight = torch.cat([layer.weight for layer in layers])
    return weight, None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])


def _round_to_bf16(weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    return weight.bfloat16(), None if bias is None else bias.bfloat16()


def _pack_linear(weight: Tensor, bias: Tensor | None) -> tuple[_Int8Weight, Tensor | None]:
    values, scales, zero_points = _quantise(weight)
    return _Int8Weight(torch.ops.onednn.qlinear_prepack(values, None), scales / _MAX_INPUT, zero_points), bias


def _quantise(weight: Tensor) -> _Int8Weight:
    rows = weight.contiguous().flatten(1)  # oneDNN packs what lies in memory, whatever the strides.
    scales = rows.abs().amax(1).clamp_(min=_MIN_PEAK) / _MAX_WEIGHT
    values = (rows / scales[:, None]).round_().to(torch.int8).view(weight.shape)
    return _Int8Weight(values, scales, torch.zeros(len(scales), dtype=torch.long))
