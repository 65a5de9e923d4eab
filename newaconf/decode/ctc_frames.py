"""What comes before and after any of the CTC searches: the frames that it reads, and its results' tokens."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from newaconf.decode.base import SearchResult, SearchSettings, Token
from newaconf.decode.fusion import Lexicon


class TopSymbols(NamedTuple):
    """The likeliest symbols of each frame of a clip, best first. Both are [frames, choices]."""

    symbols: Tensor
    log_probs: Tensor


class CtcPath(NamedTuple):
    """A text that a search found, as its likeliest alignment in the beam. `score` counts the others too."""

    choices: NDArray[np.integer]  # [frames]: a column of `TopSymbols` for each row
    score: float


def top_symbols(
    log_probs: Tensor, lengths: Sequence[int], lexicon: Lexicon, choices: int
) -> list[TopSymbols]:
    """Prune a batch's `log_probs` [batch, frames, pieces + 1]. <unk> spells nothing, so it is no choice."""
    table = log_probs.to(torch.float32, copy=True)
    if lexicon.unknown is not None:
        table[..., lexicon.unknown].fill_(-math.inf)
    best, symbols = table.topk(min(choices, table.shape[2]))
    return [TopSymbols(symbols[row, :length], best[row, :length]) for row, length in enumerate(lengths)]


def sure_frame(symbol: int, like: TopSymbols) -> TopSymbols:
    """One frame on which only `symbol` is possible."""
    shape = 1, like.symbols.shape[1]
    log_probs = like.log_probs.new_full(shape, -math.inf)
    log_probs[:, 0].zero_()
    return TopSymbols(like.symbols.new_full(shape, symbol), log_probs)


class SearchFrames:
    """The frames of many clips, made ready for a search all at once.

    Each clip gets a last frame that ends the sentence, the blank gets its penalty, and each frame's
    log-probabilities become relative to its best.

    A frame is surely blank if the margin rules out every other symbol. After one such frame, a second would
    only add the same to all scores. So it is skipped, and the results are as they would be with it.
    """

    def __init__(self, clips: Sequence[TopSymbols], lexicon: Lexicon, settings: SearchSettings) -> None:
        blank, end = lexicon.blank, sure_frame(lexicon.end, clips[0])
        parts = [part for clip in clips for part in (clip, end)]
        symbols, log_probs = map(torch.cat, zip(*parts, strict=True))  # [frames of all clips, choices]
        is_blank, penalty = symbols == blank, settings.blank_penalty
        penalised, order = (log_probs - penalty * is_blank).sort(descending=True, stable=True)
        ranked = TopSymbols(symbols.gather(1, order), penalised - penalised[:, :1])
        is_sure = (ranked.symbols[:, 0] == blank) & (ranked.log_probs[:, 1:2] <= -settings.margin).all(1)
        (kept,) = (~(is_sure & is_sure.roll(1))).nonzero(as_tuple=True)
        self._kept = TopSymbols(ranked.symbols[kept], ranked.log_probs[kept])

        # The rest is for `results`, on the host.
        self._blank, self._symbols = blank, self._kept.symbols.numpy(force=True)
        self._log_probs = log_probs.gather(1, order)[kept].numpy(force=True)  # Without the penalty.
        rows, starts = kept.numpy(force=True), np.cumsum([0, *(len(clip.symbols) + 1 for clip in clips)])
        self._bounds = rows.searchsorted(starts)
        self.lengths: list[int] = np.diff(self._bounds).tolist()
        self._frames = rows - starts[:-1].repeat(self.lengths)  # Counted from the start of each clip.

        # What a search leaves out of a clip's scores: each frame's best, once the frame adds up to 1 again.
        of_blank = log_probs.masked_fill(~is_blank, -math.inf).amax(1).clamp(max=0)
        best, of_blank = torch.stack((penalised[:, 0], of_blank)).numpy(force=True).astype(np.float64)
        totals = np.exp(of_blank - penalty) - np.expm1(of_blank)
        self._offsets = np.add.reduceat(best - np.log(totals), starts[:-1]).tolist()
        self._of_blank = of_blank[rows]

    def clips(self, device: torch.device | str) -> list[TopSymbols]:
        """What a search on `device` is to read of each clip."""
        return list(map(TopSymbols, *(each.to(device).split(self.lengths) for each in self._kept)))

    def results(self, paths: Sequence[Sequence[CtcPath]]) -> list[list[SearchResult]]:
        """The results of each clip, from the paths that a search has found in `clips`.

        A piece that is held over several frames is emitted on the first, as in greedy decoding. If the blank
        is likelier there, only its penalty began the piece so soon, and the second frame counts instead.
        """
        found = [(clip, path) for clip, own in enumerate(paths) for path in own]  # These go end to end.
        rows = np.concatenate([np.arange(*self._bounds[clip : clip + 2]) for clip, _ in found])
        choices = np.concatenate([path.choices for _, path in found])
        symbols, log_probs = self._symbols[rows, choices], self._log_probs[rows, choices]
        is_new = symbols != np.roll(symbols, 1)
        (emitted,) = (is_new & (symbols < self._blank)).nonzero()
        emitted += ~is_new[emitted + 1] & (log_probs[emitted] < self._of_blank[rows[emitted]])

        pieces, probabilities = symbols[emitted].tolist(), map(math.exp, log_probs[emitted].tolist())
        tokens = list(map(Token, pieces, self._frames[rows[emitted]].tolist(), probabilities))
        bounds = emitted.searchsorted(np.cumsum([0, *(len(path.choices) for _, path in found)])).tolist()
        results: list[list[SearchResult]] = [[] for _ in paths]
        for (clip, path), own in zip(found, map(slice, bounds, bounds[1:]), strict=True):
            results[clip].append(SearchResult(pieces[own], self._offsets[clip] + path.score, tokens[own]))
        return results
