"""Where the sound of a word ends, and that of the next begins. Times are in seconds.

A CTC head marks a piece up to a few tenths of a second from its sound, so its frames only say which
pause lies between two words. The edges come from the loudness.
"""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from newaconf.audio.levels import FRAME_RATE, Decibels, around

Seconds = NDArray[np.float64]
Mask = NDArray[np.bool_]

# A shorter silence may be the closure of a consonant.
_CLEAR_PAUSE = 0.2

_AUDIBLE_DB = 4.0  # Above the noise floor.
# In a quiet room, echo and breath fill the pauses. So the bar rises to this share of the nearby peak.
_PEAK_SHARE, _PEAK_REACH = 0.25, 150
_MARGIN = 0.25
_LAG = 0.05  # Pieces come late more often than early.
_REACH = 1.0  # How far a word's sound may run on beyond its pieces.


@dataclass(frozen=True, slots=True)
class Pause:
    """A silence, or with no length, just a place to cut."""

    start: float
    stop: float

    @property
    def seconds(self) -> float:
        return self.stop - self.start

    @property
    def is_clear(self) -> bool:
        return self.seconds >= _CLEAR_PAUSE

    @property
    def centre(self) -> float:
        return (self.start + self.stop) / 2

    @property
    def clip_end(self) -> float:
        return min(self.start + _MARGIN, self.centre)

    @property
    def clip_start(self) -> float:
        return max(self.stop - _MARGIN, self.centre)


@dataclass(frozen=True, slots=True)
class Gap:
    """The pause that ends one word, and the one that begins the next.

    They are the same, unless a sound lies between them that belongs to neither word.
    """

    opening: Pause
    closing: Pause


class Pauses:
    """The silences of a recording, from the `heights` of its frames above the noise."""

    def __init__(self, heights: Decibels) -> None:
        self._heights = heights
        bar = np.maximum(_PEAK_SHARE * around(heights, 2 * _PEAK_REACH + 1).max(1), _AUDIBLE_DB)
        changes = np.flatnonzero(np.diff(heights <= bar, prepend=False, append=False)) / FRAME_RATE
        self._pauses = [Pause(*span) for span in changes.reshape(-1, 2).tolist()]
        self._divides = np.array([min(each.centre + _LAG, each.stop) for each in self._pauses])
        clear = [(each.start, each.stop) for each in self._pauses if each.is_clear]
        self._clear_starts, self._clear_stops = np.array([(-math.inf, -math.inf), *clear]).T

    def between(self, start: float, stop: float) -> list[Pause]:
        """The pauses that lie between pieces emitted at these times."""
        return self._pauses[slice(*np.searchsorted(self._divides, (start, stop)))]

    def near(self, times: Seconds, reach: float = 0.0) -> Mask:
        """Which of `times` lie in a clear pause, or within `reach` of one."""
        return times - reach < self._clear_stops[self._latest_clear(times + reach)]

    def gaps(self, firsts: Seconds, lasts: Seconds, ends_sentence: Mask) -> list[Gap]:
        """The gap before each word, and after the last, from the times of their first and last pieces."""
        middles = (firsts + lasts) / 2
        # A short word may be emitted anywhere in the pause beside it. Its place in the sentence tells the side.
        pause = self._latest_clear(firsts)
        silent = lasts < self._clear_stops[pause]
        starts_sentence = np.roll(ends_sentence, 1)
        before, after = silent & ends_sentence, silent & starts_sentence & ~ends_sentence
        latest = np.minimum.accumulate(np.where(before, self._clear_starts[pause], math.inf)[::-1])[::-1]
        earliest = np.maximum.accumulate(np.where(after, self._clear_stops[pause], -math.inf))
        firsts, middles, lasts = np.clip([firsts, middles, lasts], earliest, latest).tolist()

        sides = zip([-math.inf, *lasts], [*firsts, math.inf], strict=True)
        spans = pairwise([-math.inf, *middles, math.inf])
        return [self._gap(self.between(*span), *side) for span, side in zip(spans, sides, strict=True)]

    def _latest_clear(self, times: Seconds) -> NDArray[np.int64]:
        return np.searchsorted(self._clear_starts, times, "right") - 1

    def _gap(self, pauses: list[Pause], left: float, right: float) -> Gap:
        """`pauses` lie between the middles of two words, and no piece lies from `left` to `right`."""
        clear = [each for each in pauses if each.is_clear and each.stop > left and each.start < right]
        if right - left <= 2 * _REACH:
            longest = max(pauses, key=lambda each: each.seconds) if pauses else self._quietest(left, right)
            return Gap(clear[0], clear[-1]) if clear else Gap(longest, longest)
        # With no pause in reach, the clip takes in some of what it runs into, and its score shows that.
        opening = clear[0] if clear and clear[0].start < left + _REACH else self._cut_at(left + _REACH)
        closing = clear[-1] if clear and clear[-1].stop > right - _REACH else self._cut_at(right - _REACH)
        return Gap(opening, closing)

    def _quietest(self, start: float, stop: float) -> Pause:
        first = min(math.ceil(start * FRAME_RATE), len(self._heights) - 1)
        heights = self._heights[first : max(int(stop * FRAME_RATE), first + 1)]
        return self._cut_at((first + int(heights.argmin())) / FRAME_RATE)

    def _cut_at(self, time: float) -> Pause:
        time = min(max(time, 0), len(self._heights) / FRAME_RATE)
        return Pause(time, time)
