"""`plain_search` for a GPU: a batch of clips, in tensors of fixed shape that never leave the device."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from newaconf.decode.base import SearchResult, SearchSettings
from newaconf.decode.ctc_beam import TopSymbols
from newaconf.decode.cuda_graphs import GraphedStep
from newaconf.decode.fusion_tables import FusionTables, Texts


def batched_search(
    clips: Sequence[TopSymbols], tables: FusionTables, settings: SearchSettings, n_best: int
) -> list[list[SearchResult]]:
    """The `n_best` texts of each clip, best first."""
    beams = CtcBeams(clips, tables, settings)
    step = GraphedStep(beams.step, tables.closes.device)
    for _ in range(len(beams.symbols)):
        step()
    return beams.best(n_best)


class CtcBeams:
    """The state of the search, [clips, beam], which `step` changes in place so that it can be replayed.

    An entry stands for all the alignments that spell one text and end in one symbol. Scores are kept
    relative to the sum of `peaks`, so that float32 stays precise however long the clip.
    """

    def __init__(self, clips: Sequence[TopSymbols], tables: FusionTables, settings: SearchSettings) -> None:
        self.tables, self.settings, self.blank = tables, settings, tables.symbols - 2
        device, shape = tables.closes.device, (len(clips), settings.beam)
        # [frames, clips, choices, 1]. After its end a clip gets certain blanks, which change nothing.
        self.symbols = pad_sequence([clip.symbols for clip in clips], padding_value=self.blank)[..., None]
        self.log_probs = pad_sequence([clip.log_probs for clip in clips], padding_value=-math.inf)[..., None]
        self.log_probs[:, :, 0].nan_to_num_(neginf=0.0)

        self.frame = torch.zeros(1, dtype=torch.long, device=device)
        self.texts = tables.start(*shape)
        self.last = torch.full(shape, self.blank, device=device)
        self.scores = torch.full(shape, -math.inf, device=device)
        self.scores[:, 0] = 0
        self.peaks = torch.zeros(len(self.symbols), len(clips), 1, device=device)
        # [frames, clips, beam]: the entry that each came from, and the symbol that it added or the blank.
        self.parents = torch.zeros(len(self.symbols), *shape, dtype=torch.int32, device=device)
        self.added = torch.zeros_like(self.parents)

    def step(self) -> None:
        """Advance by one frame. Candidates are [clips, choices, beam]."""
        beam = self.settings.beam
        symbols, log_probs = self.symbols[self.frame][0], self.log_probs[self.frame][0]
        before = Texts._make(each[:, None] for each in self.texts)
        extended, gains = self.tables.advance(before, symbols, self.settings)
        grows = (symbols != self.blank) & (symbols != self.last[:, None])
        texts = Texts._make(torch.where(grows, new, old) for new, old in zip(extended, before, strict=True))

        scores = self.scores[:, None] + log_probs
        floor = scores[:, :1, :1] - self.settings.margin
        scores = torch.where(scores > floor, scores + torch.where(grows, gains, 0), -math.inf)
        peak = scores.amax((1, 2), keepdim=True)
        totals, sources = _merge(texts.hash, (scores - peak).exp())
        kept, places = totals.flatten(1).topk(beam)
        choices, parents = places // beam, sources.flatten(1).gather(1, places)
        chosen = choices * beam + parents

        for state, candidates in zip(self.texts, texts, strict=True):
            state.copy_(candidates.flatten(1).gather(1, chosen))
        self.last.copy_(symbols[..., 0].gather(1, choices))
        self.scores.copy_(kept.log())
        self.peaks.index_copy_(0, self.frame, peak[None, :, 0])
        self.parents.index_copy_(0, self.frame, parents[None].int())
        added = torch.where(grows.flatten(1).gather(1, chosen), self.last, self.blank)
        self.added.index_copy_(0, self.frame, added[None].int())
        self.frame += 1

    def best(self, count: int) -> list[list[SearchResult]]:
        """Trace the `count` best entries of each clip back to the first frame."""
        offsets = self.peaks.numpy(force=True).sum(0, np.float64)  # On the host: MPS has no float64.
        scores = self.scores[:, :count].numpy(force=True) + offsets
        entries = torch.arange(scores.shape[1]).expand(scores.shape)
        backwards = []
        for parents, added in zip(self.parents.cpu().flip(0), self.added.cpu().flip(0), strict=True):
            backwards.append(added.gather(1, entries))
            entries = parents.gather(1, entries).long()
        paths = torch.stack(backwards[::-1], dim=-1)
        results: list[list[SearchResult]] = [[] for _ in paths]
        for clip, rank in np.argwhere(scores > -math.inf).tolist():
            path = paths[clip, rank]
            results[clip].append(SearchResult(path[path < self.blank].tolist(), float(scores[clip, rank])))
        return results


def _merge(hashes: Tensor, probabilities: Tensor) -> tuple[Tensor, Tensor]:
    """Add up the candidates that spell the same text with the same symbol, along the last axis.

    Each sum lands in one place and the others are zero. Also returns the entry that each place stands for.
    """
    ordered, sources = hashes.sort()
    places = torch.searchsorted(ordered, hashes)
    return torch.zeros_like(probabilities).scatter_add_(-1, places, probabilities), sources
