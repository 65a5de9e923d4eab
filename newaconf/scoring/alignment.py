"""Pairing the words or aksharas of a reference with those of a hypothesis."""

from collections.abc import Iterable, Iterator, Sequence
from difflib import SequenceMatcher
from itertools import groupby, islice, pairwise, product
from typing import NamedTuple

import jiwer

# Time and memory grow with the product of two lengths, so a long text is taken a stretch at a time.
_MAX_CELLS = 100_000
_STRETCH = 50

_Cell = tuple[int, int]  # How many tokens of the reference, and of the hypothesis, have been paired.


class Pair(NamedTuple):
    """`said` is empty in an insertion, and `heard` in a deletion."""

    said: str
    heard: str

    @property
    def correct(self) -> bool:
        return self.said == self.heard


def align(said: Sequence[str], heard: Sequence[str]) -> list[Pair]:
    """Of the alignments with the fewest edits, the one whose pairs are most alike in spelling.

    jiwer counts as many edits, but breaks ties by position: after a merge it may pair each word with
    its neighbour, and call a correct word wrong.
    """
    if len(said) * len(heard) <= _MAX_CELLS:
        return _align_whole(said, heard)
    return [
        pair
        for (i, j), (next_i, next_j) in pairwise(_cuts(said, heard))
        for pair in _align_whole(said[i:next_i], heard[j:next_j])
    ]


def _cuts(said: Sequence[str], heard: Sequence[str]) -> Iterator[_Cell]:
    """Cells along one alignment with the fewest edits, inside a run of correct tokens where there is one."""
    numbers = {token: str(number) for number, token in enumerate((*said, *heard))}
    reference, hypothesis = (" ".join(numbers[token] for token in tokens) for tokens in (said, heard))
    i = j = since_cut = 0
    yield i, j
    for chunk in jiwer.process_words(reference, hypothesis).alignments[0]:
        length = max(chunk.ref_end_idx - chunk.ref_start_idx, chunk.hyp_end_idx - chunk.hyp_start_idx)
        for step in range(length):
            if since_cut >= (_STRETCH if step and chunk.type == "equal" else 2 * _STRETCH):
                yield i, j
                since_cut = 0
            i, j, since_cut = i + (chunk.type != "insert"), j + (chunk.type != "delete"), since_cut + 1
    yield i, j


def _align_whole(said: Sequence[str], heard: Sequence[str]) -> list[Pair]:
    edits = _edit_distances(said, heard)
    end = len(said), len(heard)
    # Backwards from the end, so that similarity, which is slow, is found only on the shortest paths.
    likeness: dict[_Cell, float] = {end: 0.0}
    onward: dict[_Cell, tuple[Pair, _Cell]] = {}
    for i, j in product(range(len(said), -1, -1), range(len(heard), -1, -1)):
        if (i, j) not in likeness:
            continue
        for cell, pair in _steps_into(said, heard, i, j):
            if edits[cell] + (not pair.correct) == edits[i, j]:
                total = likeness[i, j] + similarity(*pair)
                if total > likeness.get(cell, -1):
                    likeness[cell], onward[cell] = total, (pair, (i, j))

    pairs, cell = [], (0, 0)
    while cell != end:
        pair, cell = onward[cell]
        pairs.append(pair)
    return pairs


def runs(pairs: Iterable[Pair]) -> Iterator[list[Pair]]:
    """Neighbouring pairs that are all correct or all wrong. A very long run comes in parts."""
    for _, run in groupby(pairs, key=lambda pair: pair.correct):
        while part := list(islice(run, 2 * _STRETCH)):
            yield part


def similarity(first: str, second: str) -> float:
    """The share of their code points that two strings have in common, from 0 to 1."""
    return SequenceMatcher(None, first, second, autojunk=False).ratio()


def _edit_distances(said: Sequence[str], heard: Sequence[str]) -> dict[_Cell, int]:
    edits: dict[_Cell, int] = {}
    for i, j in product(range(len(said) + 1), range(len(heard) + 1)):
        steps = _steps_into(said, heard, i, j)
        edits[i, j] = min((edits[cell] + (not pair.correct) for cell, pair in steps), default=0)
    return edits


def _steps_into(said: Sequence[str], heard: Sequence[str], i: int, j: int) -> Iterator[tuple[_Cell, Pair]]:
    if i and j:
        yield (i - 1, j - 1), Pair(said[i - 1], heard[j - 1])
    if i:
        yield (i - 1, j), Pair(said[i - 1], "")
    if j:
        yield (i, j - 1), Pair("", heard[j - 1])
