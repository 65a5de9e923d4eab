"""Cutting a recording of any length at its pauses, from the output of the VAD.

Speech frames are grouped into phrases, and a phrase that is too long is cut at its quietest places.
Recordings are read in blocks, so memory stays flat. Times are in VAD frames, unless named as seconds.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from newaconf.audio.read import Clip, Samples, resample, stream_audio
from newaconf.audio.vad import FRAME_SECONDS, SAMPLE_RATE, VoiceActivity, detect_speech, measure_levels
from newaconf.utils.errors import UserError
from newaconf.utils.progress import track

_BLOCK_SAMPLES = 1 << 18

# Probabilities of speech. Doubtful frames count if there is enough that is likely or sure around them.
_DOUBTFUL, _LIKELY, _SURE = 0.25, 0.5, 0.8
_ENOUGH_LIKELY, _ENOUGH_SURE = 30, 3
_BLIP = 2.0  # A run of frames whose probabilities add up to less is not a syllable.
_LEAD, _TAIL = 6, 3  # Margins. The VAD reports both the start and the end of speech late.
_PAUSE = 6  # A shorter silence may be the closure of a consonant.
# A phrase shorter than this is joined to its neighbour, across any pause but a long one.
_SHORT_PHRASE, _LONG_PAUSE = 62, 47
# A model normalises its features over its whole input, and so misses a voice beside a much louder one.
# One speaker's phrases differ too. So the shorter the pause, or the quiet phrase, the more dB it takes.
_ACROSS_PAUSE_DB, _SENTENCE_DB, _WORD_DB = 10.0, 16.0, 20.0
_WORD, _SENTENCE = 6, 78  # The sure frames that make a phrase at least a word, or a sentence.
_STEP_REACH = 30  # A step in level is measured over this many frames on each side.
_SYLLABLE = 9  # The median level over so many frames is that of a voice, and never that of a knock.
# The longest pause inside one utterance, and the longest silence on either side of it.
_UTTERANCE_PAUSE_SECONDS, _UTTERANCE_MARGIN_SECONDS = 2.5, 5.0
# A pause of this length between two phrases that are not short separates sentences.
_SENTENCE_PAUSE_SECONDS = 0.3
_PAUSE_SHAPE = np.hanning(13)


class Window(NamedTuple):
    """The model is given the audio from `start` to `end`, to transcribe the part from `first` to `last`.

    All are seconds. Where speech runs on without a pause, one window's `last` is the next one's `first`.
    """

    start: float
    first: float
    last: float
    end: float


def find_speech(source: Clip | Samples, sample_rate: int) -> VoiceActivity:
    """Run the VAD over a clip, or over samples [time] at `sample_rate`."""
    blocks = _blocks(source, sample_rate, SAMPLE_RATE)
    if isinstance(source, Clip):
        blocks = track(blocks, "Finding speech", size=lambda block: len(block) / SAMPLE_RATE)
    return detect_speech(blocks)


def find_levels(source: Clip | Samples) -> NDArray[np.float32]:
    """Run `measure_levels` over a clip, or over samples [time] at the VAD's rate."""
    return measure_levels(_blocks(source, SAMPLE_RATE, SAMPLE_RATE))


def plan_windows(activity: VoiceActivity, max_seconds: float, context: float) -> list[Window]:
    """A window for each phrase. Where a long phrase is cut, its windows overlap by `context` seconds."""
    windows = []
    for cuts in phrase_cuts(activity, max_seconds):
        for index, (first, last) in enumerate(pairwise(cuts)):
            earliest, latest = cuts[max(index - 1, 0)], cuts[min(index + 2, len(cuts) - 1)]
            windows.append(Window(max(first - context, earliest), first, last, min(last + context, latest)))
    return windows


def read_windows(source: Clip | Samples, sample_rate: int, windows: Iterable[Window]) -> Iterator[Samples]:
    spans = [(round(window.start * sample_rate), round(window.end * sample_rate)) for window in windows]
    return excerpts(_blocks(source, sample_rate, sample_rate), spans)


def cut_at_pauses(recording: Clip, max_seconds: float) -> list[Clip]:
    """The speech in `recording`, in order, as clips that do not overlap.

    A recording that cannot be read raises `AudioError`.
    """
    if not 1 <= max_seconds < math.inf:
        raise UserError(f"The longest segment must be 1 s or more, not {max_seconds:g} s.")
    activity = find_speech(recording, SAMPLE_RATE)
    return [
        Clip(recording.path, round(recording.offset + start, 6), round(stop - start, 6), recording.channel)
        for cuts in phrase_cuts(activity, max_seconds)
        for start, stop in pairwise(cuts)
    ]


def is_one_utterance(activity: VoiceActivity) -> bool:
    """Whether there is speech, with no long silence and with no voice masked by a louder one."""
    phrases = _phrases(activity, len(activity.speech))
    if not phrases:
        return False
    edges = [0, *(edge for each in phrases for edge in (each.start, each.stop)), len(activity.speech)]
    loudest = max(phrases, key=lambda each: each.sustained)
    before, *pauses, after = np.diff(edges)[::2] * FRAME_SECONDS
    return bool(
        max(before, after) < _UTTERANCE_MARGIN_SECONDS
        and max(pauses, default=0) < _UTTERANCE_PAUSE_SECONDS
        and not any(map(loudest.masks, phrases))
    )


def has_several_sentences(activity: VoiceActivity) -> bool:
    """Whether a clear pause separates two phrases that are each long enough to be a sentence."""
    sentences = [each for each in _phrases(activity, len(activity.speech)) if len(each) >= _SHORT_PHRASE]
    pauses = (after.start - before.stop for before, after in pairwise(sentences))
    return max(pauses, default=0) * FRAME_SECONDS >= _SENTENCE_PAUSE_SECONDS


def phrase_cuts(activity: VoiceActivity, max_seconds: float) -> list[list[float]]:
    """For each phrase, the seconds of its start, of any cuts that `max_seconds` forces, and of its end."""
    longest = int(max_seconds / FRAME_SECONDS)
    phrases = _phrases(activity, longest - _LEAD - _TAIL)
    # Two phrases share the pause between them in proportion to their margins.
    middles = [
        (_LEAD * one.stop + _TAIL * other.start) // (_LEAD + _TAIL) for one, other in pairwise(phrases)
    ]
    bounds = pairwise([0, *middles, len(activity.speech)])
    cuts = []
    for phrase, (earliest, latest) in zip(phrases, bounds, strict=False):
        start, stop = max(phrase.start - _LEAD, earliest), min(phrase.stop + _TAIL, latest)
        frames = _forced_cuts(start, stop, activity, longest)
        cuts.append([min(round(frame * FRAME_SECONDS, 3), activity.seconds) for frame in frames])
    return cuts


def speech_frames(activity: VoiceActivity) -> NDArray[np.bool_]:
    """Which frames are speech, [frames]. Music and animals fool the VAD too, but only for a moment."""
    speech, found = activity.speech, np.zeros(len(activity.speech), bool)
    doubtful = np.flatnonzero(speech > _DOUBTFUL)
    for burst in np.split(doubtful, np.flatnonzero(np.diff(doubtful) > _LONG_PAUSE) + 1):
        likely, sure = (np.count_nonzero(speech[burst] > least) for least in (_LIKELY, _SURE))
        found[burst] = likely >= _ENOUGH_LIKELY or sure >= _ENOUGH_SURE
    for start, stop in runs(found).tolist():
        found[start:stop] = speech[start:stop].sum() >= _BLIP
    return found


def runs(chosen: NDArray[np.bool_]) -> NDArray[np.int64]:
    """Where each run of chosen frames starts and stops: [runs, 2]."""
    return np.flatnonzero(np.diff(chosen, prepend=False, append=False)).reshape(-1, 2)


@dataclass(frozen=True, slots=True)
class _Phrase:
    """Speech from frame `start` to `stop`, of which `sure` frames are surely speech.

    `peak` is its highest level in dB, and `sustained` the highest level that lasts for a syllable.
    """

    start: int
    stop: int
    peak: float
    sustained: float
    sure: int

    def __len__(self) -> int:
        return self.stop - self.start

    def masks(self, other: "_Phrase", *, across_pause: bool = False) -> bool:
        """Whether this phrase is so much louder that a model given both would miss `other`."""
        decibels = _ACROSS_PAUSE_DB if across_pause else _SENTENCE_DB if other.sure >= _SENTENCE else _WORD_DB
        return other.sure >= _WORD and self.sustained - other.peak >= decibels


def _phrases(activity: VoiceActivity, longest: int) -> list[_Phrase]:
    """Runs of speech, joined across the shortest pauses first."""
    speech = activity.speech
    pieces = list(_unbroken_phrases(activity)) if len(speech) else []
    starting_at, ending_at = {each.start: each for each in pieces}, {each.stop: each for each in pieces}
    pauses = [(before.stop, after.start) for before, after in pairwise(pieces)]
    for stop, start in sorted(pauses, key=lambda pause: pause[1] - pause[0]):
        before, after = ending_at[stop], starting_at[start]
        if _belong_together(before, after, longest):
            levels = max(before.peak, after.peak), max(before.sustained, after.sustained)
            joined = _Phrase(before.start, after.stop, *levels, before.sure + after.sure)
            starting_at[joined.start] = ending_at[joined.stop] = joined
            del starting_at[start]
    return [each for each in starting_at.values() if speech[each.start : each.stop].max() > _LIKELY]


def _unbroken_phrases(activity: VoiceActivity) -> Iterator[_Phrase]:
    """Each run of speech frames, divided where its level steps up or down."""
    level = activity.level
    sustained = np.median(sliding_window_view(np.pad(level, _SYLLABLE // 2, "edge"), _SYLLABLE), 1)
    for first, last in runs(speech_frames(activity)).tolist():
        steps = [first + step for step in _level_steps(level[first:last], sustained[first:last])]
        for start, stop in pairwise([first, *steps, last]):
            sure = int((activity.speech[start:stop] > _SURE).sum())
            yield _Phrase(start, stop, level[start:stop].max(), sustained[start:stop].max(), sure)


def _belong_together(before: _Phrase, after: _Phrase, longest: int) -> bool:
    pause = after.start - before.stop
    quieter, louder = sorted((before, after), key=lambda each: each.sustained)
    if louder.masks(quieter, across_pause=pause >= _PAUSE):
        return False
    is_short = min(len(before), len(after)) < _SHORT_PHRASE
    return pause < _PAUSE or (is_short and pause < _LONG_PAUSE and after.stop - before.start <= longest)


def _level_steps(level: NDArray[np.float32], sustained: NDArray[np.float32]) -> list[int]:
    """Where, with no pause, a much louder or quieter voice takes over."""
    if len(level) <= 2 * _STEP_REACH:
        return []
    peaks, loud = (sliding_window_view(each, _STEP_REACH).max(1) for each in (level, sustained))
    falls = runs(loud[:-_STEP_REACH] - peaks[_STEP_REACH:] >= _WORD_DB)
    rises = runs(loud[_STEP_REACH:] - peaks[:-_STEP_REACH] >= _WORD_DB)
    # The loud voice ends just before the quiet stretch begins, or begins as it ends.
    return (np.union1d(falls[:, 0], rises[:, 1] - 1) + _STEP_REACH).tolist()


def _forced_cuts(first: int, stop: int, activity: VoiceActivity, longest: int) -> Iterator[int]:
    """Cut at the quietest place within reach, again and again, leaving no scrap on either side."""
    start, shortest = first, min(_SHORT_PHRASE, longest // 3)
    # Over a wide window, a real pause is quieter than the closure of a stop consonant.
    loudness = np.convolve(activity.level[first:stop], _PAUSE_SHAPE, "same")
    while stop - start > longest:
        yield start
        earliest, latest = start + shortest, min(start + longest, stop - shortest)
        start = earliest + int(loudness[earliest - first : latest - first + 1].argmin())
    yield from (start, stop)


def excerpts(blocks: Iterable[Samples], spans: Iterable[tuple[int, int]]) -> Iterator[Samples]:
    """The samples of each span, in one pass over `blocks`. Spans are in order of their starts."""
    remaining, buffer, first = iter(blocks), np.zeros(0, np.float32), 0
    for start, stop in spans:
        parts, end = [buffer], first + len(buffer)
        while end < stop and (block := next(remaining, None)) is not None:
            if end <= start:
                parts, first = [], end
            parts.append(block)
            end += len(block)
        buffer, first = np.concatenate(parts)[start - first :], start
        yield buffer[: stop - start].copy()


def _blocks(source: Clip | Samples, rate: int, wanted_rate: int) -> Iterable[Samples]:
    if isinstance(source, Clip):
        return stream_audio(source, wanted_rate)
    samples = resample(source, rate, wanted_rate)
    return np.split(samples, range(_BLOCK_SAMPLES, len(samples), _BLOCK_SAMPLES))
