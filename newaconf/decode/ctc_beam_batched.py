"""`plain_search` for a GPU: many clips at once, in tensors of fixed shape that never leave the device.

A frame takes about as long for many clips as for one. So the batch is as long as its longest clip, and
shorter clips follow one another in its lanes. A lane starts afresh after each end of a sentence.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from newaconf.decode.base import SearchSettings
from newaconf.decode.ctc_frames import CtcPath, TopSymbols, sure_frame
from newaconf.decode.cuda_graphs import GraphedStep
from newaconf.decode.fusion_tables import FusionTables, Symbols, Texts

# A step searches this many frames, and a clip may end only on the last. The work of reading the frames,
# keeping the results and starting afresh is then shared among them.
BLOCK = 8


def batched_search(
    clips: Sequence[TopSymbols], tables: FusionTables, settings: SearchSettings, n_best: int
) -> list[list[CtcPath]]:
    """The `n_best` texts of each clip, best first. The clips are as `SearchFrames` gives them."""
    layout = lay_out([len(clip.symbols) for clip in clips])
    beams = CtcBeams(_in_lanes(clips, layout, blank=tables.symbols - 2), tables, settings)
    step = GraphedStep(beams.step, tables.closes.device)
    for _ in range(len(layout.rows) // BLOCK):
        step()
    return _best_paths(beams, layout, n_best)


class Layout(NamedTuple):
    """Where the clips lie in a batch."""

    rows: NDArray[np.int64]  # [frames, lanes]: an index into the frames of all clips, or -1 for padding
    lanes: NDArray[np.int64]  # [clips]
    starts: NDArray[np.int64]  # [clips]: each one's first frame in its lane,
    stops: NDArray[np.int64]  # [clips]: and the frame after its last


def lay_out(lengths: Sequence[int]) -> Layout:
    """Put each clip, from the longest down, in the first lane with room. It ends where a block does."""
    sizes = -(-np.array(lengths) // BLOCK) * BLOCK
    longest, (used, lanes, stops) = sizes.max(), np.zeros((3, len(lengths)), np.int64)
    for clip in np.argsort(-sizes, kind="stable"):
        lanes[clip] = lane = (used <= longest - sizes[clip]).argmax()
        stops[clip] = used[lane] = used[lane] + sizes[clip]
    rows, first = np.full((longest, lanes.max() + 1), -1), 0
    for lane, stop, length in zip(lanes, stops, lengths, strict=True):
        rows[stop - length : stop, lane] = np.arange(first, first := first + length)
    return Layout(rows, lanes, stops - lengths, stops)


def _in_lanes(clips: Sequence[TopSymbols], layout: Layout, blank: int) -> TopSymbols:
    """The frames of the batch, [frames, lanes, choices]. Padding is a sure blank, and changes nothing."""
    rows, padding = torch.from_numpy(layout.rows).to(clips[0].symbols.device), sure_frame(blank, clips[0])
    return TopSymbols._make(torch.cat(each)[rows] for each in zip(*clips, padding, strict=True))


class _Beam(NamedTuple):
    """An entry stands for all the alignments that spell one text and end in one symbol. The best is first."""

    texts: Tensor  # [fields, lanes, 1, beam], as `Texts.packed` gives them
    scores: Tensor  # [lanes, 1, beam], less the best, so that float32 stays precise however long the clip
    last: Tensor  # [lanes, 1, beam]: the choice that each entry made on the frame before


class CtcBeams:
    """The state of the search, which `step` changes in place so that it can be replayed."""

    def __init__(self, frames: TopSymbols, tables: FusionTables, settings: SearchSettings) -> None:
        self.tables, self.settings = tables, settings
        # [blocks, frames, lanes, choices, 1]
        self.symbols, self.log_probs = (each.unflatten(0, (-1, BLOCK))[..., None] for each in frames)
        # Whether each choice adds a piece after each choice of the frame before, or else holds the text.
        before = frames.symbols.roll(1, 0).view_as(self.symbols).mT
        self.grows = (self.symbols != before) & (self.symbols != tables.symbols - 2)

        blocks, _, lanes, *_ = self.symbols.shape
        device, shape = tables.closes.device, (lanes, 1, settings.beam)
        self.ranks = torch.arange(settings.beam, device=device)
        scores = torch.where(self.ranks == 0, 0, -math.inf).expand(shape)
        self.start = _Beam(tables.start(*shape).packed(), scores, torch.zeros_like(scores, dtype=torch.long))
        self.beam = _Beam._make(each.clone(memory_format=torch.contiguous_format) for each in self.start)
        self.block = torch.zeros(1, dtype=torch.long, device=device)
        # The candidate that each entry was, as choice * beam + parent: [blocks, frames, lanes, beam].
        self.sources = torch.empty(blocks, BLOCK, lanes, settings.beam, dtype=torch.int32, device=device)
        # The scores after each block, less the best one before it: [blocks, lanes, beam].
        self.scores = torch.empty(blocks, lanes, settings.beam, device=device)

    def step(self) -> None:
        """Search the next block of frames."""
        ids, log_probs, grows = (each[self.block][0] for each in (self.symbols, self.log_probs, self.grows))
        described, beam, notes = self.tables.describe(ids), self.beam, []
        for frame in range(BLOCK):
            symbols = Symbols._make(each[frame] for each in described)
            longer, gains = self.tables.spell(Texts.unpacked(beam.texts), symbols, self.settings)
            if frame == BLOCK - 1:
                gains = gains + self.tables.end_gain(longer, symbols.ids, self.settings)
            beam, note = self._choose(beam, longer, gains, log_probs[frame], grows[frame])
            notes.append(note)

        sources, candidates, best_shares = map(torch.stack, zip(*notes, strict=True))
        best_gain = (candidates.logsumexp(3, keepdim=True) + best_shares).sum(0)
        self.sources.index_copy_(0, self.block, sources[None, :, :, 0].int())
        self.scores.index_copy_(0, self.block, (beam.scores + best_gain)[None, :, 0])
        has_ended = ids[-1, :, :1] == self.tables.symbols - 1
        for state, fresh, going_on in zip(self.beam, self.start, beam, strict=True):
            torch.where(has_ended, fresh, going_on, out=state)
        self.block += 1

    def _choose(
        self, beam: _Beam, longer: Texts, gains: Tensor, log_probs: Tensor, grows_after: Tensor
    ) -> tuple[_Beam, tuple[Tensor, Tensor, Tensor]]:
        """The next beam, from candidates [lanes, choices, beam].

        Also returns its sources, the candidates' scores, and the log of the best entry's share of them.
        """
        width, all_in_a_row = self.settings.beam, (len(gains), 1, -1)
        grows = grows_after.gather(2, beam.last.expand_as(gains))
        texts = torch.where(grows, longer.packed(), beam.texts)
        scores = torch.threshold(beam.scores + log_probs, -self.settings.margin, -math.inf)
        scores = scores.addcmul(grows, gains).view(all_in_a_row)
        shares = self._merge(Texts.unpacked(texts).hash, scores.softmax(2).view_as(gains))
        # Unlike `topk`, this breaks ties in the same way on every device.
        shares, sources = shares.view(all_in_a_row).sort(descending=True, stable=True)
        log_shares, sources = shares[..., :width].log(), sources[..., :width]
        texts = texts.view(len(texts), *all_in_a_row).gather(3, sources.expand_as(beam.texts))
        best = log_shares[..., :1]
        return _Beam(texts, log_shares - best, sources // width), (sources, scores, best)

    def _merge(self, hashes: Tensor, probabilities: Tensor) -> Tensor:
        """Add up the candidates that spell the same text with the same symbol, along the last axis.

        Each sum lands in the place of its likeliest term, and the other places get zero.
        """
        width, groups = self.settings.beam, torch.searchsorted(hashes.sort().values, hashes)
        # The bits of probabilities sort as they do, so the least of these is the first of the likeliest.
        keys = self.ranks.sub(probabilities.view(torch.int32), alpha=width)
        likeliest = keys.scatter_reduce(2, groups, keys, "amin", include_self=False).gather(2, groups) % width
        return torch.zeros_like(probabilities).scatter_add_(2, likeliest, probabilities)


def _best_paths(beams: CtcBeams, layout: Layout, count: int) -> list[list[CtcPath]]:
    """Trace the `count` best entries at the end of each clip back to its start, on the host."""
    width, lengths = beams.settings.beam, layout.stops - layout.starts
    sources = beams.sources.flatten(0, 1).numpy(force=True)
    by_block = beams.scores[..., :count].numpy(force=True).astype(np.float64)
    best = by_block[..., :1]
    so_far, first, last = best.cumsum(0) - best, layout.starts // BLOCK, layout.stops // BLOCK - 1
    scores = by_block[last, layout.lanes] + so_far[last, layout.lanes] - so_far[first, layout.lanes]

    # All clips go back together. What a short one meets before its start is not used.
    choices, parents = np.empty((len(sources), *scores.shape), np.int32), np.arange(scores.shape[1])
    lanes, stops = layout.lanes[:, None], layout.stops[:, None]
    for back in range(1, len(sources) + 1):
        choices[-back], parents = np.divmod(sources[stops - back, lanes, parents], width)
    margin = beams.settings.margin
    return [
        [
            CtcPath(choices[-length:, clip, rank], score)
            for rank, score in enumerate(own)
            if score > own[0] - margin
        ]
        for clip, (length, own) in enumerate(zip(lengths, scores.tolist(), strict=True))
    ]
