"""What decoding emits."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from torch import Tensor


class Token(NamedTuple):
    """A piece's id, the encoder frame on which it was emitted, and its probability there."""

    piece: int
    frame: int
    probability: float


def tokens_where(emitted: Tensor, pieces: Tensor, frames: Tensor, probabilities: Tensor) -> list[list[Token]]:
    """Each clip's tokens, from tensors of [batch, steps]."""
    clips = zip(emitted.cpu(), pieces.cpu(), frames.cpu(), probabilities.cpu(), strict=True)
    return [list(map(Token, *(field[kept].tolist() for field in fields))) for kept, *fields in clips]


def confidence(tokens: Sequence[Token]) -> float:
    """The mean probability, or 0 of nothing. Blanks do not count: silence would score near 1."""
    return fmean(token.probability for token in tokens) if tokens else 0.0
