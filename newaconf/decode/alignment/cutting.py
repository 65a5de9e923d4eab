"""Choosing where to cut a sentence that is too long for one clip."""

import math
from collections.abc import Sequence

from newaconf.decode.alignment.edges import Gap

# A pause of this many seconds is worth a cut even where none is needed: a fault then spoils less.
_PHRASE_PAUSE = 0.5
_SCRAP_SECONDS = 2.0
_NO_PAUSE_COST, _PHRASE_COST, _OTHER_SOUND_COST, _SCRAP_COST = 4.0, -0.5, -2.0, 1.0


def span_seconds(before: Gap, after: Gap) -> float:
    return after.opening.clip_end - before.closing.clip_start


def choose_cuts(gaps: Sequence[Gap], max_seconds: float) -> list[int]:
    """Indices into the `gaps` around a sentence's words, the first and the last among them.

    Only a single word is ever left longer than `max_seconds`.
    """
    if span_seconds(gaps[0], gaps[-1]) <= max_seconds:
        return [0, len(gaps) - 1]
    totals, previous = [0.0], [0]
    for stop in range(1, len(gaps)):
        best = math.inf, stop - 1
        for start in reversed(range(stop)):
            seconds = span_seconds(gaps[start], gaps[stop])
            if seconds > max_seconds and start < stop - 1:
                break
            best = min(best, (totals[start] + _SCRAP_COST * (seconds < _SCRAP_SECONDS), start))
        totals.append(best[0] + _cut_cost(gaps[stop]))
        previous.append(best[1])
    cuts = [len(gaps) - 1]
    while cuts[-1]:
        cuts.append(previous[cuts[-1]])
    return cuts[::-1]


def _cut_cost(gap: Gap) -> float:
    if gap.opening != gap.closing:
        return _OTHER_SOUND_COST
    shortfall = 1 - gap.opening.seconds / _PHRASE_PAUSE
    return _NO_PAUSE_COST * shortfall**2 if shortfall > 0 else _PHRASE_COST
