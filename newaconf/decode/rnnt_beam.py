"""RNN-T beam search over a batch of clips, frame by frame, with the same fusion as the CTC search.

The hypotheses of all clips lie in one flat list, so the joint and the predictor run only for the live ones.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from newaconf.decode.fusion_tables import HASH_BASE, FusionTables, Texts
from newaconf.decode.search_settings import Found, SearchSettings
from newaconf.decode.tokens import Token
from newaconf.model.transducer import Transducer

_NO_PIECE = -1


class _Hypotheses(NamedTuple):
    """Each is [hypotheses, ...]. One stands for all the alignments of a sequence of pieces so far."""

    clip: Tensor
    score: Tensor  # float64
    key: Tensor  # a hash of the clip and the pieces
    trail: Tensor  # its last piece's place in the search's record
    predicted: Tensor
    hidden: Tensor
    cell: Tensor
    texts: Texts

    def take(self, index: Tensor) -> "_Hypotheses":
        texts = Texts._make(each[index] for each in self.texts)
        return _Hypotheses._make([*(each[index] for each in self[:-1]), texts])


def _join(parts: Sequence[_Hypotheses]) -> _Hypotheses:
    *columns, texts = zip(*parts, strict=True)
    return _Hypotheses._make(
        [*map(torch.cat, columns), Texts._make(map(torch.cat, zip(*texts, strict=True)))]
    )


class RnntSearch:
    """`unknown` is the id of <unk>, which spells nothing and is never emitted."""

    def __init__(
        self, transducer: Transducer, tables: FusionTables, settings: SearchSettings, unknown: int | None
    ) -> None:
        self.transducer, self.tables, self.settings, self.unknown = transducer, tables, settings, unknown
        self._record: list[tuple[Tensor, ...]] = []  # The trail before each token, then its fields.
        self._recorded = 0

    def run(self, clips: Sequence[Tensor], n_best: int) -> list[list[Found]]:
        """The `n_best` texts of each clip, best first, from its encoded frames [frames, width]."""
        self._record, self._recorded = [], 0
        heard = self.transducer.from_encoder(pad_sequence(list(clips)))
        lengths = torch.tensor([len(clip) for clip in clips], device=heard.device)
        beam, done = self._start(len(clips), heard), []
        for time, frame in enumerate(heard):
            going_on = lengths[beam.clip] > time
            done.append(beam.take(~going_on))
            beam = self._take_in(time, frame, beam.take(going_on))
        return self._finish(_join([*done, beam]), len(clips), n_best)

    def _start(self, count: int, like: Tensor) -> _Hypotheses:
        # Zeros, as in training, whatever the model's greedy decoding feeds: scores must be probabilities.
        predicted, state = self.transducer.predict(
            like.new_zeros(count, 1, self.transducer.config.predictor_width)
        )
        clip = torch.arange(count, device=like.device)
        hidden, cell = (each.transpose(0, 1) for each in state)
        score, trail = torch.zeros_like(clip).double(), torch.full_like(clip, _NO_PIECE)
        key = (clip + 1) * HASH_BASE
        return _Hypotheses(clip, score, key, trail, predicted[:, 0], hidden, cell, self.tables.start(count))

    def _take_in(self, time: int, frame: Tensor, active: _Hypotheses) -> _Hypotheses:
        """Emit up to `max_symbols` pieces on a frame [clips, joint width], and then the blank."""
        waiting = []
        best = torch.full([len(frame)], -math.inf, dtype=torch.float64, device=frame.device)
        for emitted in range(self.transducer.config.max_symbols + 1):
            log_probs = self.transducer.join(frame[active.clip], active.predicted).float().log_softmax(-1)
            waiting.append(active._replace(score=active.score + log_probs[:, -1]))
            best = best.scatter_reduce(0, active.clip, waiting[-1].score, "amax")
            if emitted == self.transducer.config.max_symbols:
                break
            longer = self._extend(time, active, log_probs[:, :-1], best - self.settings.margin)
            if longer is None:
                break
            active = longer
        merged = _merge(_join(waiting))
        merged = merged.take(merged.score > best[merged.clip] - self.settings.margin)
        return merged.take(_best_of_each_clip(merged.clip, merged.score, self.settings.beam))

    def _extend(
        self, time: int, active: _Hypotheses, log_probs: Tensor, floors: Tensor
    ) -> _Hypotheses | None:
        """The best hypotheses that are one piece longer, if any stays above its clip's floor."""
        if self.unknown is not None:
            log_probs[:, self.unknown] = -math.inf
        likeliest = log_probs.topk(min(self.settings.pieces_per_frame, log_probs.shape[1]))
        scores = active.score[:, None] + likeliest.values
        parents, choices = (scores > floors[active.clip, None]).nonzero(as_tuple=True)
        if not len(parents):
            return None
        pieces = likeliest.indices[parents, choices]
        texts, gains = self.tables.advance(
            Texts(*(each[parents] for each in active.texts)), pieces, self.settings
        )
        scores = scores[parents, choices] + gains
        kept = _best_of_each_clip(active.clip[parents], scores, self.settings.beam)

        shorter, pieces = active.take(parents[kept]), pieces[kept]
        state = shorter.hidden.transpose(0, 1).contiguous(), shorter.cell.transpose(0, 1).contiguous()
        predicted, (hidden, cell) = self.transducer.predict(self.transducer.embedding(pieces[:, None]), state)
        probabilities = log_probs[parents[kept], pieces].exp()
        self._record.append((shorter.trail, pieces, torch.full_like(pieces, time), probabilities))
        self._recorded += len(kept)
        return _Hypotheses(
            clip=shorter.clip,
            score=scores[kept],
            key=(shorter.key + pieces + 1) * HASH_BASE,
            trail=torch.arange(self._recorded - len(kept), self._recorded, device=kept.device),
            predicted=predicted[:, 0],
            hidden=hidden.transpose(0, 1),
            cell=cell.transpose(0, 1),
            texts=Texts(*(each[kept] for each in texts)),
        )

    def _finish(self, beam: _Hypotheses, clips: int, n_best: int) -> list[list[Found]]:
        """End each sentence, and add up the sequences of pieces that spell the same text."""
        texts, gains = self.tables.advance(
            beam.texts, torch.full_like(beam.clip, self.tables.symbols - 1), self.settings
        )
        beam = _merge(beam._replace(score=beam.score + gains, key=texts.hash * HASH_BASE + beam.clip))
        beam = beam.take(_best_of_each_clip(beam.clip, beam.score, n_best))
        record = [torch.cat(column).cpu().numpy() for column in zip(*self._record, strict=True)]
        found: list[list[Found]] = [[] for _ in range(clips)]
        for clip, score, trail in zip(
            beam.clip.tolist(), beam.score.tolist(), beam.trail.tolist(), strict=True
        ):
            backwards = []
            while trail != _NO_PIECE:
                trail, *fields = (column[trail].item() for column in record)
                backwards.append(Token(*fields))
            tokens = backwards[::-1]
            found[clip].append(Found([token.piece for token in tokens], score, tokens))
        return found


def _merge(hypotheses: _Hypotheses) -> _Hypotheses:
    """One hypothesis for each key, with the sum of their probabilities and the likeliest one's trail."""
    keys, groups = hypotheses.key.unique(return_inverse=True)
    positions, scores = torch.arange(len(groups), device=groups.device), hypotheses.score
    peaks = scores.new_empty(len(keys)).scatter_reduce(0, groups, scores, "amax", include_self=False)
    at_peak = positions.masked_fill(scores < peaks[groups], len(groups))
    best = torch.empty_like(keys).scatter_reduce(0, groups, at_peak, "amin", include_self=False)
    totals = torch.zeros_like(peaks).index_add(0, groups, (scores - peaks[groups]).exp())
    return hypotheses.take(best)._replace(score=peaks + totals.log())


def _best_of_each_clip(clips: Tensor, scores: Tensor, count: int) -> Tensor:
    """The indices of each clip's `count` best scores, best first."""
    by_score = scores.argsort(descending=True, stable=True)
    in_order, by_clip = clips[by_score].sort(stable=True)
    ranks = torch.arange(len(clips), device=clips.device) - torch.searchsorted(in_order, in_order)
    return by_score[by_clip][ranks < count]
