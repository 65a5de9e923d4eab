"""Sorting word errors into the five kinds of the Nwāchā Munā paper, which names them but gives no rules."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from enum import StrEnum
from itertools import groupby, pairwise
from pathlib import Path

from newaconf.scoring.word_alignment import (
    TokenPair,
    align_aksharas,
    align_tokens,
    spelling_similarity,
    split_into_runs,
)
from newaconf.text import clusters, normalise, raw, without_nasalisation
from newaconf.utils.errors import UserError
from newaconf.utils.files import StrPath, numbered_lines

_BUILT_IN_FUNCTION_WORDS = Path(__file__).with_name("function_words.txt")


class ErrorKind(StrEnum):
    WORD_BOUNDARY = "word_boundary"
    HALANT_CLUSTER = "halant_cluster"
    NASALISATION = "nasalisation"
    LEXICAL = "lexical"
    FUNCTION_WORD = "function_word"


@dataclass(frozen=True, slots=True)
class AlignedSpan:
    """One pair of words, or neighbouring pairs with misplaced spaces. `kind` is None if it is correct."""

    words: Sequence[TokenPair]
    kind: ErrorKind | None

    @property
    def reference(self) -> str:
        return " ".join(pair.reference for pair in self.words if pair.reference)

    @property
    def hypothesis(self) -> str:
        return " ".join(pair.hypothesis for pair in self.words if pair.hypothesis)

    @property
    def errors(self) -> int:
        return len(self.words) if self.kind else 0

    @property
    def aksharas(self) -> Sequence[TokenPair]:
        return align_aksharas(self.reference, self.hypothesis)


def classify_errors(reference: str, hypothesis: str, function_words: Container[str]) -> list[AlignedSpan]:
    """Align two texts in the raw form, and give each word error exactly one kind."""
    spans = []
    for run in split_into_runs(align_tokens(raw(reference).split(), raw(hypothesis).split())):
        if run[0].correct:
            spans += [AlignedSpan([pair], None) for pair in run]
            continue
        misplaced = _boundary_errors(run)
        for at_boundary, positions in groupby(range(len(run)), key=lambda position: position in misplaced):
            pairs = [run[position] for position in positions]
            if at_boundary:
                spans.append(AlignedSpan(pairs, ErrorKind.WORD_BOUNDARY))
            else:
                spans += [AlignedSpan([pair], _kind_of(pair, function_words)) for pair in pairs]
    return spans


# Errors within one word


def _kind_of(pair: TokenPair, function_words: Container[str]) -> ErrorKind:
    if differs_only_in_writing(pair):
        return ErrorKind.LEXICAL
    # Words are normalised, so that a danda on the last word does not hide what happened to that word.
    reference, hypothesis = normalise(pair.reference), normalise(pair.hypothesis)
    if reference and hypothesis:
        if without_nasalisation(reference) == without_nasalisation(hypothesis):
            return ErrorKind.NASALISATION
        if _differs_only_at_clusters(reference, hypothesis):
            return ErrorKind.HALANT_CLUSTER
    return ErrorKind.FUNCTION_WORD if (reference or hypothesis) in function_words else ErrorKind.LEXICAL


def differs_only_in_writing(pair: TokenPair) -> bool:
    """Return whether an error is inaudible: punctuation, a joiner, or a colon for a visarga."""
    return not pair.correct and normalise(pair.reference) == normalise(pair.hypothesis)


def _differs_only_at_clusters(reference: str, hypothesis: str) -> bool:
    # A short word may be a single cluster; an unrelated word in its place is not a cluster error.
    if clusters(reference) == clusters(hypothesis) or spelling_similarity(reference, hypothesis) < 0.5:
        return False
    return all(
        clusters("".join(pair.reference for pair in run))
        != clusters("".join(pair.hypothesis for pair in run))
        for run in split_into_runs(align_aksharas(reference, hypothesis))
        if not run[0].correct
    )


# Errors at the boundaries between words


def _boundary_errors(run: Sequence[TokenPair]) -> set[int]:
    """Return the positions, in a run of wrong pairs, of those that a misplaced space explains."""
    reference, hypothesis = [pair.reference for pair in run], [pair.hypothesis for pair in run]
    # A split is a merge with the two sides exchanged.
    positions = _merged_positions(reference, hypothesis) | _merged_positions(hypothesis, reference)
    for position, (first, second) in enumerate(pairwise(run)):
        if first.reference + second.reference == first.hypothesis + second.hypothesis:  # The space has moved.
            positions |= {position, position + 1}
    return positions


def _merged_positions(parts: Sequence[str], wholes: Sequence[str]) -> set[int]:
    """Return the positions that merges span.

    In a merge, one of `wholes` holds at least half of the code points of each of several `parts`.
    """
    if sum(map(bool, parts)) < 2:
        return set()
    # For each code point of the joined words, the position of the word that it came from.
    part_at = [position for position, word in enumerate(parts) for _ in word]
    whole_at = [position for position, word in enumerate(wholes) for _ in word]
    shared_code_points: Counter[tuple[int, int]] = Counter()
    for block in SequenceMatcher(None, "".join(parts), "".join(wholes), autojunk=False).get_matching_blocks():
        for step in range(block.size):
            shared_code_points[part_at[block.a + step], whole_at[block.b + step]] += 1

    parts_within = defaultdict(list)
    for (part, whole), count in shared_code_points.items():
        if 2 * count >= len(parts[part]):
            parts_within[whole].append(part)
    positions: set[int] = set()
    for whole, merged in parts_within.items():
        if len(merged) > 1:
            positions.update(range(min(whole, *merged), max(whole, *merged) + 1))
    return positions


# Lists of words


def read_function_words(path: StrPath | None = None) -> frozenset[str]:
    """Read a list of words between white space, in which `#` starts a comment. The default is built in."""
    path = Path(path or _BUILT_IN_FUNCTION_WORDS)
    return normalised_words((line.partition("#")[0] for _, line in numbered_lines(path)), path)


def normalised_words(lines: Iterable[str], source: StrPath) -> frozenset[str]:
    """Return the set of words in `lines`, which were read from `source`. There must be some."""
    words = frozenset(word for line in lines for word in normalise(line).split())
    if not words:
        raise UserError(f"{source} holds no words. Name another file, or leave the option out.")
    return words
