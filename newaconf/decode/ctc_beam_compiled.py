"""`plain_search` on `FusionTables`, compiled by numba for a CPU.

It skips the candidates that the margin rules out, where the batched search computes them all.
"""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from newaconf.decode.base import SearchSettings
from newaconf.decode.ctc_frames import CtcPath, TopSymbols
from newaconf.decode.fusion_tables import HASH_BASE, OFF_TREE, ROOT, FusionTables
from newaconf.lm import UNKNOWN_ID
from newaconf.utils.compiling import compiled, inlined

# An entry of the beam has the fields of `Texts`, its score and last symbol, and what `_look_up_finish` keeps.
# `source` is choice * beam + parent for the likeliest candidate in it, whose own score is `likeliest`.
_ENTRY = np.dtype(
    [(name, np.int64) for name in ("hash", "state", "node", "spelling_state", "list_state", "last", "source")]
    + [(name, np.float64) for name in ("score", "likeliest", "spelling", "look_ahead", "finish_gain")]
    + [("finish_state", np.int64)]
)
_NOT_LOOKED_UP = _EMPTY = -1

_Record = Any  # One of `_ENTRY`, whose fields are attributes in numba.
_Arrays = Any  # `FusionTables` with numpy arrays in place of tensors.
_Weights = tuple[float, float, float]  # lm_weight, word_bonus and unseen_cost


def compiled_search(
    clips: Sequence[TopSymbols], tables: FusionTables, settings: SearchSettings, n_best: int
) -> list[list[CtcPath]]:
    """The `n_best` texts of each clip, best first. It uses as many threads as torch does."""
    arrays, width, margin = tables.numpy(), settings.beam, float(settings.margin)
    weights = float(settings.lm_weight), float(settings.word_bonus), float(settings.unseen_cost)

    def search_clip(clip: TopSymbols) -> list[CtcPath]:
        frames, choices = clip.symbols.shape
        beam, candidates = np.zeros(width, _ENTRY), np.empty(width * choices, _ENTRY)
        slots, links = (
            np.empty(1 << math.ceil(math.log2(4 * width)), np.int32),
            np.empty(len(candidates), np.int32),
        )
        sources, paths = np.empty((frames, width), np.int32), np.empty((min(n_best, width), frames), np.int32)
        work = beam, candidates, slots, links, sources, paths
        count = _search(clip.symbols.numpy(), clip.log_probs.numpy(), arrays, weights, margin, work)
        return list(map(CtcPath, paths[:count], beam["score"][:count].tolist()))

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return list(pool.map(search_clip, clips))


@compiled("the beam search")
def _search(
    symbols: NDArray,
    log_probs: NDArray,
    tables: _Arrays,
    weights: _Weights,
    margin: float,
    work: tuple[NDArray, ...],
) -> int:
    """Leave the final entries in `beam` and their choices in `paths`, and return how many there are."""
    beam, candidates, slots, links, sources, paths = work
    frames, choices = symbols.shape
    blank, width = tables.symbols - 2, len(beam)
    start = beam[0]
    start.state, start.spelling_state = tables.lm.start, tables.spelling_start
    start.last, start.finish_state = blank, _NOT_LOOKED_UP
    size = 1

    for frame in range(frames):
        floor = beam[0].score + log_probs[frame, 0] - margin
        count = 0
        for choice in range(choices):
            symbol, log_prob = symbols[frame, choice], log_probs[frame, choice]
            if beam[0].score + log_prob <= floor:
                break
            _clear(slots)
            for parent in range(size):
                entry = beam[parent]
                if entry.score + log_prob <= floor:
                    break
                grows = symbol != blank and symbol != entry.last
                if grows and tables.closes[symbol] and entry.finish_state == _NOT_LOOKED_UP:
                    _look_up_finish(entry, tables, weights)
                candidates[count] = entry
                candidate = candidates[count]
                candidate.score += log_prob
                if grows:
                    _advance(candidate, symbol, tables, weights)
                    if tables.has_list:
                        _advance_in_list(candidate, symbol, tables.ends_word[symbol], tables.word_list)
                candidate.last, candidate.source = symbol, choice * width + parent
                count += _merge(candidates, count, slots)
        size = _keep_best(candidates[:count], margin, beam, slots, links, sources[frame])

    for rank in range(min(size, len(paths))):
        parent = rank
        for frame in range(frames - 1, -1, -1):
            paths[rank, frame], parent = divmod(sources[frame, parent], width)
    return size


@inlined
def _look_up_finish(entry: _Record, tables: _Arrays, weights: _Weights) -> None:
    """Note what finishing the pending unit would give, which holds until the text changes."""
    unit = tables.node_units[entry.node]
    entry.finish_gain, entry.finish_state = _look_up(tables.lm, entry.state, unit)
    if unit == UNKNOWN_ID:
        _, _, unseen_cost = weights
        spelling = entry.spelling + tables.spelling_ends[entry.spelling_state] - tables.uniform
        entry.finish_gain += unseen_cost * spelling


@inlined
def _advance(entry: _Record, symbol: int, tables: _Arrays, weights: _Weights) -> None:
    """`FusionTables.advance` for one entry, in place."""
    lm_weight, word_bonus, unseen_cost = weights
    gain = -entry.look_ahead
    if tables.closes[symbol]:
        if entry.node != ROOT:
            gain += entry.finish_gain
            entry.state, entry.hash = entry.finish_state, entry.hash * HASH_BASE
        entry.node, entry.spelling = ROOT, 0.0
    if symbol == tables.symbols - 1:
        gain += tables.sentence_ends[entry.state]
    if entry.node != OFF_TREE:
        arc = _find(tables.arc_keys, entry.node * tables.symbols + symbol)
        entry.node = tables.arc_targets[arc] if arc >= 0 else OFF_TREE
    entry.spelling += tables.spelling_steps[entry.spelling_state, symbol]
    as_oov = tables.unknown + unseen_cost * (entry.spelling - tables.uniform)
    entry.look_ahead = 0.0 if entry.node == ROOT else max(tables.node_masses[entry.node], as_oov)
    begins_word = tables.begins_word[entry.spelling_state, symbol]
    entry.score += lm_weight * (gain + entry.look_ahead) + word_bonus * begins_word
    entry.spelling_state = tables.spelling_next[entry.spelling_state, symbol]
    entry.hash = entry.hash * tables.hash_factors[symbol] + tables.hash_terms[symbol]
    entry.finish_state = _NOT_LOOKED_UP


@inlined
def _advance_in_list(entry: _Record, symbol: int, ends_word: bool, word_list: _Arrays) -> None:
    if ends_word:
        gain, entry.list_state = _look_up(word_list, entry.list_state, word_list.units - 1)
        entry.score += gain
    gain, entry.list_state = _look_up(word_list, entry.list_state, symbol)
    entry.score += gain


@inlined
def _look_up(ngrams: _Arrays, state: int, unit: int) -> tuple[float, int]:
    """`NGramTables.look_up` for one unit."""
    level, ngram = -1, -1
    while ngram < 0:  # A unigram always matches.
        level += 1
        ngram = _find(ngrams.keys, np.int64(ngrams.suffixes[state, level]) * ngrams.units + unit)
    return ngrams.log_probs[ngram] + ngrams.penalties[state, level], ngrams.next_states[ngram]


@inlined
def _merge(candidates: NDArray, newest: int, slots: NDArray) -> bool:
    """Add the newest candidate to an earlier one with its text. Returns whether there was none.

    `slots` is a hash table of the candidates that end in the same symbol.
    """
    candidate = candidates[newest]
    slot = (candidate.hash * HASH_BASE >> 32) & (len(slots) - 1)
    while slots[slot] != _EMPTY:
        earlier = candidates[slots[slot]]
        if earlier.hash == candidate.hash:
            if candidate.score > earlier.likeliest:
                earlier.likeliest, earlier.source = candidate.score, candidate.source
            earlier.score = np.logaddexp(earlier.score, candidate.score)
            return False
        slot = (slot + 1) & (len(slots) - 1)
    slots[slot], candidate.likeliest = newest, candidate.score
    return True


@inlined
def _keep_best(
    candidates: NDArray, margin: float, beam: NDArray, buckets: NDArray, links: NDArray, ranked: NDArray
) -> int:
    """Fill `beam` with the best candidates and `ranked` with their sources. Returns how many there are.

    It is a bucket sort of those within the margin, since the next frame would rule out the others.
    Each bucket is a list, in which `links` lead from one candidate to the next.
    """
    best = -np.inf
    for index in range(len(candidates)):
        best = max(best, candidates[index].score)
    _clear(buckets)
    for index in range(len(candidates)):
        place = (best - candidates[index].score) * (len(buckets) / margin)
        if place < len(buckets):
            links[index], buckets[int(place)] = buckets[int(place)], index
    size = 0
    for index in buckets:
        while index != _EMPTY:
            new, rank = candidates[index], size
            while rank and _comes_before(new, candidates[ranked[rank - 1]]):
                if rank < len(beam):
                    ranked[rank] = ranked[rank - 1]
                rank -= 1
            if rank < len(beam):
                ranked[rank], size = index, min(size + 1, len(beam))
            index = links[index]
        if size == len(beam):
            break
    for rank in range(size):
        beam[rank] = candidates[ranked[rank]]
        ranked[rank] = beam[rank].source
    return size


@inlined
def _comes_before(one: _Record, other: _Record) -> bool:
    return one.score > other.score or (one.score == other.score and one.source < other.source)


@inlined
def _clear(slots: NDArray) -> None:
    for slot in range(len(slots)):
        slots[slot] = _EMPTY


@inlined
def _find(keys: NDArray, key: int) -> int:
    """The index of `key` in sorted `keys`, or -1. The loop has no branch to mispredict."""
    first, count = 0, len(keys)
    while count > 1:
        half = count // 2
        first += half * (keys[first + half] <= key)
        count -= half
    return first if keys[first] == key else -1
