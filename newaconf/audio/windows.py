"""A recording of any length as stretches that a model can take, read in blocks so that memory stays flat."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import soxr

from newaconf.audio import levels
from newaconf.audio.pauses import Span, speech_spans
from newaconf.audio.read import Clip, Samples, stream_audio

_BLOCK_SAMPLES = 1 << 18


class Window(NamedTuple):
    """A model hears from `start` to `end`, in order to write what is said from `first` to `last`.

    All are seconds. Where speech runs on without a pause, one window's `last` is the next one's `first`.
    """

    start: float
    first: float
    last: float
    end: float


def plan_windows(
    source: Clip | Samples, sample_rate: int, max_seconds: float, context: float
) -> list[Window]:
    """The speech in a clip, or in samples [time]. Windows that meet hear `context` seconds of each other."""
    spans = speech_spans(_blocks(source, sample_rate, levels.SAMPLE_RATE), max_seconds)
    times = [(start / levels.FRAME_RATE, stop / levels.FRAME_RATE) for start, stop in spans]
    ending_at, starting_at = {last: first for first, last in times}, dict(times)
    return [
        Window(
            max(first - context, ending_at.get(first, first)),
            first,
            last,
            min(last + context, starting_at.get(last, last)),
        )
        for first, last in times
    ]


def read_windows(source: Clip | Samples, sample_rate: int, windows: Iterable[Window]) -> Iterator[Samples]:
    spans = [(round(window.start * sample_rate), round(window.end * sample_rate)) for window in windows]
    return excerpts(_blocks(source, sample_rate, sample_rate), spans)


def excerpts(blocks: Iterable[Samples], spans: Iterable[Span]) -> Iterator[Samples]:
    """The samples of each span, in one pass over `blocks`. Spans are in order of their starts."""
    remaining, held, first = iter(blocks), np.zeros(0, np.float32), 0
    for start, stop in spans:
        parts, end = [held], first + len(held)
        while end < stop and (block := next(remaining, None)) is not None:
            if end <= start:
                parts, first = [], end
            parts.append(block)
            end += len(block)
        held, first = np.concatenate(parts)[start - first :], start
        yield held[: stop - start].copy()


def _blocks(source: Clip | Samples, rate: int, wanted_rate: int) -> Iterable[Samples]:
    if isinstance(source, Clip):
        return stream_audio(source, wanted_rate)
    samples = source if rate == wanted_rate else soxr.resample(source, rate, wanted_rate)
    return np.split(samples, range(_BLOCK_SAMPLES, len(samples), _BLOCK_SAMPLES))
