"""RNN-T beam search over a batch of clips, in tensors of fixed shape, with the CTC search's fusion.

The search is alignment-length synchronous (Saon et al., 2020). In each step, every hypothesis emits either
the blank, and moves on by a frame, or a piece, and stays. So each step is the same work however many pieces
a frame has, and all the alignments that reach one frame with the same pieces do so in the same step.

The probability of a blank depends on the hypothesis. One that breaks off in a word expects only the rest
of that word, so it skips seconds of other speech at almost no cost, while its rivals pay for each piece.
The wider the beam and the longer the clip, the surer it is to win. So greedy decoding marks the frames on
which something is said, and a hypothesis that emits nothing on one of them pays a penalty.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding
from torch.nn.utils.rnn import pad_sequence

from newaconf.decode.base import SearchResult, SearchSettings
from newaconf.decode.cuda_graphs import GraphedStep
from newaconf.decode.fusion_tables import HASH_BASE, FusionTables, Texts
from newaconf.decode.greedy import rnnt_greedy
from newaconf.decode.rnnt_predictor import StepPredictor
from newaconf.decode.rnnt_trail import BLANK_MOVE, STEPS_IN_A_RUN, Trail
from newaconf.model import Transducer

_PENALTIES_FOR_SILENCE = 2  # In blank penalties. Untuned, that is about what a piece costs.
# On a GPU each new shape needs a new graph, which does not repay its capture for fewer hypotheses than this.
_FEWEST_TO_SET_ASIDE = 1024


def rnnt_search(
    transducer: Transducer,
    tables: FusionTables,
    settings: SearchSettings,
    unknown: int | None,
    clips: Sequence[Tensor],
    n_best: int,
) -> list[list[SearchResult]]:
    """The `n_best` texts of each clip, best first, from its encoded frames [frames, width].

    `unknown` is the id of <unk>, which spells nothing and is never emitted.
    """
    beams = RnntBeams(transducer, tables, settings, unknown, clips)
    while remaining := len(beams.clips):
        step, finished = GraphedStep(beams.step, beams.clips.device), 0
        enough = 1 if beams.clips.is_cpu else min(math.ceil(_FEWEST_TO_SET_ASIDE / settings.beam), remaining)
        while finished < enough:
            for _ in range(STEPS_IN_A_RUN):
                step()
            beams.trail.end_run()
            finished = int(beams.are_finished().sum())
        beams.set_aside_finished()
    return beams.trail.best(n_best)


class _Hypotheses(NamedTuple):
    """Every field is [clips, beam, ...]. A hypothesis stands for all the alignments of its pieces so far."""

    score: Tensor  # less the peaks so far, so that float32 stays precise however long the clip
    score_if_silent: Tensor  # once the alignments that have emitted nothing on this frame have paid for it
    likeliest: Tensor  # the log-probability, by the model alone, of the alignment that gives the times
    frame: Tensor  # counted through all the clips
    emitted: Tensor  # the pieces on this frame, in the alignment that has the fewest: `max_symbols` at most
    key: Tensor  # a hash of the pieces
    predictor: Tensor  # its state
    texts: Texts

    def take(self, index: Tensor) -> "_Hypotheses":
        fields = (each.index_select(0, index) for each in self[:-1])
        return _Hypotheses._make([*fields, self.texts.take(index)])


class _Extensions(NamedTuple):
    """Hypotheses that are one piece longer than their parents. Every field is [clips, extensions]."""

    score: Tensor
    likeliest: Tensor
    key: Tensor
    move: Tensor
    probability: Tensor  # of the piece, without the blank penalty
    texts: Texts


class RnntBeams:
    """The state of the search, which `step` changes in place so that it can be replayed.

    A hypothesis keeps its slot in the beam until an extension beats it. So a blank costs only the joint.
    """

    def __init__(
        self,
        transducer: Transducer,
        tables: FusionTables,
        settings: SearchSettings,
        unknown: int | None,
        clips: Sequence[Tensor],
    ) -> None:
        self.transducer, self.tables, self.settings, self.unknown = transducer, tables, settings, unknown
        self.predictor, self.symbols = StepPredictor(transducer), transducer.blank + 1
        device, shape = tables.closes.device, (len(clips), settings.beam)
        self.trail = Trail(*shape, self.symbols, device)

        # The clips lie end to end. A hypothesis that has finished reads the frame after its clip, in vain.
        lengths = torch.tensor([len(clip) for clip in clips], device=device)
        self.frames = transducer.from_encoder(torch.cat([*clips, clips[0].new_zeros(1, clips[0].shape[1])]))
        self.silence_costs = _silence_costs(transducer, clips, lengths, settings.blank_penalty)

        # These have a row for each clip that is still searched.
        self.clips, self.ends = torch.arange(len(clips), device=device), lengths.cumsum(0)[:, None]
        slots = torch.arange(settings.beam, device=device).repeat(len(clips), 1)
        score = torch.where(slots == 0, 0.0, -math.inf)
        frame = (self.ends - lengths[:, None]).repeat(1, settings.beam)
        self.beam = _Hypotheses(
            score=score,
            score_if_silent=score - self.silence_costs[frame],
            likeliest=torch.zeros_like(score),
            frame=frame,
            emitted=torch.zeros_like(slots),
            key=slots + 1,  # No two are ever the same, even in empty slots.
            predictor=self.predictor.start.repeat(*shape, 1),
            texts=tables.start(*shape),
        )

    def step(self) -> None:
        """Let each hypothesis emit one symbol, and keep the best. On a GPU, this never waits for the host."""
        beam = self.beam
        frames = embedding(beam.frame, self.frames)  # This copies rows faster than indexing does.
        logits = self.transducer.join(frames, self.predictor.output(beam.predictor)).float()
        logits[..., -1].sub_(self.settings.blank_penalty)
        log_probs, goes_on = logits.log_softmax(-1), beam.frame < self.ends
        of_blank = log_probs[..., -1]
        after_blank = torch.where(goes_on, beam.score_if_silent + of_blank, beam.score)
        # The log of the sum of all probabilities, if the blank got its penalty back.
        unpenalised_blank = of_blank + self.settings.blank_penalty
        unpenalised_total = torch.logaddexp(unpenalised_blank, (-of_blank.expm1()).log())
        longer, peak = self._extend(log_probs, unpenalised_total, goes_on, after_blank)

        # An extension that is in the beam already adds to that hypothesis.
        twins, has_twin = _find(beam.key, longer.key)
        after_piece = torch.where(has_twin, longer.score.gather(1, twins), -math.inf)
        longer.score.scatter_add_(1, twins, torch.where(has_twin, -math.inf, 0.0))
        score, frame = torch.logaddexp(after_blank, after_piece), beam.frame + goes_on
        score_if_silent = torch.logaddexp(after_blank - self.silence_costs[frame], after_piece)

        # The best of the others meets the worst hypothesis, the second meets the second worst, and so on.
        best_first = longer.score.topk(self.settings.beam).indices
        rivals = torch.empty_like(best_first).scatter_(1, score.argsort(stable=True), best_first)
        rival_score = longer.score.gather(1, rivals)
        is_new = rival_score > score
        chosen = torch.where(is_new, rivals, twins)
        moves = longer.move.gather(1, chosen)
        parents, pieces = moves // self.symbols, moves % self.symbols

        torch.sub(torch.where(is_new, rival_score, score), peak, out=beam.score)
        torch.sub(torch.where(is_new, rival_score, score_if_silent), peak, out=beam.score_if_silent)
        torch.where(is_new, beam.frame.gather(1, parents), frame, out=beam.frame)
        torch.mul(is_new, beam.emitted.gather(1, parents) + 1, out=beam.emitted)
        for field, extended in zip((beam.key, *beam.texts), (longer.key, *longer.texts), strict=True):
            torch.where(is_new, extended.gather(1, chosen), field, out=field)
        self._predict(is_new, parents, pieces)

        # The penalties have no say in times, or they would pull a piece onto a frame where it is unlikely.
        by_blank = beam.likeliest + unpenalised_blank - unpenalised_total
        by_piece = longer.likeliest.gather(1, chosen)
        emits = is_new | (has_twin & (by_piece > by_blank))
        torch.where(emits, by_piece, by_blank, out=beam.likeliest)
        moves = torch.where(emits, moves, BLANK_MOVE)
        self.trail.add_step(self.clips, moves, longer.probability.gather(1, chosen), peak)

    def _extend(
        self, log_probs: Tensor, unpenalised_total: Tensor, goes_on: Tensor, after_blank: Tensor
    ) -> tuple[_Extensions, Tensor]:
        """Each clip's likeliest extensions, and its peak [clips, 1]: the best score before their fusion.

        Only these few are shown to the language model. `log_probs` [clips, beam, pieces + 1] is overwritten.
        """
        beam, settings = self.beam, self.settings
        for symbol in {self.transducer.blank, self.unknown} - {None}:
            log_probs[..., symbol].fill_(-math.inf)
        may_grow = goes_on & (beam.emitted < self.transducer.config.max_symbols)
        scores = log_probs.add_(torch.where(may_grow, beam.score, -math.inf)[..., None]).flatten(1)
        scores, moves = scores.topk(min(settings.beam + settings.pieces_per_frame, scores.shape[1]))
        parents, pieces = moves // self.symbols, moves % self.symbols
        peak = after_blank.amax(1, keepdim=True).maximum(scores[:, :1])

        texts = Texts._make(each.gather(1, parents) for each in beam.texts)
        texts, gains = self.tables.advance(texts, pieces, settings)
        of_pieces = scores - (beam.score + unpenalised_total).gather(1, parents)
        longer = _Extensions(
            score=torch.where(scores > peak - settings.margin, scores + gains, -math.inf),
            likeliest=beam.likeliest.gather(1, parents) + of_pieces,
            key=beam.key.gather(1, parents) * HASH_BASE + pieces + 1,
            move=moves,
            probability=of_pieces.exp(),
            texts=texts,
        )
        return longer, peak

    def _predict(self, is_new: Tensor, parents: Tensor, pieces: Tensor) -> None:
        """Give each new hypothesis its parent's predictor state, advanced by its piece: all [clips, beam]."""
        states, is_new, pieces = self.beam.predictor.flatten(0, 1), is_new.flatten(), pieces.flatten()
        firsts = torch.arange(0, len(states), self.settings.beam, device=states.device)
        parents = (firsts[:, None] + parents).flatten()
        if states.is_cpu:  # About a fifth are new, but a GPU cannot pick them out without the host's help.
            rows = is_new.nonzero()[:, 0]
            advanced = self.predictor.advance(states.index_select(0, parents[rows]), pieces[rows])
            states.index_copy_(0, rows, advanced)
        else:
            torch.where(is_new[:, None], self.predictor.advance(states[parents], pieces), states, out=states)

    def are_finished(self) -> Tensor:
        """Whether each clip's hypotheses have all passed its last frame. More steps then change nothing."""
        return (self.beam.frame == self.ends).all(1)

    def set_aside_finished(self) -> None:
        """End the sentences of the finished clips, and keep only the others."""
        are_finished = self.are_finished()
        finished, others = are_finished.nonzero()[:, 0], (~are_finished).nonzero()[:, 0]
        end = finished.new_full([1], self.tables.symbols - 1)
        texts, gains = self.tables.advance(self.beam.texts.take(finished), end, self.settings)
        self.trail.end_clips(self.clips[finished], self.beam.score[finished] + gains, texts.hash)
        self.beam, self.clips, self.ends = self.beam.take(others), self.clips[others], self.ends[others]


def _silence_costs(
    transducer: Transducer, clips: Sequence[Tensor], lengths: Tensor, penalty: float
) -> Tensor:
    """The cost of emitting nothing on each frame of the clips, laid end to end with one frame more."""
    costs, first = torch.zeros(sum(map(len, clips)) + 1), 0
    if penalty and any(map(len, clips)):
        by_clip = rnnt_greedy(transducer, pad_sequence(list(clips), batch_first=True), lengths)
        for clip, tokens in zip(clips, by_clip, strict=True):
            costs[[first + token.frame for token in tokens]] = _PENALTIES_FOR_SILENCE * penalty
            first += len(clip)
    return costs.to(lengths.device)


def _find(keys: Tensor, among: Tensor) -> tuple[Tensor, Tensor]:
    """For each of `keys`, its place in the same row of `among`, and whether it is there at all."""
    ordered, places = among.sort()
    found = torch.searchsorted(ordered, keys).clamp_(max=among.shape[1] - 1)
    return places.gather(1, found), ordered.gather(1, found) == keys
