"""Pairing the words or aksharas of a reference with those of a hypothesis."""

from bisect import insort
from collections.abc import Iterable, Iterator, Sequence
from difflib import SequenceMatcher
from functools import lru_cache
from itertools import groupby, islice, pairwise
from typing import NamedTuple

import jiwer
from rapidfuzz.distance import Levenshtein

from newaconf.text import split_aksharas

# Time and memory grow with the product of the two lengths, so a long text is aligned in sections.
_MAX_CELLS = 100_000
_MIN_SECTION, _MAX_SECTION = 50, 100

# A cell of the edit-distance table: how many tokens of the reference, and of the hypothesis, are paired.
_Cell = tuple[int, int]


class TokenPair(NamedTuple):
    """Two aligned words or aksharas. `reference` is empty in an insertion, and `hypothesis` in a deletion."""

    reference: str
    hypothesis: str

    @property
    def correct(self) -> bool:
        return self.reference == self.hypothesis

    @property
    def edit(self) -> str:
        """What became of the reference, in a pair that is not correct."""
        return "inserted" if not self.reference else "substituted" if self.hypothesis else "deleted"


def align_tokens(reference: Sequence[str], hypothesis: Sequence[str]) -> list[TokenPair]:
    """Of the alignments with the fewest edits, return the one whose pairs are most alike in spelling.

    jiwer counts as many edits, but breaks ties by position: after two words are merged, it may pair each
    later word with its neighbour, and call a correct word wrong.
    """
    if reference == hypothesis:
        return [TokenPair(token, token) for token in reference]
    if max(len(reference), _MIN_SECTION) * max(len(hypothesis), _MIN_SECTION) <= _MAX_CELLS:
        return _align_section(reference, hypothesis)
    pairs = []
    for (i, j), (next_i, next_j) in pairwise(_section_edges(reference, hypothesis)):
        pairs += _align_section(reference[i:next_i], hypothesis[j:next_j])
    return pairs


@lru_cache(maxsize=1 << 12)  # A wrong word is aligned for its kind, for its confusions and for its signs.
def align_aksharas(reference: str, hypothesis: str) -> Sequence[TokenPair]:
    """Align the aksharas of two texts, without their spaces."""
    first, second = (
        [each for each in split_aksharas(text) if each != " "] for text in (reference, hypothesis)
    )
    return tuple(align_tokens(first, second))


def split_into_runs(pairs: Iterable[TokenPair]) -> Iterator[list[TokenPair]]:
    """Yield runs of neighbouring pairs that are all correct or all wrong. A very long run comes in parts."""
    for _, run in groupby(pairs, key=lambda pair: pair.correct):
        while part := list(islice(run, _MAX_SECTION)):
            yield part


@lru_cache(maxsize=1 << 16)
def spelling_similarity(first: str, second: str) -> float:
    """Return the share of their code points that two strings have in common, from 0 to 1."""
    if first == second or not (first and second):
        return float(first == second)
    return SequenceMatcher(None, first, second, autojunk=False).ratio()


def _align_section(reference: Sequence[str], hypothesis: Sequence[str]) -> list[TokenPair]:
    start, end = (0, 0), (len(reference), len(hypothesis))
    steps = list(_steps_of_fewest_edits(reference, hypothesis))
    if len({previous for previous, _, _ in steps}) == len(steps):  # There is only one such alignment.
        return [pair for _, pair, _ in reversed(steps)]

    # The greatest similarity from each cell to the end, and the step that leads to it.
    similarity = {end: 0.0}
    best_step: dict[_Cell, tuple[TokenPair, _Cell]] = {}
    for previous, pair, cell in steps:
        total = similarity[cell] + spelling_similarity(*pair)
        if total > similarity.get(previous, -1):
            similarity[previous], best_step[previous] = total, (pair, cell)

    pairs, cell = [], start
    while cell != end:
        pair, cell = best_step[cell]
        pairs.append(pair)
    return pairs


def _steps_of_fewest_edits(
    reference: Sequence[str], hypothesis: Sequence[str]
) -> Iterator[tuple[_Cell, TokenPair, _Cell]]:
    """Yield each step of the alignments with the fewest edits, the last first, between the cells it joins.

    Few cells are on such an alignment, so the table is not filled in: RapidFuzz computes those that are met.
    """
    # With a character for each token, RapidFuzz need not hash the tokens for each cell.
    characters = {token: chr(number) for number, token in enumerate((*reference, *hypothesis))}
    first, second = ("".join(map(characters.__getitem__, tokens)) for tokens in (reference, hypothesis))
    edits = {(len(first), len(second)): Levenshtein.distance(first, second)}
    waiting = list(edits)
    while waiting:
        cell = i, j = waiting.pop()
        for previous in ((i - 1, j - 1), (i - 1, j), (i, j - 1)):  # A pair, a deletion and an insertion.
            row, column = previous
            if row < 0 or column < 0:
                continue
            before = Levenshtein.distance(first[:row], second[:column])
            if before + (first[row:i] != second[column:j]) == edits[cell]:
                if previous not in edits:
                    edits[previous] = before
                    insort(waiting, previous)
                yield previous, TokenPair("".join(reference[row:i]), "".join(hypothesis[column:j])), cell


def _section_edges(reference: Sequence[str], hypothesis: Sequence[str]) -> Iterator[_Cell]:
    """Yield cells along jiwer's alignment at which to cut, between two correct tokens where possible."""
    # jiwer splits its input at white space, so it is given a number in place of each token.
    numbers = {token: str(number) for number, token in enumerate((*reference, *hypothesis))}
    output = jiwer.process_words(
        " ".join(numbers[token] for token in reference), " ".join(numbers[token] for token in hypothesis)
    )
    i = j = section_length = 0
    yield i, j
    for chunk in output.alignments[0]:
        steps = max(chunk.ref_end_idx - chunk.ref_start_idx, chunk.hyp_end_idx - chunk.hyp_start_idx)
        for step in range(steps):
            between_correct_tokens = step > 0 and chunk.type == "equal"
            if section_length >= (_MIN_SECTION if between_correct_tokens else _MAX_SECTION):
                yield i, j
                section_length = 0
            i += chunk.type != "insert"
            j += chunk.type != "delete"
            section_length += 1
    yield i, j
