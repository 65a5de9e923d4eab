"""Finding the ids of many words at once, in a hash table that is made of arrays.

A word is known by a 64-bit hash of its bytes, as in KenLM. A dict, or Arrow's `index_in`, waits for memory at
each word in turn, and takes several times as long over a large vocabulary.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

MISSING = -1
_MULTIPLIER, _SHIFT = np.uint64(0xC6A4A7935BD1E995), np.uint64(47)  # Those of MurmurHash64A.
_LOW_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)


class WordIndex:
    """Each word's id is its place in `words`. The table has linear probing, and is at most a quarter full."""

    def __init__(self, words: Sequence[bytes]) -> None:
        lengths = np.fromiter(map(len, words), np.int64, len(words))
        self._hashes = _hashes(b"".join(words), lengths.cumsum() - lengths, lengths)
        self._bits = len(words).bit_length() + 2
        self._ids = np.full(1 << self._bits, MISSING, np.int32)
        ids, slots = np.arange(len(words)), self._first_slots(self._hashes)
        while len(ids):
            is_free = self._ids[slots] == MISSING
            self._ids[slots[is_free]] = ids[is_free]  # Of those that want one slot, one gets it.
            waiting = self._ids[slots] != ids
            ids, slots = ids[waiting], (slots[waiting] + 1) % len(self._ids)

    def find(
        self, text: bytes, starts: NDArray[np.integer], lengths: NDArray[np.integer]
    ) -> NDArray[np.int32]:
        """The id of each of these words of `text`, or `MISSING`."""
        hashes = _hashes(text, starts, lengths)
        slots = self._first_slots(hashes)
        ids = self._ids.take(slots)
        pending = np.flatnonzero(self._hashes.take(ids) != hashes)
        while len(pending := pending[ids[pending] != MISSING]):
            slots[pending] += 1
            ids[pending] = self._ids.take(slots[pending], mode="wrap")
            pending = pending[self._hashes.take(ids[pending]) != hashes[pending]]
        return ids

    def _first_slots(self, hashes: NDArray[np.uint64]) -> NDArray[np.int64]:
        return (hashes >> np.uint64(64 - self._bits)).view(np.int64)


def _hashes(text: bytes, starts: NDArray[np.integer], lengths: NDArray[np.integer]) -> NDArray[np.uint64]:
    """Mix in the first eight bytes of all words, then the next eight of those that have more, and so on."""
    eight_bytes_at: NDArray[np.uint64] = np.ndarray(len(text), "<u8", text + bytes(8), strides=(1,))
    hashes = lengths.astype(np.uint64) * _MULTIPLIER
    words, starts, left = np.arange(len(starts)), starts.astype(np.int64), lengths.astype(np.int64)
    while len(words):
        mixed = (eight_bytes_at[starts] & _LOW_BYTES.take(left, mode="clip")) * _MULTIPLIER
        mixed = (mixed ^ mixed >> _SHIFT) * _MULTIPLIER
        hashes[words] = (hashes.take(words) ^ mixed) * _MULTIPLIER
        longer = np.flatnonzero(left > 8)
        words, starts, left = words.take(longer), starts.take(longer) + 8, left.take(longer) - 8
    return hashes
