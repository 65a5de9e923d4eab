"""From the n-grams of a back-off model to the arrays of `NGramTables`, which explains them."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from newaconf.lm.cache import Arrays, Parts
from newaconf.lm.ngrams import END_ID, Order
from newaconf.utils.errors import UserError

EMPTY_HISTORY = 0
_ROWS_PER_PART = 1 << 19
_LN_10 = np.float32(math.log(10))


class UnusableModel(UserError):
    """A fault of a whole language model. Whoever opened it adds the name of its file to the message."""


def build_automaton(units: int, orders: Iterable[Iterable[Order]]) -> Arrays:
    """The tables of a model of so many `units`, whose n-grams of each length come in parts."""
    automaton = _Automaton(units)
    for parts in orders:
        automaton.add_order(parts)
    return automaton.arrays()


class _Automaton:
    """The n-grams so far. Until the last order is known, each is a state: the one at index i is i + 1."""

    def __init__(self, units: int) -> None:
        self.units = units
        self.keys = np.zeros(0, np.int64)  # [n-grams]
        self.log_probs = np.zeros(0, np.float32)  # [n-grams]
        self.backoffs = np.zeros(1, np.float32)  # [states]
        self.shorter = np.full(1, EMPTY_HISTORY, np.int32)  # [states]: the state that each backs off to
        self.ends = [1]  # How many states there are up to each length, from 0.

    def add_order(self, parts: Iterable[Order]) -> None:
        """Add the next longer n-grams, using those so far to find the context and the suffix of each."""
        keys, log_probs, backoffs = [np.zeros(0, np.int64)], [self.log_probs[:0]], [self.backoffs[:0]]
        for part in parts:
            keys.append(self._states_of(part.ids[:, :-1]) * self.units + part.ids[:, -1])
            log_probs.append(part.log_probs * _LN_10)
            backoffs.append(part.backoffs * _LN_10)
        first = len(self.keys)
        self.keys = _extended(self.keys, keys)
        self.log_probs, self.backoffs = (
            _extended(self.log_probs, log_probs),
            _extended(self.backoffs, backoffs),
        )

        added = self.keys[first:]
        if not (added[1:] > added[:-1]).all():
            sorting = added.argsort()
            for column in (added, self.log_probs[first:], self.backoffs[first + 1 :]):
                column[:] = column[sorting]
            if (added[1:] == added[:-1]).any():
                raise UnusableModel(f"one of its {len(self.ends)}-grams is listed twice.")
        self.shorter = _extended(
            self.shorter, [self._suffixes_of(added[rows]) for rows in _split(len(added))]
        )
        self.ends.append(len(self.shorter))

    def arrays(self) -> Arrays:
        """An n-gram of the highest order cannot be extended, so it is no state itself."""
        states, order = self.ends[-2], len(self.ends) - 1

        def next_states() -> Iterator[NDArray]:
            yield from (np.arange(rows.start, rows.stop) + 1 for rows in _split(states - 1))
            yield self.shorter[states:]

        def by_state(dtype: type, make: Callable[[slice, int], NDArray]) -> Parts:
            return Parts(
                np.dtype(dtype), (states, order), lambda: (make(rows, order) for rows in _split(states))
            )

        return {
            "keys": self.keys,
            "log_probs": self.log_probs,
            "next_states": Parts(np.dtype(np.int32), self.keys.shape, next_states),
            "suffixes": by_state(np.int32, self._suffixes),
            "penalties": by_state(np.float32, self._penalties),
            "sentence_ends": self._sentence_ends(),
        }

    def _states_of(self, histories: NDArray[np.int32]) -> NDArray[np.int64]:
        """The state of each row of `histories` [count, length], all of which must be n-grams of the model."""
        count, length = histories.shape
        states = histories[:, 0].astype(np.int64) + 1 if length else np.full(count, EMPTY_HISTORY, np.int64)
        for units in histories.T[1:]:
            states = self._extensions(states, units)
            if (states == EMPTY_HISTORY).any():
                raise UnusableModel(
                    f"one of its {length + 1}-grams begins with a {length}-gram that it does not list."
                )
        return states

    def _suffixes_of(self, keys: NDArray[np.int64]) -> NDArray[np.int32]:
        """The state of the longest listed n-gram with which each ends, other than itself."""
        states, units = np.divmod(keys, self.units)
        suffixes = np.where(states == EMPTY_HISTORY, EMPTY_HISTORY, units + 1).astype(np.int32)
        rows = np.arange(len(keys))
        while len(rows):  # Pruning may have removed the longest, so the context backs off until one is found.
            states = self.shorter[states]
            rows, states = rows[states != EMPTY_HISTORY], states[states != EMPTY_HISTORY]
            found = self._extensions(states, units[rows])
            is_listed = found != EMPTY_HISTORY
            suffixes[rows[is_listed]] = found[is_listed]
            rows, states = rows[~is_listed], states[~is_listed]
        return suffixes

    def _extensions(self, states: NDArray[np.integer], units: NDArray[np.integer]) -> NDArray[np.int64]:
        """The n-gram that each state makes with each unit, or the empty history if it is not listed."""
        wanted = states.astype(np.int64) * self.units + units
        # Searching in order is many times quicker, as it stays in the CPU's cache.
        sorting = wanted.argsort()
        wanted = wanted[sorting]
        found = self.keys.searchsorted(wanted)
        extensions = np.empty_like(wanted)
        extensions[sorting] = np.where(self.keys.take(found, mode="clip") == wanted, found + 1, EMPTY_HISTORY)
        return extensions

    def _suffixes(self, states: slice, order: int) -> NDArray[np.int32]:
        suffixes = np.empty((order, states.stop - states.start), np.int32)
        suffixes[0] = np.arange(states.start, states.stop)
        for step in range(1, order):
            suffixes[step] = self.shorter.take(suffixes[step - 1])
        return suffixes.T

    def _penalties(self, states: slice, order: int) -> NDArray[np.float32]:
        penalties = np.zeros((order, states.stop - states.start), np.float32)
        for step, suffixes in enumerate(self._suffixes(states, order - 1).T if order > 1 else ()):
            penalties[step + 1] = penalties[step] + self.backoffs.take(suffixes)
        return penalties.T

    def _sentence_ends(self) -> NDArray[np.float32]:
        """The log-probability of </s> after each state: as listed, or else by way of the shorter state."""
        ends = np.zeros(self.ends[-2], np.float32)
        listed = np.concatenate(
            [
                np.flatnonzero(self.keys[rows] % self.units == END_ID) + rows.start
                for rows in _split(len(self.keys))
            ]
        )
        for first, stop in pairwise([0, *self.ends[:-1]]):
            ends[first:stop] = self.backoffs[first:stop] + ends[self.shorter[first:stop]]
            ends[self.keys[listed] // self.units] = self.log_probs[listed]
        return ends


def _extended(array: NDArray, parts: list[NDArray]) -> NDArray:
    """`array` and then `parts`, which are let go of."""
    whole = np.concatenate([array, *parts])
    parts.clear()
    return whole


def _split(rows: int) -> Iterator[slice]:
    return (slice(start, min(start + _ROWS_PER_PART, rows)) for start in range(0, rows, _ROWS_PER_PART))
