"""Splitting the lines of an ARPA file into fields, a block at a time.

The text stays bytes, because only ASCII spaces separate the fields: a word may hold a no-break space.
"""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from newaconf.lm.word_index import WordIndex

_SEPARATES = np.array([bytes([byte]).isspace() for byte in range(256)])
_FEWEST_BYTES_FOR_ARROW = 1 << 20  # Loading it takes longer than reading a smaller file without it.


class Rows(NamedTuple):
    """The lines of a `block` that are not blank. Each is a run of fields, which are numbered throughout."""

    block: bytes
    bounds: NDArray[np.int32]  # [fields, 2]: where each starts and stops
    firsts: NDArray[np.int64]  # [rows]: the number of fields before each
    widths: NDArray[np.int64]  # [rows]
    lines: NDArray[np.int64]  # [rows]: the number of lines before each

    def text(self, places: NDArray[np.int64]) -> list[bytes]:
        """The fields at these places."""
        starts, stops = self.bounds.take(places, axis=0).T.tolist()
        return [self.block[start:stop] for start, stop in zip(starts, stops, strict=True)]

    def ids(self, places: NDArray[np.int64], index: WordIndex) -> NDArray[np.int32]:
        starts, stops = self.bounds.take(places, axis=0).T
        return index.find(self.block, starts, stops - starts)

    def numbers(self, places: NDArray[np.int64]) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
        """The fields at these places as numbers, and whether each is not one."""
        if len(self.block) >= _FEWEST_BYTES_FOR_ARROW:
            import pyarrow as pa

            # Arrow sees the block without a copy, as the fields and what lies between them in turn.
            buffers = [None, pa.py_buffer(self.bounds), pa.py_buffer(self.block)]
            fields = pa.Array.from_buffers(pa.binary(), self.bounds.size - 1, buffers).take(2 * places)
            with suppress(pa.ArrowInvalid):  # It does not say which field is at fault.
                return fields.cast(pa.float64()).to_numpy(), np.zeros(len(places), bool)
        numbers, is_wrong = np.zeros(len(places)), np.zeros(len(places), bool)
        for index, field in enumerate(self.text(places)):
            try:
                numbers[index] = float(field)
            except ValueError:
                is_wrong[index] = True
        return numbers, is_wrong


def split_rows(block: bytes) -> tuple[Rows, int]:
    """The rows of a block that ends with a line feed, and the number of its lines."""
    content = np.frombuffer(block, np.uint8)
    ends = np.flatnonzero(content <= ord(" "))
    separators = content[ends]
    if not (separates := _SEPARATES[separators]).all():  # Other control characters belong to their words.
        ends, separators = ends[separates], separators[separates]
    bounds = np.zeros((len(ends), 2), np.int32)
    bounds[1:, 0], bounds[:, 1] = ends[:-1] + 1, ends
    is_field = bounds[:, 0] < ends
    fields_so_far = is_field.cumsum()[separators == ord("\n")]  # [lines]
    if not is_field.all():
        bounds = bounds.compress(is_field, axis=0)
    widths = np.diff(fields_so_far, prepend=0)
    lines = np.flatnonzero(widths)
    return Rows(block, bounds, (fields_so_far - widths)[lines], widths[lines], lines), len(widths)
