"""How far an error rate, or the gap between two, could be owed to the choice of test utterances."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

CONFIDENCE = 0.95
RESAMPLES = 10_000
SEED = 0

_COUNTS_IN_MEMORY = 1 << 20


def bootstrap_interval(errors: ArrayLike, lengths: ArrayLike) -> tuple[float, float]:
    """The percentile interval of a pooled rate, in percent, from the errors and length of each utterance.

    Given the differences between two systems' errors, it is the paired interval of their gap.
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
    """A two-sided randomisation test on the difference between two systems' errors in each utterance.

    It is the chance of a gap at least this wide if a coin decided which system wrote which transcript.
    """
    random = np.random.default_rng(SEED)
    gaps = np.zeros(RESAMPLES, np.int64)
    for size, count in zip(*np.unique(np.abs(differences), return_counts=True), strict=True):
        gaps += size * (2 * random.binomial(count, 0.5, RESAMPLES) - count)
    as_wide = np.count_nonzero(np.abs(gaps) >= abs(np.sum(differences)))
    return (int(as_wide) + 1) / (RESAMPLES + 1)  # What was observed is one of the outcomes, so p is never 0.


def holm_adjusted(p_values: Sequence[float]) -> list[float]:
    """The p-values, raised by Holm's method so that a threshold holds for all of the tests together."""
    adjusted = [0.0] * len(p_values)
    highest = 0.0
    for passed, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        highest = max(highest, (len(p_values) - passed) * p_values[index])
        adjusted[index] = min(highest, 1.0)
    return adjusted
