"""The compiled loop of keyword spotting: the edit distance of many words to every stretch of a lattice.

It compares letters, so a word matches whichever pieces spell it. A path pays the costs of its arcs, and for
each letter that it adds, drops or changes. Words are the innermost axis, so that the loops are vectorised.
"""

import numpy as np
from numpy.typing import NDArray

from newaconf.spotting.lattice import MAX_ARCS
from newaconf.utils.compiling import compiled, inlined

Integers = NDArray[np.int32]

SPACE = ord(" ")
# A total is a path's cost times this, plus the frames since its first letter. So one minimum carries both.
COST_UNIT = 1 << 12
_NO_PATH = np.int32(1 << 30)


@compiled("the search for words", allocates=True)
def match(
    lattice: tuple[NDArray, ...], spellings: tuple[NDArray, ...], words: tuple[NDArray, ...]
) -> list[tuple[int, int, int, int]]:
    """Return the word, the first and last frame, and the cost of each match. No two of one word overlap.

    `lattice` has the bounds of its frames [frames + 1], and its symbols and costs [arcs]. `spellings` has the
    bounds of each symbol's letters [symbols + 1], and their codes and what it costs to add them [letters].
    `words` has their codes and what it costs to miss them [length, words], and the most to pay [words].
    """
    frame_bounds, symbols, arc_costs = lattice
    letter_bounds, lattice_codes, extra_costs = spellings
    codes, miss_costs, max_costs = words
    length, count = codes.shape

    # Row j of a table holds the totals of paths that have passed j letters. Row 0 stays 0, so a path may
    # begin anywhere. `by_arc` has a table for each arc of this frame and of the last, and `best` and `second`
    # have the two least totals of the last frame.
    by_arc = np.zeros((2, MAX_ARCS, length + 1, count), np.int32)
    best, second = np.zeros((length + 1, count), np.int32), np.zeros((length + 1, count), np.int32)
    for row in range(length):
        for word in range(count):
            best[row + 1, word] = best[row, word] + miss_costs[row, word]
    diagonal, ended = np.zeros(count, np.int32), np.zeros(count, np.int32)
    matches, latest = [(0, 0, 0, 0)][:0], np.full(count, -1)

    for frame in range(len(frame_bounds) - 1):
        before, first, stop = frame_bounds[max(frame - 1, 0)], frame_bounds[frame], frame_bounds[frame + 1]
        for word in range(count):
            ended[word] = _NO_PATH
        for arc in range(first, stop):
            symbol, paid = symbols[arc], np.int32(arc_costs[arc] * COST_UNIT)
            # In CTC, a symbol that goes on from the last frame adds no letters. A new one follows another.
            earlier = before
            while earlier < first and symbols[earlier] != symbol:
                earlier += 1
            goes_on = earlier < first
            table, same = by_arc[frame % 2, arc - first], by_arc[1 - frame % 2, (earlier - before) * goes_on]
            for row in range(1, length + 1):
                for word in range(count):
                    is_own = goes_on & (same[row, word] == best[row, word])
                    table[row, word] = second[row, word] if is_own else best[row, word]
            for letter in range(letter_bounds[symbol], letter_bounds[symbol + 1]):
                _advance(table, lattice_codes[letter], extra_costs[letter], codes, miss_costs, diagonal)
                for word in range(count):  # A word may end in the middle of a piece.
                    ended[word] = min(ended[word], np.int32(table[length, word] + paid))
            for row in range(1, length + 1):
                step = np.int32(paid + (row > 1))  # Row 1 has passed only the space before the word.
                for word in range(count):
                    least = min(table[row, word], same[row, word] if goes_on else _NO_PATH)
                    table[row, word] = least + step
        _two_least(by_arc[frame % 2, : stop - first], best, second)

        for word in range(count):
            cost, start = ended[word] // COST_UNIT, frame - ended[word] % COST_UNIT
            if cost > max_costs[word]:
                continue
            if latest[word] < 0 or (start >= matches[latest[word]][2] and start > matches[latest[word]][1]):
                latest[word] = len(matches)
                matches.append((word, start, frame, cost))
            elif cost < matches[latest[word]][3]:
                matches[latest[word]] = (word, start, frame, cost)
    return matches


@inlined
def _two_least(tables: Integers, best: Integers, second: Integers) -> None:
    for row in range(1, len(best)):
        for word in range(best.shape[1]):
            best[row, word], second[row, word] = tables[0, row, word], _NO_PATH
        for arc in range(1, len(tables)):
            for word in range(best.shape[1]):
                total = tables[arc, row, word]
                second[row, word] = min(second[row, word], max(best[row, word], total))
                best[row, word] = min(best[row, word], total)


@inlined
def _advance(
    table: Integers, letter: int, extra_cost: int, codes: Integers, miss_costs: Integers, diagonal: Integers
) -> None:
    """Take the paths of `table` over one letter of the lattice: a column of Levenshtein's table."""
    free = np.int32(0)
    for word in range(len(diagonal)):
        diagonal[word] = 0
    for row in range(len(codes)):
        for word in range(len(diagonal)):
            is_same, miss_cost, before = (
                codes[row, word] == letter,
                miss_costs[row, word],
                table[row + 1, word],
            )
            changed = np.int32(diagonal[word] + (free if is_same else miss_cost))
            added = np.int32(before + (free if is_same and letter == SPACE else extra_cost))
            dropped = np.int32(table[row, word] + miss_cost)
            table[row + 1, word], diagonal[word] = min(changed, added, dropped), before
