"""What a beam search is given, and what it finds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from newaconf.decode.tokens import Token
from newaconf.settings import require, require_at_least

MAX_BEAM = 4096
_MAX_WEIGHT = 100
_MAX_MARGIN = 80.0  # Beyond this a probability underflows in float32.


@dataclass(frozen=True)
class SearchSettings:
    """The search maximises: acoustic + lm_weight * (lm + unseen_cost * spelling) + word_bonus * words.

    On each frame it tries the `pieces_per_frame` likeliest pieces, passes over any step that sounds
    `margin` worse than the best one, in natural logs, and keeps the `beam` best results.
    """

    beam: int = 128
    lm_weight: float = 0.4
    word_bonus: float = 1.5
    unseen_cost: float = 1.0
    pieces_per_frame: int = 16
    margin: float = 10.0

    def __post_init__(self) -> None:
        require_at_least(1, self, "beam", "pieces_per_frame")
        require_at_least(0, self, "lm_weight", "unseen_cost")
        require(self.beam <= MAX_BEAM, f"'beam' must be at most {MAX_BEAM}.")
        require(0 < self.margin <= _MAX_MARGIN, f"'margin' must be above 0 and at most {_MAX_MARGIN:g}.")
        for name in ("lm_weight", "word_bonus", "unseen_cost"):
            require(
                abs(getattr(self, name)) <= _MAX_WEIGHT,
                f"'{name}' must be a number of at most {_MAX_WEIGHT}.",
            )

    def __str__(self) -> str:
        weights = f"weight {self.lm_weight:g}, bonus {self.word_bonus:g}, unseen cost {self.unseen_cost:g}"
        return f"beam {self.beam}, {weights}"


class Found(NamedTuple):
    """One way to spell a text in pieces, and the score of the text. RNN-T adds their `tokens`."""

    pieces: list[int]
    score: float
    tokens: Sequence[Token] = ()
