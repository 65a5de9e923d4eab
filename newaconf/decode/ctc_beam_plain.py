"""CTC prefix beam search as the algorithm reads. The fast searches are tested against it."""

from typing import NamedTuple

from numpy import logaddexp

from newaconf.decode.emissions import Emissions
from newaconf.decode.fusion import Fusion, Prefix
from newaconf.decode.search_settings import Found


class _Entry(NamedTuple):
    """All the alignments so far that spell one text and whose last symbol is `last`."""

    score: float
    prefix: Prefix
    last: int
    pieces: tuple[int, ...]


def plain_search(emissions: Emissions, fusion: Fusion) -> list[Found]:
    """The texts of one clip, best first."""
    settings, blank = fusion.settings, fusion.lexicon.blank
    beam = [_Entry(0.0, fusion.start, blank, ())]
    for symbols, log_probs in zip(emissions.symbols.tolist(), emissions.log_probs.tolist(), strict=True):
        floor = beam[0].score + log_probs[0] - settings.margin
        merged: dict[tuple[str, str, int], _Entry] = {}
        for symbol, log_prob in zip(symbols, log_probs, strict=True):
            for score, prefix, last, pieces in beam:
                score += log_prob
                if score <= floor:
                    break
                if symbol not in (blank, last):  # A repeat with no blank between is the same piece, held.
                    before, prefix, pieces = prefix, fusion.advance(prefix, symbol), (*pieces, symbol)
                    score += fusion.score(prefix) - fusion.score(before)
                key = prefix.finished, prefix.pending, symbol
                if key in merged:
                    score = float(logaddexp(score, merged[key].score))
                merged[key] = _Entry(score, prefix, symbol, pieces)
        beam = sorted(merged.values(), key=lambda entry: -entry.score)[: settings.beam]
    return [Found(list(entry.pieces[:-1]), entry.score) for entry in beam]
