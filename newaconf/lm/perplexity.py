"""How well an n-gram model predicts held-out text, in the terms of KenLM's `query`."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from newaconf.lm.ngrams import END_ID, SPECIAL_UNITS, UNKNOWN_ID, NGrams, Order
from newaconf.lm.tables import build_tables


@dataclass(frozen=True)
class Perplexity:
    """Both perplexities count each sentence's end as a unit. `units` and `unseen` do not."""

    with_unseen: float
    without_unseen: float
    units: int
    unseen: int


def measure_perplexity(ngrams: NGrams, sentences: Sequence[Sequence[str]]) -> Perplexity:
    ids = {unit: index for index, unit in enumerate(ngrams.vocabulary) if unit not in SPECIAL_UNITS}
    numbered = [[ids.get(unit, UNKNOWN_ID) for unit in sentence] for sentence in sentences]
    predicted = torch.tensor([unit for sentence in numbered for unit in (*sentence, END_ID)])
    tables = build_tables(_made_of(ngrams, predicted.tolist()))
    log_probs = torch.cat(tables.score_sentences(numbered)).double()
    seen = predicted != UNKNOWN_ID
    return Perplexity(
        with_unseen=float(torch.exp(-log_probs.mean())),
        without_unseen=float(torch.exp(-log_probs[seen].mean())),
        units=len(predicted) - len(sentences),
        unseen=int((~seen).sum()),
    )


def _made_of(ngrams: NGrams, units: Sequence[int]) -> NGrams:
    """The part of the model that a text of these units can reach, whose tables are much smaller."""
    is_used = np.zeros(len(ngrams.vocabulary), bool)
    is_used[[*range(len(SPECIAL_UNITS)), *units]] = True
    orders = [ngrams.orders[0]]
    for level in ngrams.orders[1:]:
        kept = is_used[level.ids].all(axis=1)
        orders.append(Order(level.ids[kept], level.log_probs[kept], level.backoffs[kept]))
    return NGrams(ngrams.vocabulary, orders)
