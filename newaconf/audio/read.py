"""Any ordinary audio file, or array, as mono float32 samples at the rate that a model wants."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import soundfile
import soxr
from numpy.typing import ArrayLike, NDArray

from newaconf.errors import UserError

Samples = NDArray[np.float32]

AUDIO_SUFFIXES = frozenset(
    {".3gp", ".aac", ".aif", ".aiff", ".amr", ".avi", ".caf", ".flac", ".m4a", ".m4v", ".mkv", ".mov", ".mp3"}
    | {".mp4", ".mpeg", ".mpg", ".mts", ".oga", ".ogg", ".opus", ".sph", ".wav", ".webm", ".wma", ".wmv"}
)
LOWEST_RATE, HIGHEST_RATE = 4_000, 768_000

_MAX_CHANNELS = 64
_LOUDEST = 2.0**32  # Integers that were stored unscaled still work. Far beyond them, powers overflow.
_BLOCK_FRAMES = 1 << 18
_UNKNOWN_LENGTH = 2**63 - 1


class AudioError(UserError):
    """One clip cannot be used. Its neighbours are not affected."""


class TooLong(AudioError):
    """A clip has passed the length that its reader can hold."""


@dataclass(frozen=True)
class Clip:
    """A file, or the `duration` seconds of it that begin at `offset`.

    `channel` counts from 1. Without one, the channels are averaged.
    """

    path: Path
    offset: float = 0.0
    duration: float | None = None
    channel: int | None = None

    def __str__(self) -> str:
        return f"{self.path} at {self.offset:g} s" if self.offset else str(self.path)


def read_audio(clip: Clip, sample_rate: int, max_seconds: float = math.inf) -> Samples:
    """The clip's samples, [time]. Reading stops with an error as soon as it passes `max_seconds`."""
    with _decoding(clip) as (rate, blocks):
        mono, frames = [np.zeros(0, np.float32)], 0
        for block in blocks:
            mono.append(block)
            frames += len(block)
            _check_length(frames / rate, max_seconds)
        return to_samples(np.concatenate(mono), rate, sample_rate)


def stream_audio(clip: Clip, sample_rate: int) -> Iterator[Samples]:
    """What `read_audio` gives, in blocks of [time], so that a recording of any length fits in memory."""
    with _decoding(clip) as (rate, blocks):
        resampler = soxr.ResampleStream(rate, sample_rate, num_channels=1)
        for block in _checked(blocks):
            yield resampler.resample_chunk(block)
        yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)


def measure_seconds(clip: Clip) -> float:
    """The length of the clip, found by decoding it, so that what `read_audio` refuses is refused here."""
    with _decoding(clip) as (rate, blocks):
        return sum(map(len, _checked(blocks))) / rate


def to_samples(array: ArrayLike, rate: int, sample_rate: int, max_seconds: float = math.inf) -> Samples:
    """An array of [time], [time, channels] or [channels, time] at `rate`, as [time] at `sample_rate`."""
    values = np.asarray(array)
    _check_rate(rate)
    if values.dtype.kind not in "fi" and values.dtype != np.uint8:
        raise AudioError(f"samples must be floats or PCM integers, not {values.dtype}")
    if values.ndim not in (1, 2) or (values.ndim == 2 and min(values.shape) > _MAX_CHANNELS):
        raise AudioError(f"an array of shape {values.shape} is neither [time] nor [time, channels]")
    _check_length(max(values.shape) / rate if values.size else 0, max_seconds)
    samples = values.astype(np.float32)
    if values.dtype == np.uint8:
        samples = samples / np.float32(128) - np.float32(1)
    elif values.dtype.kind == "i":
        samples /= 2.0 ** (8 * values.itemsize - 1)
    if samples.ndim == 2:
        samples = samples.mean(axis=int(np.argmin(samples.shape)))
    _check_finite(samples)
    return samples if rate == sample_rate else soxr.resample(samples, rate, sample_rate)


def _check_rate(rate: int) -> None:
    if not LOWEST_RATE <= rate <= HIGHEST_RATE:
        raise AudioError(f"the sample rate is {rate} Hz; it must be from {LOWEST_RATE} to {HIGHEST_RATE}")


def _check_length(seconds: float, max_seconds: float) -> None:
    if seconds == 0:
        raise AudioError("there are no samples")
    if seconds > max_seconds:
        raise TooLong(f"longer than {max_seconds:g} s; cut it, or list its parts with offset and duration")


def _check_finite(samples: Samples) -> None:
    if not np.isfinite(samples).all():
        raise AudioError("some samples are NaN or infinite")
    if samples.size and max(samples.max(), -samples.min()) > _LOUDEST:
        raise AudioError("the samples are far out of range; they should be from -1 to 1")


def _checked(blocks: Iterator[Samples]) -> Iterator[Samples]:
    frames = 0
    for block in blocks:
        _check_finite(block)
        frames += len(block)
        yield block
    _check_length(frames, math.inf)


@contextmanager
def _decoding(clip: Clip) -> Iterator[tuple[int, Iterator[Samples]]]:
    """The file's rate, and the clip as blocks of [time]. Every failure names the clip."""
    try:
        with clip.path.open("rb") as stream, _open_sound(stream) as sound:
            if sound is None:
                from newaconf.audio.container import open_container  # FFmpeg is slow to load.

                with open_container(clip.path, clip.offset) as container:
                    _check_rate(container.rate)
                    blocks = container.blocks(clip.offset, *_frame_range(clip, container.rate))
                    yield container.rate, _mono(blocks, clip.channel)
            else:
                _check_rate(sound.samplerate)
                yield sound.samplerate, _mono(_sound_blocks(sound, clip), clip.channel)
    except (OSError, ValueError, soundfile.LibsndfileError) as error:
        kind = TooLong if isinstance(error, TooLong) else AudioError
        raise kind(f"{clip}: {getattr(error, 'strerror', None) or error}") from None


def _mono(blocks: Iterator[Samples], channel: int | None) -> Iterator[Samples]:
    """Blocks of [time, channels] as [time]."""
    for block in blocks:
        count = block.shape[1]
        if channel is not None and not 1 <= channel <= count:
            raise AudioError(f"there is no channel {channel}: it has {count}, and the first is 1")
        # A product, because numpy's mean over so short an axis takes longer than decoding does.
        yield (
            block @ np.full(count, 1 / count, np.float32) if channel is None else block[:, channel - 1].copy()
        )


@contextmanager
def _open_sound(stream: BinaryIO) -> Iterator[Any]:
    """The file as libsndfile reads it, or None if it is one for FFmpeg."""
    try:
        # Its own descriptor: libsndfile 1.2.0 closes that of a file it refuses, even when told not to.
        sound = soundfile.SoundFile(os.dup(stream.fileno()))
    except soundfile.LibsndfileError:
        yield None
        return
    with sound:
        # Read in blocks, libsndfile's MP3 goes silent for a moment after each one.
        # Nor can soundfile finish a FLAC that was written to a pipe, whose header has no length.
        is_piped = sound.format == "FLAC" and sound.frames == _UNKNOWN_LENGTH
        yield None if sound.format == "MP3" or is_piped else sound


def _frame_range(clip: Clip, rate: int) -> tuple[int, float]:
    start = round(clip.offset * rate)
    return start, math.inf if clip.duration is None else start + round(clip.duration * rate)


def _sound_blocks(sound: Any, clip: Clip) -> Iterator[Samples]:
    position, stop = _frame_range(clip, sound.samplerate)
    if position:
        if position >= sound.frames:
            raise AudioError("the offset is past the end of the recording")
        if sound.seekable():
            sound.seek(position)
        else:  # Telephone codecs, such as GSM.
            for skipped in range(0, position, _BLOCK_FRAMES):
                sound.read(min(_BLOCK_FRAMES, position - skipped))
    while len(block := sound.read(int(min(_BLOCK_FRAMES, stop - position)), "float32", always_2d=True)):
        position += len(block)
        yield block
