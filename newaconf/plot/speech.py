"""A spectrogram, with its words and their confidences on a tier beneath it."""

import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.lib.stride_tricks import sliding_window_view

from newaconf.audio import Clip, Samples, measure_seconds, stream_audio
from newaconf.formats import Segment, Word, one_line
from newaconf.plot.figure import (
    COLOURS,
    GREY,
    LIGHT_GREY,
    PAGE_INCHES,
    SMALL_SIZE,
    SPEECH_SIZE,
    GivenAxes,
    as_panels,
    figure_of,
    new_axes,
)
from newaconf.plot.fonts import TextStyle, text_styles, text_width
from newaconf.utils.errors import UserError, require

if TYPE_CHECKING:
    from newaconf.decode import Transcript
    from newaconf.inference import OneClip

logger = logging.getLogger(__name__)

# A wideband spectrogram, which shows formants: a Hann window of 8 ms every 2 ms.
_RATE, _WINDOW, _HOP, _FFT_SIZE = 16_000, 128, 32, 256
_PRE_EMPHASIS, _RANGE_DB = 0.97, 50
_MAX_COLUMNS = 8192  # Past this, frames are averaged. So memory does not grow with the length.
_BLOCK = 1 << 17

_MAX_LINES = 8
_MAX_FULLNESS = 0.9  # Of a line with words. In a fuller one, they would stand far from their sounds.
# In inches: the spectrogram of a figure with one line and with several, and the room that the axes take.
_HEIGHT, _WRAPPED_HEIGHT, _BELOW, _BESIDE = 1.4, 0.85, 0.25, 0.5
# In points: the space between words, and how far below the spectrogram each part of the tier is.
_GAP = 6
_GAUGE_TOP, _GAUGE_BOTTOM, _LEADER_END, _BASELINE, _FIGURES, _TIER = 2, 13, 18, 29, 40, 44


@dataclass(frozen=True)
class _Label:
    """A word to be written as near to `time` as its neighbours allow. Its `width` is in points."""

    text: str
    time: float
    confidence: float | None
    style: TextStyle
    width: float


def spectrogram(
    audio: "OneClip",
    transcript: "Transcript | Iterable[Word | Segment] | None" = None,
    *,
    start: float | None = None,
    end: float | None = None,
    sample_rate: int | None = None,
    max_frequency: float = 8000,
    width: float = PAGE_INCHES,
    ax: GivenAxes | None = None,
) -> Figure:
    """Plot a spectrogram, and beneath it each word with its confidence, as a bar and as a number.

    If the words do not fit side by side, the plot continues on further lines, as a score does.

    Args:
        audio: One clip, in any form that `asr.transcribe` takes. Of a file, only the stretch is read.
        transcript: What `asr.transcribe` gave for this audio, or its words or segments.
        start: Where the stretch begins, in seconds from the start of the file, as the words' times are.
        end: Where it ends.
        sample_rate: The rate of an array.
        max_frequency: The top of the plot, in Hz.
        width: In inches.
        ax: The Axes to draw into, or one for each line.
    """
    require(500 <= max_frequency <= _RATE / 2, f"max_frequency must be from 500 to {_RATE // 2} Hz.")
    timed = _timed_parts(transcript)
    blocks, start, end = _open_stretch(audio, sample_rate, start, end)
    timed = [each for each in timed if each.end > start and each.start < end]
    labels = _labels(timed, start, end, most=round(_MAX_LINES * width * 72 / (2 * _GAP)))
    levels = _levels(blocks, round((end - start) * _RATE))

    tier = (_TIER if labels else _LEADER_END) if timed else 0
    if ax is None:
        room = _MAX_FULLNESS * 72 * (width - _BESIDE)
        count = next((n for n in range(1, _MAX_LINES + 1) if _fit(labels, start, end, n, room)), 0)
        if not count:
            labels, tier, count = [], _LEADER_END, 1
        height = (_HEIGHT if count == 1 else _WRAPPED_HEIGHT) + tier / 72 + _BELOW
        lines = new_axes(width, count * height + _BELOW, rows=count)
    else:
        lines = as_panels(ax)
    edges = np.linspace(start, end, len(lines) + 1)
    for axes, limits in zip(lines, pairwise(edges), strict=True):
        _draw_levels(axes, levels, (start, end), limits, max_frequency / 1000)
        axes.set_ylabel("Frequency (kHz)" if len(lines) == 1 else "Freq. (kHz)")
    lines[-1].set_xlabel("Time (s)")

    figure = figure_of(lines[0])
    if timed:
        if layout := figure.get_layout_engine():
            layout.execute(figure)  # The tier is measured in points, so the size of the axes must be known.
        if not _fit(labels, start, end, len(lines), min(_size(axes)[0] for axes in lines)):
            labels, tier = [], _LEADER_END
        for axes in lines:
            _draw_tier(axes, timed, labels, tier)
        if not labels:
            logger.warning(
                "The words do not fit, and are left out. Choose a shorter stretch with start= and end=%s.",
                "" if ax is None else ", or give several Axes",
            )
    return figure


# The sound


def _open_stretch(
    audio: "OneClip", sample_rate: int | None, start: float | None, end: float | None
) -> tuple[Iterable[Samples], float, float]:
    """Return the samples in blocks of [time], with their start and end, which are kept within the audio."""
    from newaconf.inference import as_source, only_input  # They load torch, unlike the other plots.

    source = as_source(only_input(audio, "spectrogram"), _RATE, sample_rate)
    if isinstance(source, Clip):
        first, last = (
            source.offset,
            source.offset + (math.inf if source.duration is None else source.duration),
        )
    else:
        first, last = 0.0, len(source) / _RATE
    start, end = first if start is None else max(start, first), last if end is None else min(end, last)
    require(end - start >= _WINDOW / _RATE, f"There is no audio to plot from {start:g} to {end:g} s.")
    if isinstance(source, Clip):
        clip = replace(source, offset=start, duration=None if math.isinf(end) else end - start)
        return stream_audio(clip, _RATE), start, start + measure_seconds(clip)
    samples = source[round(start * _RATE) : round(end * _RATE)]
    return (samples[each : each + _BLOCK] for each in range(0, len(samples), _BLOCK)), start, end


def _levels(blocks: Iterable[Samples], length: int) -> np.ndarray:
    """Return [frequencies, columns] in dB below the loudest, for `length` samples."""
    frames = max(math.ceil(length / _HOP), 1)
    columns = min(frames, _MAX_COLUMNS)
    power, counts = np.zeros((columns, _FFT_SIZE // 2 + 1)), np.zeros((columns, 1))
    window = np.hanning(_WINDOW + 1)[:-1]
    # With this padding, each frame is centred on its own hop. One more sample goes to the pre-emphasis.
    held, done = np.zeros((_WINDOW - _HOP) // 2 + 1, np.float32), 0
    for block in blocks:
        held = np.concatenate([held, block])
        if len(held) <= _WINDOW:
            continue
        cut = sliding_window_view(held[1:] - _PRE_EMPHASIS * held[:-1], _WINDOW)[::_HOP]  # [frames, window]
        column = np.minimum((done + np.arange(len(cut))) * columns // frames, columns - 1)
        filled, firsts, sizes = np.unique(column, return_index=True, return_counts=True)
        power[filled] += np.add.reduceat(np.abs(np.fft.rfft(cut * window, _FFT_SIZE)) ** 2, firsts)
        counts[filled, 0] += sizes
        held, done = held[len(cut) * _HOP :], done + len(cut)
    power = (power / np.maximum(counts, 1)).T
    # Not the maximum, or one click would bleach the speech. Digital silence stays white.
    loudest = np.quantile(power, 0.999) or power.max() or 1.0
    return (10 * np.log10(np.maximum(power / loudest, 1e-10))).astype(np.float32)


def _draw_levels(
    axes: Axes, levels: np.ndarray, times: tuple[float, float], limits: tuple[float, float], top: float
) -> None:
    """Draw the part of `levels` that lies within `limits`, up to `top` kHz."""
    step = (times[1] - times[0]) / levels.shape[1]
    first = int((limits[0] - times[0]) / step)
    shown = levels[:, first : math.ceil((limits[1] - times[0]) / step)]
    left, half_bin = times[0] + first * step, _RATE / _FFT_SIZE / 2000
    extent = (left, left + shown.shape[1] * step, -half_bin, _RATE / 2000 + half_bin)
    options: dict[str, Any] = {"interpolation": "bilinear", "interpolation_stage": "data", "aspect": "auto"}
    axes.imshow(shown, "Greys", vmin=-_RANGE_DB, vmax=0, origin="lower", extent=extent, **options)
    ticks = MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(0, top)
    axes.set(yticks=[each for each in ticks if each <= top], xlim=limits, ylim=(0, top))
    axes.ticklabel_format(axis="x", useOffset=False, style="plain")
    axes.spines[:].set_visible(True)
    axes.grid(False)


# The words


def _timed_parts(transcript: Any) -> list[Word | Segment]:
    """Return the words, and the segments that have none, as a Whisper's."""
    if error := getattr(transcript, "error", None):
        raise UserError(f"This transcript has no words, because its clip failed: {error}")
    if hasattr(transcript, "segments"):
        transcript = transcript.segments or transcript.words
    parts = [] if transcript is None else list(transcript)
    require(
        all(isinstance(each, Word | Segment) for each in parts),
        "A spectrogram needs timed words. Give what `asr.transcribe` returned for this one clip.",
    )
    return [each for part in parts for each in getattr(part, "words", ()) or [part] if one_line(each.text)]


def _labels(timed: Sequence[Word | Segment], start: float, end: float, most: int) -> list[_Label]:
    """Return the words in order, or none if there are over `most`. A segment's are spread evenly over it."""
    found: list[tuple[float, str, float | None]] = []
    for part in timed:
        if isinstance(part, Word):
            middle = (max(part.start, start) + min(part.end, end)) / 2
            found.append((middle, one_line(part.text), part.confidence))
        else:
            words = one_line(part.text).split()
            middles = np.linspace(part.start, part.end, 2 * len(words) + 1)[1::2]
            found += [(at, text, None) for at, text in zip(middles, words, strict=True) if start <= at < end]
    if len(found) > most:
        return []
    styles = text_styles(["0.00", *(text for _, text, _ in found)])
    least = text_width("0.00", styles["0.00"], SMALL_SIZE)
    return [
        _Label(
            text, at, confidence, styles[text], max(text_width(text, styles[text], SPEECH_SIZE), least) + _GAP
        )
        for at, text, confidence in sorted(found, key=lambda each: each[0])
    ]


def _fit(labels: Sequence[_Label], start: float, end: float, lines: int, room: float) -> bool:
    """Whether the labels fit on lines of equal duration that are `room` points wide."""
    widths = [each.width for each in labels]
    return np.histogram([each.time for each in labels], lines, (start, end), weights=widths)[0].max() <= room


def _spread(wanted: np.ndarray, widths: np.ndarray, room: float) -> np.ndarray:
    """Return the centres nearest to `wanted` at which labels keep their order, and do not overlap."""
    packed = widths.cumsum() - widths / 2
    # Each label's shift from its packed place must not fall from left to right: an isotonic regression.
    groups: list[list[float]] = []
    for shift in wanted - packed:
        groups.append([shift])
        while len(groups) > 1 and np.mean(groups[-2]) > np.mean(groups[-1]):
            groups[-2:] = [groups[-2] + groups[-1]]
    shifts = np.array([np.mean(group) for group in groups for _ in group])
    return packed + shifts.clip(0, room - widths.sum())


def _size(axes: Axes) -> np.ndarray:
    """Return the width and the height in points."""
    return np.array(axes.bbox.size) * 72 / figure_of(axes).dpi


def _draw_tier(axes: Axes, timed: Sequence[Word | Segment], labels: Sequence[_Label], tier: float) -> None:
    """Extend the axes below 0 kHz by `tier` points. Being one Axes, the plot then fits any layout."""
    (left, right), (_, top), (width, height) = axes.get_xlim(), axes.get_ylim(), _size(axes)
    down = -top / max(height - tier, height / 4)  # One point, in kHz.
    axes.set_ylim(tier * down, top)
    axes.yaxis.label.set_y((1 + tier * down / (tier * down - top)) / 2)
    axes.axhline(0, color="black", linewidth=0.6)

    def box(part: Word | Segment, share: float) -> list[tuple[float, float]]:
        low, high = _GAUGE_BOTTOM * down, (_GAUGE_BOTTOM + share * (_GAUGE_TOP - _GAUGE_BOTTOM)) * down
        return [(part.start, low), (part.start, high), (part.end, high), (part.end, low)]

    timed = [each for each in timed if each.end > left and each.start < right]
    scored = [(each, each.confidence) for each in timed if each.confidence is not None]
    edge: dict[str, Any] = {"edgecolor": "white", "linewidth": 0.6 if labels else 0}
    for colour, boxes in (
        (LIGHT_GREY, [box(part, 1) for part, _ in scored]),
        (COLOURS[0], [box(part, confidence) for part, confidence in scored]),
    ):
        axes.add_collection(PolyCollection(boxes, facecolor=colour, **edge), autolim=False)
    if scored:
        place = (0, (_GAUGE_TOP + _GAUGE_BOTTOM) / 2 * down), (-3, -2), axes.get_yaxis_transform()
        axes.annotate("Conf.", *place, "offset points", ha="right", va="center", size=SMALL_SIZE, color=GREY)
    if not labels:
        return

    bounds = sorted({time for each in timed for time in (each.start, each.end)})
    lines = [[(time, 0), (time, top)] for time in bounds]
    axes.add_collection(LineCollection(lines, color=COLOURS[0], linewidth=0.5, linestyle=":"), autolim=False)
    labels = [each for each in labels if left <= each.time < right]
    scale = width / (right - left)  # Points in a second.
    wanted = (np.array([each.time for each in labels]) - left) * scale
    centres = left + _spread(wanted, np.array([each.width for each in labels]), width) / scale
    leaders = []
    for label, x in zip(labels, centres, strict=True):
        axes.text(x, _BASELINE * down, label.text, ha="center", size=SPEECH_SIZE, **label.style)
        if label.confidence is not None:
            axes.text(x, _FIGURES * down, f"{label.confidence:.2f}", ha="center", size=SMALL_SIZE, color=GREY)
            leaders.append([(label.time, _GAUGE_BOTTOM * down), (x, _LEADER_END * down)])
    axes.add_collection(LineCollection(leaders, color=GREY, linewidth=0.5), autolim=False)
