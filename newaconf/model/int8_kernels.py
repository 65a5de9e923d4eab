"""Rounding the inputs of 8-bit products. Each row is finished while it is in the cache.

torch would pass over all rows once for each step, which took a third as long as the products themselves.
"""

import numpy as np
from numpy.typing import NDArray

from newaconf.utils.compiling import compiled, inlined

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]

_PURPOSE = "the 8-bit layers"
_MIN_PEAK = np.float32(1e-20)
_WITHOUT_SIGN = np.int32(0x7FFF_FFFF)


@compiled(_PURPOSE)
def round_rows(rows: Floats, largest: int, zero_point: int, rounded: Bytes, peaks: Floats) -> None:
    """Fill `rounded` with [rows, columns], each scaled so that its peak is `largest` from `zero_point`."""
    for row in range(len(rows)):
        peaks[row] = _round(rows[row], largest, zero_point, rounded[row])


@compiled(_PURPOSE)
def round_activated_rows(
    sums: Floats, bias: Floats, largest: int, zero_point: int, rounded: Bytes, peaks: Floats
) -> None:
    """`round_rows` of the SiLU of `sums * peaks + bias`. Both `sums` and `peaks` [rows] are overwritten."""
    for row in range(len(sums)):
        values, peak = sums[row], peaks[row]
        for column in range(len(values)):
            values[column] = _silu(values[column] * peak + bias[column])
        peaks[row] = _round(values, largest, zero_point, rounded[row])


@inlined
def _round(values: Floats, largest: int, zero_point: int, rounded: Bytes) -> np.float32:
    # Compared as integers, magnitudes keep their order, a NaN is the greatest, and the loop is vectorised.
    highest = np.float32(_MIN_PEAK).view(np.int32)
    for column in range(len(values)):
        highest = max(highest, np.int32(np.float32(values[column]).view(np.int32) & _WITHOUT_SIGN))
    peak = np.int32(highest).view(np.float32)
    scale, offset = np.float32(largest) / peak, np.float32(zero_point + 0.5)
    for column in range(len(values)):
        rounded[column] = np.int32(values[column] * scale + offset)
    return peak


@inlined
def _silu(x: np.float32) -> np.float32:
    """This is within 2e-4 of the exact value. A call to `exp` would keep the loop from being vectorised."""
    size, one = abs(x), np.float32(1)
    power = one + size * (np.float32(1 / 16) + size * (np.float32(1 / 512) + size * np.float32(1 / 24_576)))
    for _ in range(4):  # From the Taylor series of exp(size / 16) to exp(size).
        power *= power
    return max(x, np.float32(0)) - np.divide(size, one + power)
