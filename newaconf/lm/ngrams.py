"""A back-off n-gram model in memory, as an ARPA file lists it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

# Every vocabulary begins with these, in this order.
SPECIAL_UNITS = ("<unk>", "<s>", "</s>")
UNKNOWN_ID, START_ID, END_ID = range(3)


@dataclass(frozen=True)
class Order:
    """The n-grams of one length, in any order. Scores are log10, and a missing back-off is zero."""

    ids: NDArray[np.int32]  # [count, n], indices into the vocabulary, oldest first
    log_probs: NDArray[np.float32]  # [count]
    backoffs: NDArray[np.float32]  # [count]


@dataclass(frozen=True)
class NGrams:
    """`orders[0]` has a unigram for each unit of `vocabulary`, in the vocabulary's order."""

    vocabulary: Sequence[str]
    orders: Sequence[Order]
