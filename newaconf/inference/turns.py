"""Segments of speech that each lie within one speaker's turn."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np

from newaconf.audio import AudioError, Clip, count_channels, measure_seconds
from newaconf.audio.segmentation import Window, find_speech, read_windows
from newaconf.audio.vad import FRAME_SECONDS, SAMPLE_RATE, VoiceActivity
from newaconf.diarisation import Speakers
from newaconf.formats import Turn
from newaconf.inference.sources import (
    MAX_UTTERANCE_SECONDS,
    Audio,
    AudioSegment,
    EndOfClip,
    as_array,
    as_clip,
    as_source,
    windows_for,
    without_traceback,
)
from newaconf.model import AcousticModel

_Plan = list[tuple[Turn, Window]]  # In seconds from the start of the recording.

_SHORTEST_WINDOW_SECONDS = 0.1  # No word is shorter.
_SHORTEST_REMNANT_SECONDS = 0.3  # Less than this of a window that a clip cuts off is only its margin.


class TurnSegmenter:
    """Cuts clips for one model, in any number of calls.

    Speakers are found in the whole of a clip's recording, once, so that all of its clips name them alike.
    """

    def __init__(self, speakers: Speakers) -> None:
        self._speakers = speakers
        self._plans: dict[Clip, _Plan | AudioError] = {}

    def segments(
        self, model: AcousticModel, clips: Iterable[Audio], array_rate: int | None
    ) -> Iterator[AudioSegment | EndOfClip]:
        """The speech in clips of any length, with the turn of each segment."""
        for audio in clips:
            try:
                if clip := as_clip(audio):
                    plan = _within(self._plan_of_recording(model, clip), clip)
                else:
                    plan = _plan(model, audio, array_rate, self._speakers)
                yield from _read(model, audio, array_rate, plan)
            except AudioError as error:
                yield EndOfClip(without_traceback(error))
            else:
                yield EndOfClip()

    def _plan_of_recording(self, model: AcousticModel, clip: Clip) -> _Plan:
        channel = None if self._speakers.by_channel else clip.channel
        whole = Clip(clip.path, channel=channel, transient=clip.transient)
        if clip.transient:  # It never comes again.
            return _plan(model, whole, None, self._speakers)
        if whole not in self._plans:
            try:
                self._plans[whole] = _plan(model, whole, None, self._speakers)
            except AudioError as error:
                self._plans[whole] = without_traceback(error)
        if isinstance(plan := self._plans[whole], AudioError):
            raise without_traceback(plan)
        return plan


def _plan(model: AcousticModel, audio: Audio, array_rate: int | None, speakers: Speakers) -> _Plan:
    if isinstance(audio, Clip) and audio.path.is_fifo():
        raise AudioError(f"{audio}: --speakers reads a recording several times, so save this pipe as a file")
    channels = _channels(audio, array_rate) if speakers.by_channel else [audio]
    tracks = [as_source(channel, SAMPLE_RATE, array_rate) for channel in channels]
    activities = [find_speech(track, SAMPLE_RATE) for track in tracks]
    plan = [
        (turn, window)
        for turn in speakers.find_turns(tracks, activities)
        for window in _windows_in(turn, activities[(turn.channel or 1) - 1], model)
    ]
    return (
        _close_gaps(plan, windows_for(model, activities[0]), model.max_seconds) if speakers.by_voice else plan
    )


def _close_gaps(plan: _Plan, phrases: Sequence[Window], max_seconds: float) -> _Plan:
    """Widen windows over the pauses within `phrases`, which are the windows of the undivided recording.

    The VAD may have missed a faint word there, and a change of speaker must not cost it.
    """
    starts = [phrase.first for phrase in phrases]
    plan = list(plan)
    for index in range(len(plan) - 1):
        (turn, before), (next_turn, after) = plan[index : index + 2]
        holder = bisect_right(starts, (before.last + after.first) / 2) - 1
        is_in_phrase = holder >= 0 and starts[holder] <= before.last < after.first <= phrases[holder].last
        if is_in_phrase and max(after.start - before.start, after.end - before.end) <= max_seconds:
            boundary = min(max(turn.end, before.last), after.first)
            plan[index] = turn, before._replace(last=boundary, end=boundary)
            plan[index + 1] = next_turn, after._replace(start=boundary, first=boundary)
    return plan


def _windows_in(turn: Turn, activity: VoiceActivity, model: AcousticModel) -> list[Window]:
    """Cut a turn at its pauses, as if it were a recording."""
    end = min(turn.end, activity.seconds)
    if end - turn.start < _SHORTEST_WINDOW_SECONDS:
        return []
    frames = slice(round(turn.start / FRAME_SECONDS), math.ceil(end / FRAME_SECONDS))
    own = VoiceActivity(activity.speech[frames], activity.level[frames], end - turn.start)
    windows = windows_for(model, own)
    if not windows and own.seconds <= MAX_UTTERANCE_SECONDS:  # Whoever gave the turn found speech there.
        windows = windows_for(model, replace(own, speech=np.ones_like(own.speech)))
    return [Window(*(round(turn.start + time, 3) for time in window)) for window in windows]


def _within(plan: _Plan, clip: Clip) -> _Plan:
    """The part of a recording's plan that `clip` holds, in seconds from the start of the clip."""
    kept, length = [], math.inf if clip.duration is None else clip.duration
    for turn, window in plan:
        if window.last <= clip.offset or window.first >= clip.offset + length:
            continue
        part = Window(*(min(max(time - clip.offset, 0), length) for time in window))
        is_enough = part.last - part.first >= min(_SHORTEST_REMNANT_SECONDS, (window.last - window.first) / 2)
        if is_enough and (None in (clip.channel, turn.channel) or clip.channel == turn.channel):
            kept.append((turn, part))
    if not kept:
        measure_seconds(clip)  # It fails if the recording has no such part.
    return kept


def _read(model: AcousticModel, audio: Audio, array_rate: int | None, plan: _Plan) -> Iterator[AudioSegment]:
    """Each channel is read in one pass."""
    ordered = sorted(plan, key=lambda each: (each[0].channel or 0, each[1].start))
    for channel, group in groupby(ordered, key=lambda each: each[0].channel):
        turns, windows = zip(*group, strict=True)
        track = _channels(audio, array_rate)[channel - 1] if channel else audio
        excerpts = read_windows(as_source(track, model.sample_rate, array_rate), model.sample_rate, windows)
        for turn, window, samples in zip(turns, windows, excerpts, strict=True):
            yield AudioSegment(samples, window, 1 / len(plan), turn)


def _channels(audio: Audio, array_rate: int | None) -> Sequence[Audio]:
    channels: Sequence[Audio]
    if clip := as_clip(audio):
        channels = [replace(clip, channel=number + 1) for number in range(count_channels(clip))]
    else:
        array, rate = as_array(audio, array_rate)
        rows = np.atleast_2d(array)
        channels = [(row, rate) for row in (rows if len(rows) <= rows.shape[1] else rows.T)]
    if len(channels) < 2:
        raise AudioError(
            f"{clip.name if clip else 'an array'}: --speakers channels needs a channel for each speaker, "
            "and it has only one; give the number of speakers instead"
        )
    return channels
