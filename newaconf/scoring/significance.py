"""How far an error rate, or the gap between two, could be owed to the choice of test utterances."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from newaconf.scoring.rates import FORMS, EditCounts

CONFIDENCE = 0.95
RESAMPLES = 10_000
SEED = 0

# For each metric, how the texts are rewritten and how their edits are then counted.
METRICS: dict[str, tuple[Callable[[str], str], Callable[[str, str], EditCounts]]] = {
    "pi_wer": (FORMS["pi"], EditCounts.of_words),
    "pi_cer": (FORMS["pi"], EditCounts.of_characters),
    "wer": (FORMS["raw"], EditCounts.of_words),
    "cer": (FORMS["raw"], EditCounts.of_characters),
}

_COUNTS_IN_MEMORY = 1 << 20


@dataclass(frozen=True)
class UtteranceErrors:
    """One error rate before it is pooled: the errors and the reference length of each utterance."""

    errors: np.ndarray  # [utterances]
    lengths: np.ndarray  # [utterances]

    @classmethod
    def count(cls, metric: str, references: Sequence[str], hypotheses: Sequence[str]) -> Self:
        """Count the errors of one of `METRICS`."""
        rewrite, count_edits = METRICS[metric]
        edits = [
            count_edits(rewrite(reference), rewrite(hypothesis))
            for reference, hypothesis in zip(references, hypotheses, strict=True)
        ]
        return cls(np.array([each.total for each in edits]), np.array([each.length for each in edits]))

    @property
    def ratio(self) -> Fraction:
        """The pooled rate as an exact fraction, so that rounding never makes or breaks a tie."""
        return Fraction(int(self.errors.sum()), max(int(self.lengths.sum()), 1))


def bootstrap_interval(errors: ArrayLike, lengths: ArrayLike) -> tuple[float, float]:
    """Return the percentile interval of a pooled rate, in percent, from each utterance's errors and length.

    Given the differences between two systems' errors, this is the paired interval of their gap.
    """
    # Utterances with the same counts are interchangeable, so a resample is just how many it has of each kind.
    kinds, sizes = np.unique(np.column_stack([errors, lengths]), axis=0, return_counts=True)
    random = np.random.default_rng(SEED)
    step = max(1, _COUNTS_IN_MEMORY // len(kinds))
    rates = []
    for done in range(0, RESAMPLES, step):
        drawn = random.multinomial(sizes.sum(), sizes / sizes.sum(), min(step, RESAMPLES - done))
        total_errors, total_length = (drawn @ kinds).T
        rates.append(100 * total_errors / np.maximum(total_length, 1))
    low, high = np.quantile(np.concatenate(rates), [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    return float(low), float(high)


def paired_p_value(differences: ArrayLike) -> float:
    """Run a two-sided randomisation test on the difference between two systems' errors in each utterance.

    The p-value is the chance of a gap at least this wide if a coin decided which system wrote which
    hypothesis.
    """
    random = np.random.default_rng(SEED)
    gaps = np.zeros(RESAMPLES, np.int64)
    # Differences of the same size are interchangeable, so one draw says how many of them are positive.
    for size, count in zip(*np.unique(np.abs(differences), return_counts=True), strict=True):
        gaps += size * (2 * random.binomial(count, 0.5, RESAMPLES) - count)
    as_wide = np.count_nonzero(np.abs(gaps) >= abs(np.sum(differences)))
    return (int(as_wide) + 1) / (RESAMPLES + 1)  # What was observed is one of the outcomes, so p is never 0.


def holm_adjusted(p_values: Sequence[float]) -> list[float]:
    """Return the p-values, raised by Holm's method so that a threshold holds for all the tests together."""
    adjusted = [0.0] * len(p_values)
    highest = 0.0
    for passed, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        highest = max(highest, (len(p_values) - passed) * p_values[index])
        adjusted[index] = min(highest, 1.0)
    return adjusted
