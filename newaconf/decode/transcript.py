"""What decoding gives for a clip."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from newaconf.model.conformer import Encoded
from newaconf.model.danda import punctuate
from newaconf.model.network import Model


@dataclass(frozen=True)
class Hypothesis:
    """A text and the terms of its `score`, in natural logs. `acoustic` sums over the alignments found."""

    text: str
    score: float
    acoustic: float
    lm: float
    spelling: float
    words: int


@dataclass(frozen=True)
class Transcript:
    """A clip that failed has no text, and an `error` that says why. A beam search can fill `n_best`.

    `confidence` is the mean probability of the emitted tokens. Greedy CTC and RNN-T decoding compute it.
    """

    text: str
    error: str | None = None
    n_best: tuple[Hypothesis, ...] = ()
    confidence: float | None = field(default=None, compare=False)
    cut_short: bool = False  # A Whisper ran out of tokens before it ended the text.

    def added_to(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """A manifest row with this result, in place of any earlier one."""
        result = {key: value for key, value in row.items() if key not in ("error", "n_best", "cut_short")}
        result["pred_text"] = self.text
        if self.n_best:
            result["n_best"] = [asdict(hypothesis) for hypothesis in self.n_best]
        if self.cut_short:
            result["cut_short"] = True
        if self.error:
            result["error"] = self.error
        return result


def dandas(model: Model, encoded: Encoded) -> list[bool]:
    """Whether each clip of a batch should end in a danda."""
    return model.danda_head.decide(encoded) if model.danda_head else [False] * len(encoded.frames)


def spell(model: Model, pieces: Sequence[int], danda: bool) -> str:
    return punctuate(model.tokenizer.decode(pieces), danda)
