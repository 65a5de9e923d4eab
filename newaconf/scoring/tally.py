"""One error rate, utterance by utterance, which is what intervals and paired tests need."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Self

import jiwer
import numpy as np

from newaconf.scoring.rates import FORMS, Errors
from newaconf.scoring.significance import bootstrap_interval

METRICS = {
    "pi_wer": (FORMS["pi"], jiwer.process_words),
    "pi_cer": (FORMS["pi"], jiwer.process_characters),
    "wer": (FORMS["raw"], jiwer.process_words),
    "cer": (FORMS["raw"], jiwer.process_characters),
}


@dataclass(frozen=True)
class Tally:
    """The errors and the reference length of each utterance."""

    errors: np.ndarray
    lengths: np.ndarray

    @classmethod
    def counted(cls, metric: str, references: Sequence[str], hypotheses: Sequence[str]) -> Self:
        rewrite, align = METRICS[metric]
        counts = [
            Errors.counted(align(rewrite(said), rewrite(heard)))
            for said, heard in zip(references, hypotheses, strict=True)
        ]
        return cls(np.array([each.total for each in counts]), np.array([each.length for each in counts]))

    @property
    def ratio(self) -> Fraction:
        return Fraction(int(self.errors.sum()), max(int(self.lengths.sum()), 1))

    def as_dict(self) -> dict[str, Any]:
        return {
            "percent": round(100 * float(self.ratio), 4),
            "interval": [round(end, 4) for end in bootstrap_interval(self.errors, self.lengths)],
            "errors": int(self.errors.sum()),
            "length": int(self.lengths.sum()),
        }
