"""Greedy decoding of a whole batch, with a CTC head, an RNN-T head, or a model that generates its text."""

from collections.abc import Sequence

import torch
from torch import Tensor

from newaconf.decode.base import Decoder, Token, Transcript, final_dandas, to_transcript
from newaconf.decode.rnnt_predictor import StepPredictor
from newaconf.model import AcousticModel, CtcModel, Encoded, Seq2SeqModel, Transducer, padding_mask

# The frames that an RNN-T's joint tries at once. Most are blank, so one look usually finds the next piece.
_WINDOW = 8


class GreedyDecoder(Decoder[Transcript]):
    """Takes the likeliest symbol at each step. That is quick enough to finish each batch as it comes."""

    def __init__(self, model: AcousticModel, head: str) -> None:
        self.model, self.head = model, head

    def prepare(self, encoded: Encoded) -> list[Transcript]:
        return decode_greedily(self.model, self.head, encoded)

    def transcripts(self, prepared: Sequence[Transcript], n_best: int = 0) -> list[Transcript]:
        return list(prepared)


def decode_greedily(model: AcousticModel, head: str, encoded: Encoded) -> list[Transcript]:
    """The transcript of each clip in an encoded batch."""
    if isinstance(model, Seq2SeqModel):
        return [Transcript(text, cut_short=cut_short) for text, cut_short in model.generate(encoded)]
    model = model.as_a(CtcModel, "Decoding")
    if head == "rnnt" and model.transducer:
        clips = rnnt_greedy(model.transducer, encoded.frames, encoded.lengths)
    else:
        clips = ctc_greedy(model.log_probs(encoded.frames), encoded.lengths)
    dandas = final_dandas(model, encoded)
    return [to_transcript(model, tokens, danda) for tokens, danda in zip(clips, dandas, strict=True)]


def ctc_greedy(log_probs: Tensor, lengths: Tensor) -> list[list[Token]]:
    """The tokens on each clip's best path. `log_probs` is [batch, frames, pieces + 1], blank last.

    A piece that is held over several frames is emitted on the first.
    """
    scores, best = log_probs.max(-1)
    emitted = (best != log_probs.shape[-1] - 1) & ~padding_mask(lengths.to(best.device), best.shape[1])
    emitted[:, 1:] &= best[:, 1:] != best[:, :-1]
    return _tokens_where(emitted, best, torch.arange(best.shape[1]).expand_as(best), scores.float().exp())


def rnnt_greedy(transducer: Transducer, frames: Tensor, lengths: Tensor) -> list[list[Token]]:
    """The tokens of each clip, from encoded frames [batch, frames, width] and lengths [batch].

    It loops over labels (Bataev et al., 2024). The predictor changes only when a piece is emitted, so each
    turn first moves every clip past its blanks, and then runs the predictor once for all of them.
    """
    encoder_out, predictor = transducer.from_encoder(frames), StepPredictor(transducer)
    states, time = _start(transducer, predictor, encoder_out)
    on_this_frame = torch.zeros_like(time)
    steps = []
    while True:
        predictor_out = predictor.output(states)[:, None]
        pieces, reached, probabilities = _next_pieces(transducer, encoder_out, lengths, predictor_out, time)
        steps.append((pieces, reached, probabilities))
        if (pieces == transducer.blank).all():
            break
        on_this_frame = torch.where(reached == time, on_this_frame, 0) + 1
        full = on_this_frame == transducer.config.max_symbols
        time, on_this_frame = reached + full, on_this_frame.masked_fill(full, 0)
        states = predictor.advance(states, pieces)
    pieces, reached, probabilities = (torch.stack(field, dim=1) for field in zip(*steps, strict=True))
    return _tokens_where(pieces != transducer.blank, pieces, reached, probabilities)


def _start(transducer: Transducer, predictor: StepPredictor, encoder_out: Tensor) -> tuple[Tensor, Tensor]:
    """Each clip's first predictor state, [batch, state width], and its first frame, [batch].

    The predictor is fed zeros on frame 0. A "blank_row" model that emits nothing there starts again on
    frame 1, from the blank's embedding.
    """
    states = predictor.start.expand(len(encoder_out), -1)
    blanks = torch.full((len(states),), transducer.blank, device=states.device)
    if transducer.config.start == "zeros":
        return states, torch.zeros_like(blanks)
    is_late = transducer.join(encoder_out[:, 0], predictor.output(states)).argmax(-1) == blanks
    restarted = predictor.advance(torch.zeros_like(states), blanks)
    return torch.where(is_late[:, None], restarted, states), is_late.long()


def _next_pieces(
    transducer: Transducer, encoder_out: Tensor, lengths: Tensor, predictor_out: Tensor, time: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Each clip's first piece from `time` on, or else the blank, with its frame and probability: [batch]."""
    pieces, steps = torch.full_like(time, transducer.blank), torch.arange(_WINDOW, device=time.device)
    probabilities = torch.zeros(len(time), device=time.device)
    while len(clips := ((pieces == transducer.blank) & (time < lengths)).nonzero()[:, 0]):
        window = time[clips, None] + steps
        frames = encoder_out[clips[:, None], window.clamp(max=encoder_out.shape[1] - 1)]
        logits = transducer.join(frames, predictor_out[clips])
        best = logits.argmax(-1).masked_fill(window >= lengths[clips, None], transducer.blank)
        blanks_before = (best == transducer.blank).cumprod(1).sum(1)
        found = torch.arange(len(clips), device=time.device), blanks_before.clamp(max=_WINDOW - 1)
        pieces[clips], probabilities[clips] = best[found], logits[found].float().softmax(-1).amax(-1)
        time = time.index_add(0, clips, blanks_before)
    return pieces, time, probabilities


def _tokens_where(
    emitted: Tensor, pieces: Tensor, frames: Tensor, probabilities: Tensor
) -> list[list[Token]]:
    """Each clip's tokens, from tensors of [batch, steps]."""
    clips = zip(emitted.cpu(), pieces.cpu(), frames.cpu(), probabilities.cpu(), strict=True)
    return [list(map(Token, *(field[kept].tolist() for field in fields))) for kept, *fields in clips]
