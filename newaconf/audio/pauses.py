"""Cutting a recording of any length at its pauses. Times here are in frames, unless named as seconds."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from newaconf.audio.levels import FRAME_RATE, SAMPLE_RATE, Decibels, above_noise, around, frame_levels
from newaconf.audio.read import Clip, Samples, stream_audio
from newaconf.errors import UserError
from newaconf.progress import track

Span = tuple[int, int]

_AUDIBLE_DB = 4.0  # Above the noise floor.
# In a quiet room, echo and breath fill the pauses. So the bar rises to this share of the nearby peak.
_PEAK_SHARE, _PEAK_REACH = 0.25, 150
_CLEAR_DB = 4.0  # Above that bar.
_CLICK = 10
_MARGIN = 25
_PAUSE = 2 * _MARGIN  # So margins never overlap.
# A phrase shorter than this is joined to its neighbour, across any pause but a long one.
_SHORT_PHRASE, _LONG_PAUSE = 200, 150
_PAUSE_SHAPE = np.hanning(41)


def cut_at_pauses(recording: Clip, max_seconds: float) -> list[Clip]:
    """The speech in `recording`, in order, as clips that do not overlap.

    Silence and steady noise give none. A recording that cannot be read raises `AudioError`.
    """
    if not 1 <= max_seconds < math.inf:
        raise UserError(f"The longest segment must be 1 s or more, not {max_seconds:g} s.")
    return [
        Clip(
            recording.path,
            round(recording.offset + start / FRAME_RATE, 6),
            (stop - start) / FRAME_RATE,
            recording.channel,
        )
        for start, stop in speech_spans(stream_audio(recording, SAMPLE_RATE), max_seconds)
    ]


def speech_spans(blocks: Iterable[Samples], max_seconds: float) -> list[Span]:
    """Where the speech is in a recording, given as `blocks` at `SAMPLE_RATE`."""
    levels = frame_levels(track(blocks, "Finding pauses"))
    if not len(levels):
        return []
    heights, longest = above_noise(levels), int(max_seconds * FRAME_RATE)
    phrases = [
        (max(start - _MARGIN, 0), min(stop + _MARGIN, len(levels))) for start, stop in _phrases(heights)
    ]
    return [part for span in _join_short(phrases, longest) for part in _split_long(span, heights, longest)]


def audible_bar(heights: Decibels) -> Decibels:
    """How far above the noise each frame must rise to be part of a sound."""
    return np.maximum(_PEAK_SHARE * around(heights, 2 * _PEAK_REACH + 1).max(1), _AUDIBLE_DB)


def _phrases(heights: Decibels) -> list[Span]:
    """The stretches between pauses that are clear of the noise for longer than a click."""
    bar = audible_bar(heights)
    audible, clear = heights > bar, heights > bar + _CLEAR_DB
    # Noise crosses the bar too. A run of audible frames counts, whole, only if it is clear somewhere.
    runs = np.cumsum(~audible)
    sounding = np.flatnonzero(audible & np.isin(runs, runs[clear]))
    return [
        (int(frames[0]), int(frames[-1]) + 1)
        for frames in np.split(sounding, np.flatnonzero(np.diff(sounding) > _PAUSE) + 1)
        if np.count_nonzero(clear[frames]) > _CLICK
    ]


def _join_short(phrases: list[Span], longest: int) -> list[Span]:
    joined = phrases[:1]
    for start, stop in phrases[1:]:
        last_start, last_stop = joined[-1]
        is_short = min(last_stop - last_start, stop - start) < _SHORT_PHRASE
        if is_short and start - last_stop + 2 * _MARGIN < _LONG_PAUSE and stop - last_start <= longest:
            joined[-1] = last_start, stop
        else:
            joined.append((start, stop))
    return joined


def _split_long(span: Span, heights: Decibels, longest: int) -> Iterator[Span]:
    """Cut at the quietest place within reach, again and again, leaving no scrap on either side."""
    first, stop = span
    start, shortest = first, min(_SHORT_PHRASE, longest // 3)
    # Over a wide window, a real pause is quieter than the closure of a stop consonant.
    loudness = np.convolve(heights[first:stop], _PAUSE_SHAPE, "same")
    while stop - start > longest:
        earliest, latest = start + shortest, min(start + longest, stop - shortest)
        cut = earliest + int(loudness[earliest - first : latest - first + 1].argmin())
        yield start, cut
        start = cut
    yield start, stop
