"""Forced alignment: the cheapest path through the CTC states of a known text."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Self

import numpy as np
from numpy.typing import NDArray

from newaconf.utils.compiling import compiled

Indices = NDArray[np.int64]

_REACH = 4  # A state is entered from itself or from one of the three before it.
_SKIP = _REACH  # The move that comes from the gap before, within the same frame.


@dataclass(frozen=True)
class Trellis:
    """Each piece is a state, followed by a blank state. Before each word, and after the last, is a gap."""

    columns: Indices  # [states]: the column of a frame's costs that the state pays
    steps: NDArray[np.float32]  # [kinds of frame, states, 4]: the cost of coming from 0 to 3 states back
    gaps: Indices  # [words + 1]: which states are gaps
    pieces: Indices  # [pieces]: which states are pieces
    may_skip: bool = False  # Whether a path in a gap may pass to any later gap for nothing.

    @classmethod
    def for_ctc(cls, words: Sequence[Sequence[int]], blank: int) -> Self:
        """Plain CTC, where every word is spoken and nothing else is. Only the outer gaps are open."""
        gaps = np.cumsum([0, *(1 + 2 * len(word) for word in words)])
        pieces = np.delete(np.arange(gaps[-1] + 1), gaps)[::2]
        labels = np.fromiter(chain.from_iterable(words), np.int64)
        columns = np.full(gaps[-1] + 1, blank)
        columns[pieces] = labels

        steps = np.full((len(columns), _REACH), np.inf, np.float32)
        steps[:, :2] = 0
        # A piece may follow the one before with no blank between, unless they are the same.
        unlike = labels[1:] != labels[:-1]
        sources, targets = pieces[:-1][unlike], pieces[1:][unlike]
        steps[targets, targets - sources] = 0
        steps[gaps[1:-1], 1] = np.inf
        steps[gaps[1:-1] + 1, 2] = 0  # From a word's last blank, past the gap, into the next word.
        steps[-1, 2] = 0
        return cls(columns, steps[None], gaps, pieces)

    def cheapest_path(
        self,
        costs: NDArray[np.uint8] | NDArray[np.float32],
        kinds: Indices | None = None,
        band: tuple[Indices, Indices] | None = None,
    ) -> Indices | None:
        """The state at each frame of `costs` [frames, columns], or None if the text does not fit.

        `kinds` [frames] index `steps`. `band` is the first and last gap allowed on each frame. Neither may
        fall, and the bands of neighbouring frames must meet. Time and memory go with the band's area.
        """
        # One frame is added, of the last kind and with no costs, in which the path must reach the last gap.
        frames, states = len(costs) + 1, len(self.columns)
        kinds = np.zeros(frames, np.int64) if kinds is None else np.append(kinds, -1)
        if band is None:
            starts, stops = np.zeros(frames, np.int64), np.full(frames, states)
        else:
            first, last = band
            starts, stops = self.gaps[np.append(first, first[-1])], self.gaps[np.append(last, -1)] + 1
        skip_from = np.full(states, -1)
        if self.may_skip:
            skip_from[self.gaps[1:]] = self.gaps[:-1]

        offsets = np.zeros(frames + 1, np.int64)  # Where each frame's moves begin.
        offsets[1:] = ((stops - starts + 1) // 2).cumsum()
        moves, path = np.zeros(offsets[-1], np.uint8), np.empty(frames, np.int64)
        totals = np.full((2, _REACH + states), np.inf)
        graph, by_frame = (self.columns, self.steps, skip_from), (costs, kinds, starts, stops, offsets)
        return path[:-1] if _viterbi(graph, by_frame, totals, moves, path) else None

    def word_at(self, states: Indices) -> Indices:
        """The word of each state. A gap goes with the word after it."""
        return np.searchsorted(self.gaps, states, "right") - 1


@compiled("the aligner")
def _viterbi(
    graph: tuple[NDArray, ...], by_frame: tuple[NDArray, ...], totals: NDArray, moves: NDArray, path: Indices
) -> bool:
    """Fill `path`, and say whether there is one.

    `totals` holds two frames in turn, each after `_REACH` places that stay infinite. `moves` is most of
    the memory that aligning takes, so it holds two to a byte.
    """
    columns, steps_by_kind, skip_from = graph
    costs, kinds, starts, stops, offsets = by_frame
    end = len(costs)
    totals[1, _REACH] = 0.0
    for frame in range(end + 1):
        now, before = totals[frame % 2], totals[1 - frame % 2]
        steps, start = steps_by_kind[kinds[frame]], starts[frame]
        for state in range(starts[max(frame - 2, 0)], start):  # These have left the band.
            now[_REACH + state] = np.inf
        for state in range(start, stops[frame]):
            best, move = np.inf, 0
            for back in range(_REACH):
                total = before[_REACH + state - back] + steps[state, back]
                if total < best:
                    best, move = total, back
            if frame < end:
                best += costs[frame, columns[state]]
            if skip_from[state] >= start and now[_REACH + skip_from[state]] < best:
                best, move = now[_REACH + skip_from[state]], _SKIP
            now[_REACH + state], place = best, state - start
            moves[offsets[frame] + place // 2] |= move << 4 * (place % 2)

    state = len(columns) - 1  # Trace the moves back from the last gap.
    if totals[end % 2, _REACH + state] == np.inf:
        return False
    frame = end
    while frame >= 0:
        place = state - starts[frame]
        move = (moves[offsets[frame] + place // 2] >> 4 * (place % 2)) & 15
        if move == _SKIP:
            state = skip_from[state]
        else:
            path[frame] = state
            frame, state = frame - 1, state - move
    return True
