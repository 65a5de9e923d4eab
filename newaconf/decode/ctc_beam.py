"""CTC prefix beam search, in plain Python.

`ctc_beam_compiled` and `ctc_beam_batched` are the same search made fast, and are tested against this one.
They also break ties as it does, so that it does not matter to a clip which of them runs.
"""

from typing import NamedTuple

import numpy as np

from newaconf.decode.ctc_frames import CtcPath, TopSymbols
from newaconf.decode.fusion import Fusion, Prefix


class _Entry(NamedTuple):
    """All the alignments so far that spell one text and end in `last`. `choices` is the likeliest of them."""

    score: float
    prefix: Prefix
    last: int
    choices: tuple[int, ...]


def plain_search(clip: TopSymbols, fusion: Fusion, n_best: int) -> list[CtcPath]:
    """The `n_best` texts of one clip, best first, as far as they are within the margin of the best.

    The clip is as `SearchFrames` gives it, so its last frame ends the sentence.
    """
    settings, blank = fusion.settings, fusion.lexicon.blank
    beam = [_Entry(0.0, fusion.start, blank, ())]
    for symbols, log_probs in zip(clip.symbols.tolist(), clip.log_probs.tolist(), strict=True):
        floor = beam[0].score + log_probs[0] - settings.margin
        merged: dict[tuple[str, str, int], tuple[float, _Entry]] = {}  # A sum, and its likeliest term.
        for choice, (symbol, log_prob) in enumerate(zip(symbols, log_probs, strict=True)):
            for score, prefix, last, choices in beam:
                score += log_prob
                if score <= floor:
                    break
                if symbol not in (blank, last):  # A repeat with no blank between is the same piece, held.
                    before, prefix = prefix, fusion.advance(prefix, symbol)
                    score += fusion.score(prefix) - fusion.score(before)
                key = prefix.finished, prefix.pending, symbol
                total, likeliest = merged.get(key, (None, None))
                if likeliest is None or score > likeliest.score:
                    likeliest = _Entry(score, prefix, symbol, (*choices, choice))
                    merged.pop(key, None)  # Among equal sums, the order of their likeliest terms decides.
                merged[key] = score if total is None else float(np.logaddexp(total, score)), likeliest
        ranked = sorted(merged.values(), key=lambda each: -each[0])[: settings.beam]
        beam = [entry._replace(score=total) for total, entry in ranked]
    near = [entry for entry in beam[:n_best] if entry.score > beam[0].score - settings.margin]
    return [CtcPath(np.array(entry.choices), entry.score) for entry in near]
