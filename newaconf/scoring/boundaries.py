"""Finding the words that a recogniser ran together or cut apart."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from difflib import SequenceMatcher
from itertools import pairwise

from newaconf.scoring.alignment import Pair


def boundary_errors(run: Sequence[Pair]) -> set[int]:
    """The positions, in a run of wrong word pairs, of those that a misplaced space explains."""
    said, heard = [pair.said for pair in run], [pair.heard for pair in run]
    return _merged(said, heard) | _merged(heard, said) | _moved(run)


def _merged(parts: Sequence[str], wholes: Sequence[str]) -> set[int]:
    """The positions that each merge spans: one of `wholes` holds at least half of several `parts`."""
    part_at, whole_at = _word_positions(parts), _word_positions(wholes)
    blocks = SequenceMatcher(None, "".join(parts), "".join(wholes), autojunk=False).get_matching_blocks()
    shared = Counter(
        (part_at[block.a + step], whole_at[block.b + step]) for block in blocks for step in range(block.size)
    )
    held = defaultdict(list)
    for (part, whole), count in shared.items():
        if 2 * count >= len(parts[part]):
            held[whole].append(part)
    positions: set[int] = set()
    for whole, inside in held.items():
        if len(inside) > 1:
            positions.update(range(min(whole, *inside), max(whole, *inside) + 1))
    return positions


def _moved(run: Sequence[Pair]) -> set[int]:
    """Positions of neighbours that are right but for where the space between them falls."""
    return {
        position
        for index, (first, second) in enumerate(pairwise(run))
        if first.said + second.said == first.heard + second.heard
        for position in (index, index + 1)
    }


def _word_positions(words: Sequence[str]) -> list[int]:
    """For each code point of the joined words, the position of the word that it came from."""
    return [position for position, word in enumerate(words) for _ in word]
