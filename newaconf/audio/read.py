"""Any ordinary audio file, or array, as mono float32 samples at the rate that a model wants."""

import logging
import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import soundfile
import soxr
from numpy.typing import ArrayLike, NDArray

from newaconf.audio.channels import downmix
from newaconf.audio.ogg import is_chained
from newaconf.audio.wav_header import length_fault
from newaconf.errors import UserError

logger = logging.getLogger(__name__)

Samples = NDArray[np.float32]

AUDIO_SUFFIXES = frozenset(
    {".3gp", ".aac", ".aif", ".aiff", ".amr", ".avi", ".caf", ".flac", ".m4a", ".m4v", ".mkv", ".mov", ".mp3"}
    | {".mp4", ".mpeg", ".mpg", ".mts", ".oga", ".ogg", ".opus", ".sph", ".wav", ".webm", ".wma", ".wmv"}
)
LOWEST_RATE, HIGHEST_RATE = 4_000, 768_000

_MAX_CHANNELS = 64
_MAX_OVERSHOOT_SECONDS = 0.5  # Kaldi's allowance for a segment that ends after its recording.
_LOUDEST = 2.0**32  # Integers that were stored unscaled still work. Far beyond them, powers overflow.
_BLOCK_VALUES = 1 << 18  # Of all channels together.
# Read in blocks, libsndfile's MP3 goes silent for a moment after each one. In its GSM it cannot seek.
_LEFT_TO_FFMPEG = ("MPEG_LAYER_III", "GSM610")


class AudioError(UserError):
    """One clip cannot be used. Its neighbours are not affected."""


class TooLong(AudioError):
    """A clip has passed the length that its reader can hold."""


@dataclass(frozen=True)
class Clip:
    """A file, or the `duration` seconds of it that begin at `offset`.

    `channel` counts from 1. Without one, the channels are averaged, as `downmix` does it.
    """

    path: Path
    offset: float = 0.0
    duration: float | None = None
    channel: int | None = None

    def __str__(self) -> str:
        return f"{self.path} at {self.offset:g} s" if self.offset else str(self.path)


def read_audio(
    clip: Clip, sample_rate: int, max_seconds: float = math.inf, *, whole: bool = False
) -> Samples:
    """The clip's samples, [time]. Reading stops with an error as soon as it passes `max_seconds`.

    A file that is cut off gives what it holds, with a warning. With `whole`, a clip that has lost its end
    fails: use that where a transcript may have words that the file lacks.
    """
    with _decoding(clip, whole) as (rate, blocks):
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


def measure_seconds(clip: Clip, *, whole: bool = False) -> float:
    """The length of the clip, found by decoding it, so that what `read_audio` refuses is refused here."""
    with _decoding(clip, whole) as (rate, blocks):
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
        samples = downmix(samples.T if len(samples) <= samples.shape[1] else samples)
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
def _decoding(clip: Clip, whole: bool = False) -> Iterator[tuple[int, Iterator[Samples]]]:
    """The file's rate, and the clip as blocks of [time]. Every failure names the clip."""
    try:
        with ExitStack() as stack:
            rate, blocks = _open(clip, stack)
            _check_rate(rate)
            yield rate, _mono(_until_cut(blocks, clip, rate, whole), clip.channel)
    except (OSError, ValueError, soundfile.LibsndfileError) as error:
        kind = TooLong if isinstance(error, TooLong) else AudioError
        raise kind(f"{clip}: {getattr(error, 'strerror', None) or error}") from None


def _open(clip: Clip, stack: ExitStack) -> tuple[int, Iterator[Samples]]:
    """The rate, and blocks of [time, channels]. `EOFError` follows the last of a file that is cut off."""
    stream = stack.enter_context(clip.path.open("rb", buffering=0))
    fault = length_fault(stream)
    if fault == "more audio":
        _warn_once(f"{clip.path}: it is longer than its header says, and is read to its end")
    elif (sound := _open_sound(stream, stack)) is not None:
        if sound.format == "OGG" and is_chained(stream):
            raise AudioError("it is several Ogg files end to end; give them apart, or join them in an editor")
        return sound.samplerate, _sound_blocks(sound, clip, is_cut_off=fault == "less audio")

    from newaconf.audio.container import open_container  # FFmpeg is slow to load.

    container = stack.enter_context(
        open_container(clip.path, clip.offset, ignore_length=fault == "more audio")
    )
    return container.rate, container.blocks(clip.offset, *_frame_range(clip, container.rate))


def _open_sound(stream: BinaryIO, stack: ExitStack) -> Any:
    """The file as libsndfile reads it, or None if it is one for FFmpeg."""
    try:
        # Its own descriptor: libsndfile 1.2.0 closes that of a file it refuses, even when told not to.
        sound = stack.enter_context(soundfile.SoundFile(os.dup(stream.fileno())))
    except soundfile.LibsndfileError:
        return None
    return None if sound.format == "MP3" or sound.subtype in _LEFT_TO_FFMPEG else sound


def _frame_range(clip: Clip, rate: int) -> tuple[int, float]:
    start = round(clip.offset * rate)
    return start, math.inf if clip.duration is None else start + round(clip.duration * rate)


def _sound_blocks(sound: Any, clip: Clip, is_cut_off: bool) -> Iterator[Samples]:
    position, stop = _frame_range(clip, sound.samplerate)
    if position and position >= sound.frames:
        raise AudioError("the offset is past the end of the recording")
    size = _BLOCK_VALUES // sound.channels
    try:
        if position:
            sound.seek(position)
        while len(block := sound.read(int(min(size, stop - position)), "float32", always_2d=True)):
            position += len(block)
            yield block
    except soundfile.LibsndfileError:
        if sound.format != "FLAC":
            raise
        # libsndfile gives up on the last block of a FLAC that is cut off, or that does not state its length.
        from newaconf.audio.container import open_container

        offset = position / sound.samplerate
        with open_container(clip.path, offset) as container:
            yield from container.blocks(offset, position, stop)
    if is_cut_off and position < stop:
        raise EOFError


def _until_cut(blocks: Iterator[Samples], clip: Clip, rate: int, whole: bool) -> Iterator[Samples]:
    frames = 0
    try:
        for block in blocks:
            frames += len(block)
            yield block
    except EOFError:
        if whole and clip.duration is None:
            raise AudioError(
                "the file is cut off; copy it again, or if no speech is lost, save it with an audio editor"
            ) from None
        _warn_once(f"{clip.path}: the file is cut off, and is read as far as it goes")
    if whole and frames and (overshoot := (clip.duration or 0.0) - frames / rate) > _MAX_OVERSHOOT_SECONDS:
        raise AudioError(f"the segment ends {overshoot:.1f} s after its recording")


@cache  # A long recording is read twice, or once for each of its clips.
def _warn_once(message: str) -> None:
    logger.warning("%s", message)


def _mono(blocks: Iterator[Samples], channel: int | None) -> Iterator[Samples]:
    """Blocks of [time, channels] as [time]."""
    for block in _gathered(blocks):
        count = block.shape[1]
        if channel is not None and not 1 <= channel <= count:
            raise AudioError(f"there is no channel {channel}: it has {count}, and the first is 1")
        yield downmix(block) if channel is None else block[:, channel - 1].copy()


def _gathered(blocks: Iterator[Samples]) -> Iterator[Samples]:
    """FFmpeg's blocks are too short to tell how the channels relate."""
    held: list[Samples] = []
    values = 0
    for block in blocks:
        held.append(block)
        values += block.size
        if 2 * values >= _BLOCK_VALUES:
            yield np.concatenate(held)
            held, values = [], 0
    if held:
        yield np.concatenate(held)
