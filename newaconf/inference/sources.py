"""From the paths and arrays that a user gives to the segments of speech that a model encodes."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from numbers import Real
from os import PathLike
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from newaconf.audio import AudioError, Clip, Samples, TooLong, read_audio, to_samples
from newaconf.audio.segmentation import (
    Window,
    find_speech,
    has_several_sentences,
    is_one_utterance,
    plan_windows,
    read_windows,
)
from newaconf.audio.vad import VoiceActivity
from newaconf.formats import Turn
from newaconf.inference.cores import one_core_initializer
from newaconf.model import AcousticModel, CtcModel
from newaconf.utils.errors import UserError
from newaconf.utils.files import StrPath
from newaconf.utils.progress import read_ahead

Array = np.ndarray | Tensor
# `inputs` brings every other kind of audio to one of these. An error stands for a clip that it could not get.
Audio = StrPath | Clip | Array | tuple[Array, int] | AudioError

# Models learn from short clips, and do worse on long ones well before their limit.
MAX_UTTERANCE_SECONDS = 30.0
_MIN_VAD_SECONDS = 1.0  # The VAD may miss a word that is cut out with nothing around it.
_WINDOW_SECONDS, _CONTEXT_SECONDS = 15.0, 1.5
_MAX_READERS = 4


@dataclass(frozen=True)
class AudioSegment:
    """Samples [time] for the model, and where they lie in their clip."""

    samples: Samples
    window: Window
    share: float = 1.0  # The part of its clip that it counts for in the progress bar.
    turn: Turn | None = None  # Only if speakers are told apart.


@dataclass(frozen=True)
class EndOfClip:
    """Follows a clip's segments. A clip has none if it is silent, or if `error` came before the first."""

    error: AudioError | None = None


def speech_segments(
    model: AcousticModel, clips: Iterable[Audio], array_rate: int | None
) -> Iterator[AudioSegment | EndOfClip]:
    """The speech in clips of any length. `array_rate` is the rate of arrays that come without one.

    Short clips are read ahead in threads. A long one is streamed, so that memory stays flat.
    """

    def segments_of(audio: Audio) -> Iterable[AudioSegment | EndOfClip]:
        samples = _try_reading(audio, model, array_rate, min(model.max_seconds, MAX_UTTERANCE_SECONDS))
        if isinstance(samples, TooLong):
            return _stream_long_clip(audio, model, array_rate)  # Nothing is read until it is iterated.
        if isinstance(samples, AudioError):
            return [EndOfClip(samples)]
        return [*_segment_short_clip(audio, samples, model), EndOfClip()]

    return chain.from_iterable(read_ahead(segments_of, clips, _readers(), one_core_initializer()))


def uncut_segments(
    model: AcousticModel, clips: Iterable[Audio], array_rate: int | None
) -> Iterator[AudioSegment | EndOfClip]:
    """Each clip as one segment, with no VAD. A clip that is too long to encode fails."""

    def segments_of(audio: Audio) -> Iterable[AudioSegment | EndOfClip]:
        samples = _try_reading(audio, model, array_rate, model.max_seconds)
        if isinstance(samples, AudioError):
            return [EndOfClip(samples)]
        return [_uncut(samples, model), EndOfClip()]

    return chain.from_iterable(read_ahead(segments_of, clips, _readers(), one_core_initializer()))


def read_whole(model: AcousticModel, audio: Audio, array_rate: int | None) -> Samples:
    """One clip's samples [time]. It fails if it is too long to encode."""
    samples = _try_reading(audio, model, array_rate, model.max_seconds)
    if isinstance(samples, AudioError):
        raise without_traceback(samples)
    return samples


def as_clip(audio: Audio) -> Clip | None:
    """The file, or the part of one, that `audio` names. An array gives None."""
    if isinstance(audio, str | PathLike):
        return Clip(Path(audio))
    return audio if isinstance(audio, Clip) else None


def has_own_rate(audio: object) -> bool:
    """Whether `audio` is an array with its sample rate, and not a tuple of two clips."""
    return isinstance(audio, tuple) and len(audio) == 2 and isinstance(audio[1], Real)


def _stream_long_clip(
    audio: Audio, model: AcousticModel, array_rate: int | None
) -> Iterator[AudioSegment | EndOfClip]:
    """A file is read twice, a block at a time: once for the VAD, and once for the segments."""
    try:
        source = as_source(audio, model.sample_rate, array_rate)
        yield from _cut(source, find_speech(source, model.sample_rate), model)
    except AudioError as error:
        yield EndOfClip(without_traceback(error))
    else:
        yield EndOfClip()


def _segment_short_clip(audio: Audio, samples: Samples, model: AcousticModel) -> list[AudioSegment]:
    """One utterance stays uncut, as it is in training and in the toolkits that models are ported from."""
    if len(samples) <= _MIN_VAD_SECONDS * model.sample_rate and samples.any():
        return [_uncut(samples, model)]
    activity = find_speech(samples, model.sample_rate)
    is_timed = isinstance(audio, Clip) and audio.duration is not None
    is_transcribed = isinstance(audio, Clip) and audio.is_utterance
    allows_sentences = is_timed or is_transcribed or model.takes_paragraphs
    if is_one_utterance(activity) and (allows_sentences or not has_several_sentences(activity)):
        return [_uncut(samples, model)]
    segments = list(_cut(samples, activity, model))
    # Whoever gave the times of a stretch found speech there, even if the VAD does not.
    return [_uncut(samples, model)] if is_timed and not segments and samples.any() else segments


def windows_for(model: AcousticModel, activity: VoiceActivity) -> list[Window]:
    """Windows may overlap only if the model gives word times, by which they are stitched together."""
    context = _CONTEXT_SECONDS if isinstance(model, CtcModel) else 0
    return plan_windows(activity, min(_WINDOW_SECONDS, model.max_seconds), context)


def _cut(source: Clip | Samples, activity: VoiceActivity, model: AcousticModel) -> Iterator[AudioSegment]:
    windows = windows_for(model, activity)
    for window, samples in zip(windows, read_windows(source, model.sample_rate, windows), strict=True):
        yield AudioSegment(samples, window, 1 / len(windows))


def _uncut(samples: Samples, model: AcousticModel) -> AudioSegment:
    seconds = len(samples) / model.sample_rate
    return AudioSegment(samples, Window(0, 0, seconds, seconds))


def _try_reading(
    audio: Audio, model: AcousticModel, array_rate: int | None, max_seconds: float
) -> Samples | AudioError:
    try:
        source = as_source(audio, model.sample_rate, array_rate, max_seconds)
        return read_audio(source, model.sample_rate, max_seconds) if isinstance(source, Clip) else source
    except AudioError as error:
        return without_traceback(error)


def as_source(
    audio: Audio, sample_rate: int, array_rate: int | None, max_seconds: float = math.inf
) -> Clip | Samples:
    """A path as a Clip, and an array as mono samples at `sample_rate`."""
    return as_clip(audio) or to_samples(*as_array(audio, array_rate), sample_rate, max_seconds)


def as_array(audio: Audio, array_rate: int | None) -> tuple[np.ndarray, int]:
    """Audio that is not a file, with all of its channels, and its rate."""
    if isinstance(audio, AudioError):
        raise without_traceback(audio)
    array, rate = audio if isinstance(audio, tuple) and has_own_rate(audio) else (audio, array_rate)
    if not isinstance(array, Array):
        kind = type(array).__name__
        raise UserError(f"Cannot transcribe a {kind}. Give a path, bytes, a file, an array or (array, rate).")
    if rate is None:
        raise UserError("An array needs its rate: give sample_rate=16000, or (array, 16000).")
    if array.ndim == 2 and 2 < array.shape[0] <= array.shape[1]:
        raise AudioError(
            f"an array of shape {tuple(array.shape)} may be {len(array)} clips or {len(array)} channels; "
            "give list(array) for clips, or array.T for channels"
        )
    if isinstance(array, Tensor):
        array = (array.float() if array.is_floating_point() else array).numpy(force=True)
    return array, rate


def _readers() -> int:
    return min(torch.get_num_threads(), _MAX_READERS)


def without_traceback(error: AudioError) -> AudioError:
    """A traceback would keep the samples in memory."""
    return type(error)(str(error))
