"""Interpolated modified Kneser-Ney estimation, as KenLM's `lmplz --discount_fallback` does it.

The method is that of Chen and Goodman (1998), "An empirical study of smoothing techniques".
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, count

import numpy as np
from numpy.typing import NDArray

from newaconf.lm.ngrams import END_ID, SPECIAL_UNITS, START_ID, NGrams, Order
from newaconf.utils.errors import UserError

_FALLBACK_DISCOUNTS = (0.5, 1.0, 1.5)


@dataclass(frozen=True)
class _Counts:
    """The distinct n-grams of one length, each array [count]. Unigrams come from one empty n-gram."""

    contexts: NDArray[np.int32]  # The index, among the next shorter n-grams, of all its units but the last.
    suffixes: NDArray[np.int32]  # The same of all its units but the first.
    last_units: NDArray[np.int32]
    occurrences: NDArray[np.int32]


def estimate(sentences: Iterable[Sequence[str]], order: int, prune: Sequence[int] = ()) -> NGrams:
    """Estimate a model of n-grams up to the length `order`.

    A sentence is a list of units, or a string of words. Any <unk>, <s> or </s> in it is skipped.
    An n-gram that occurs at most `prune[n - 1]` times is left out, and the last threshold repeats.
    """
    sentences = sentences.splitlines() if isinstance(sentences, str) else sentences
    sentences = (each.split() if isinstance(each, str) else each for each in sentences)
    thresholds = pruning_thresholds(prune, order)
    return _estimate(*_number_units(sentences), thresholds)


def estimate_spelling(words: Collection[str], order: int, prune: Sequence[int] = ()) -> NGrams:
    """`estimate`, with each of `words` as a sentence and its characters as units."""
    characters = np.frombuffer("".join(words).encode("utf-32-le"), "<i4")
    is_used = np.bincount(characters) > 0
    ids = (is_used.cumsum(dtype=np.int32) + len(SPECIAL_UNITS) - 1)[characters]
    stream = _with_markers(ids, np.fromiter(map(len, words), np.int64, len(words)))
    vocabulary = [*SPECIAL_UNITS, *map(chr, np.flatnonzero(is_used))]
    return _estimate(vocabulary, stream, pruning_thresholds(prune, order))


def _estimate(vocabulary: Sequence[str], stream: NDArray[np.int32], thresholds: Sequence[int]) -> NGrams:
    levels = _count_ngrams(stream, len(vocabulary), len(thresholds))
    kept = [level.occurrences > threshold for level, threshold in zip(levels, thresholds, strict=True)]
    kept[0][: len(SPECIAL_UNITS)] = True

    log_probs, backoffs = [], []
    probabilities = np.array([1 / (kept[0].sum() - 1)])  # Uniform over all units but <s>.
    for level, longer, keep in zip(levels, [*levels[1:], None], kept, strict=True):
        probabilities, weights = _interpolate(level, _adjusted_counts(level, longer), keep, probabilities)
        log_probs.append(np.log10(probabilities).astype(np.float32))
        backoffs.append(np.log10(weights).astype(np.float32))
    log_probs[0][START_ID] = 0  # Never predicted; this is what lmplz writes.
    # A weight belongs to the context, which is one unit shorter than the n-grams that gave it.
    backoffs = [*backoffs[1:], np.zeros_like(log_probs[-1])]

    new_ids = np.cumsum(kept[0], dtype=np.int32) - 1
    orders = [
        Order(new_ids[_unit_ids(levels[: n + 1], keep)], log_probs[n][keep], backoffs[n][keep])
        for n, keep in enumerate(kept)
    ]
    return NGrams([unit for unit, keep in zip(vocabulary, kept[0], strict=True) if keep], orders)


def pruning_thresholds(prune: Sequence[int], order: int) -> list[int]:
    """One threshold for each length. They may not fall, or an n-gram could outlive its own parts."""
    if len(prune) > order:
        raise UserError(f"--prune has {len(prune)} thresholds, but the order is {order}. Give fewer.")
    thresholds = [0, *prune]
    if thresholds != sorted(thresholds):
        raise UserError("--prune takes counts that never fall, such as 0,0,1.")
    return [*prune, *thresholds[-1:] * (order - len(prune))]


def _number_units(sentences: Iterable[Sequence[str]]) -> tuple[list[str], NDArray[np.int32]]:
    """The vocabulary, and the ids of all sentences end to end, each between <s> and </s>."""
    skipped = -1
    ids = defaultdict(count(len(SPECIAL_UNITS)).__next__, dict.fromkeys(SPECIAL_UNITS, skipped))
    marked = ((START_ID, *map(ids.__getitem__, sentence), END_ID) for sentence in sentences)
    stream = np.fromiter(chain.from_iterable(marked), np.int32)
    if not len(stream):
        raise UserError("There is no text to estimate a language model from.")
    return list(ids), stream[stream != skipped]


def _with_markers(ids: NDArray[np.int32], lengths: NDArray[np.int64]) -> NDArray[np.int32]:
    """The `ids` of sentences of these `lengths`, with each sentence between <s> and </s>."""
    stops = lengths.cumsum()
    places = np.column_stack((stops - lengths, stops)).ravel()
    return np.insert(ids, places, np.tile([START_ID, END_ID], len(lengths)))


def _count_ngrams(stream: NDArray[np.int32], units: int, order: int) -> list[_Counts]:
    """The counts of each length. An n-gram is a shorter one and a unit, so one integer can stand for it."""
    empty = np.zeros(units, np.int32)
    occurrences = np.bincount(stream, minlength=units).astype(np.int32)
    occurrences[START_ID] = 0
    levels = [_Counts(empty, empty, np.arange(units, dtype=np.int32), occurrences)]

    ngram_at = stream.copy()  # The index of the n-gram that ends at each position in `ends`.
    ends = np.arange(len(stream))
    for _ in range(1, order):
        ends = ends[stream[ends] != END_ID] + 1
        keys = ngram_at[ends - 1].astype(np.int64) * units + stream[ends]
        keys, found, repeats = np.unique(keys, return_inverse=True, return_counts=True)
        suffixes = np.empty_like(keys)
        suffixes[found] = ngram_at[ends]
        ngram_at[ends] = found
        columns = keys // units, suffixes, keys % units, repeats
        levels.append(_Counts(*(column.astype(np.int32) for column in columns)))
    return levels


def _adjusted_counts(level: _Counts, longer: _Counts | None) -> NDArray[np.integer]:
    """Kneser-Ney's counts: how many distinct units come before each n-gram, wherever any can."""
    if longer is None:
        return level.occurrences
    predecessors = np.bincount(longer.suffixes, minlength=len(level.occurrences))
    return np.where(predecessors > 0, predecessors, level.occurrences)


def _discounts(counts: NDArray[np.integer]) -> NDArray[np.float64]:
    """The amounts that are taken from a count of 0, 1, 2, and 3 or more."""
    times = np.arange(1, 4)
    seen = np.bincount(counts.clip(max=5), minlength=5)  # How many n-grams have each count.
    if seen[times].all():
        discounts = times - (times + 1) * seen[1] / (seen[1] + 2 * seen[2]) * seen[times + 1] / seen[times]
        if (discounts > 1e-9).all():
            return np.array([0, *discounts])
    return np.array([0, *_FALLBACK_DISCOUNTS])  # Too little text, or too few units, for the formula.


def _interpolate(
    level: _Counts, counts: NDArray[np.integer], kept: NDArray[np.bool_], shorter: NDArray[np.float64]
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The probability of each n-gram, and the weight that each context gives to the `shorter` ones."""
    discounted = (counts - _discounts(counts)[counts.clip(max=3)]) * kept
    totals = np.bincount(level.contexts, counts, len(shorter))
    set_aside = np.bincount(level.contexts, counts - discounted, len(shorter))
    weights = np.divide(set_aside, totals, out=np.ones(len(shorter)), where=totals > 0)
    return discounted / totals[level.contexts] + weights[level.contexts] * shorter[level.suffixes], weights


def _unit_ids(levels: Sequence[_Counts], kept: NDArray[np.bool_]) -> NDArray[np.int32]:
    """The units [count, n] of the kept n-grams of the last level."""
    ngrams: NDArray[np.integer] = np.flatnonzero(kept)
    ids = np.empty((len(ngrams), len(levels)), np.int32)
    for column, level in reversed(list(enumerate(levels))):
        ids[:, column], ngrams = level.last_units[ngrams], level.contexts[ngrams]
    return ids
