"""Any ordinary audio file, or array, as mono float32 samples at the rate that a model wants.

Each audio library is imported where it is called, so that a model can be loaded and given arrays without any.
"""

import logging
import math
import os
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, lru_cache
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from newaconf.audio.headers import Headers, read_headers
from newaconf.utils.errors import UserError
from newaconf.utils.files import file_stamp

logger = logging.getLogger(__name__)

Samples = NDArray[np.float32]
_Blocks = Generator[tuple[int, Samples], None, None]  # Each with its rate, which may change within a file.

AUDIO_SUFFIXES = frozenset(
    {".3gp", ".aac", ".aif", ".aiff", ".amr", ".avi", ".caf", ".flac", ".m4a", ".m4v", ".mkv", ".mov", ".mp3"}
    | {".mp4", ".mpeg", ".mpg", ".mts", ".oga", ".ogg", ".opus", ".sph", ".wav", ".webm", ".wma", ".wmv"}
)
LOWEST_RATE, HIGHEST_RATE = 4_000, 768_000

# A file with one of these suffixes that cannot be read is a recording that failed, and is reported.
_RARER_SUFFIXES = frozenset(
    {".3g2", ".3ga", ".3gpp", ".ac3", ".aifc", ".ape", ".au", ".awb", ".bwf", ".ds2", ".dss", ".dvf", ".flv"}
    | {".gsm", ".m2ts", ".m4b", ".mka", ".mp2", ".msv", ".pcm", ".ra", ".rf64", ".shn", ".silk", ".spx"}
    | {".vox", ".w64", ".weba", ".wv"}
)
# These lie beside recordings in thousands. libsndfile would take MATLAB's matrices for sound.
_COMPANION_SUFFIXES = (".eaf", ".jpg", ".json", ".lab", ".mat", ".srt", ".textgrid", ".txt", ".vtt")
_MAX_CHANNELS = 64
_USUAL_BYTES_PER_SECOND = 8000  # Of speech in MP3 or M4A.
_MAX_OVERSHOOT_SECONDS = 0.5  # Kaldi's allowance for a segment that ends after its recording.
_MAX_AMPLITUDE = 2.0**32  # Integers that were stored unscaled still work. Far beyond them, powers overflow.
_BLOCK_VALUES = 1 << 18  # Of all channels together.
# Read in blocks, libsndfile's MP3 goes silent for a moment after each one. In its GSM it cannot seek.
_LEFT_TO_FFMPEG = ("MPEG_LAYER_III", "GSM610")
# Below this correlation, the mean of two channels would lose three quarters of their power.
_OPPOSED_CORRELATION = -0.5
_CORRELATION_STRIDE = 7  # A share of the samples is enough to tell.


class AudioError(UserError):
    """One clip cannot be used. Its neighbours are not affected."""


class TooLong(AudioError):
    """A clip has passed the length that its reader can hold."""


@dataclass
class Transient:
    """Audio that has no file of its own, such as bytes or an array. `name` stands for it in messages.

    `seconds` is noted when it has been read to its end, since it is gone by the time a draft is written.
    """

    name: str
    seconds: float = 0.0


@dataclass(frozen=True)
class Clip:
    """A file (its `path` may be given as a string), or the `duration` seconds of it that begin at `offset`.

    `channel` counts from 1. Without one, the channels are averaged, as `downmix` does it.
    `is_utterance` says that a manifest gives this clip a transcript, so a short one is decoded in one piece.
    With `transient`, the file is only a temporary copy, which no message or draft may name.
    """

    path: Path
    offset: float = 0.0
    duration: float | None = None
    channel: int | None = None
    is_utterance: bool = field(default=False, compare=False)
    transient: Transient | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.path, Path):
            object.__setattr__(self, "path", Path(self.path))
        if self.offset < 0 or (self.duration or 0) < 0:
            raise AudioError(f"{self.path}: a clip's offset and duration cannot be negative")

    def __str__(self) -> str:
        return f"{self.name} at {self.offset:g} s" if self.offset else self.name

    @property
    def name(self) -> str:
        """The whole recording, as messages name it."""
        return self.transient.name if self.transient else str(self.path)

    @property
    def recording(self) -> Path | None:
        """The user's own file, if there is one."""
        return None if self.transient else self.path


def read_audio(
    clip: Clip, sample_rate: int, max_seconds: float = math.inf, *, whole: bool = False
) -> Samples:
    """The clip's samples, [time]. Reading stops with an error as soon as it passes `max_seconds`.

    A file that is cut off gives what it holds, with a warning. With `whole`, a clip that has lost its end
    fails: use that where a transcript may have words that the file lacks.
    """
    return np.concatenate(list(_resampled(_decode(clip, max_seconds, whole), sample_rate)))


def stream_audio(clip: Clip, sample_rate: int) -> Iterator[Samples]:
    """The samples of `read_audio`, in blocks of [time], so that a recording of any length fits in memory."""
    return _resampled(_decode(clip), sample_rate)


def measure_seconds(clip: Clip, *, whole: bool = False) -> float:
    """The length of the clip, found by decoding it, so that what `read_audio` refuses is refused here."""
    runs = groupby(_decode(clip, whole=whole), itemgetter(0))
    return sum(sum(len(block) for _, block in run) / rate for rate, run in runs)


def estimate_seconds(clip: Clip) -> float:
    """The rough length of the clip, with nothing decoded. It is 0 for a pipe or an unreadable file."""
    if clip.duration is not None:
        return clip.duration
    with suppress(OSError, ValueError):
        if clip.path.is_file():
            seconds = clip.path.stat().st_size / _USUAL_BYTES_PER_SECOND
            is_mpeg = _cached_headers(clip.path, file_stamp(clip.path)).is_mpeg
            if not is_mpeg and (sound := _open_sound(clip.path)) is not None:
                with sound:
                    seconds = sound.frames / sound.samplerate
            return max(seconds - clip.offset, 0.0)
    return 0.0


def count_channels(clip: Clip) -> int:
    """The number of channels with which the clip's file begins."""
    whole = Clip(clip.path, transient=clip.transient)
    with _naming(whole), closing(_file_blocks(whole)) as blocks, suppress(EOFError):
        for _, block in blocks:
            return block.shape[1]
    raise AudioError(f"{whole}: there are no samples")


def is_named_as_audio(path: Path) -> bool:
    return path.suffix.lower() in AUDIO_SUFFIXES or path.suffix.lower() in _RARER_SUFFIXES


def is_recording(path: Path) -> bool:
    """Whether a file is named as audio, or has some other name and begins with sound that can be read."""
    if is_named_as_audio(path):
        return True
    if path.suffix.lower() in _COMPANION_SUFFIXES or not path.is_file():
        return False
    try:
        return measure_seconds(Clip(path, duration=0.1)) > 0
    except AudioError:
        return False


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
        # A list of Python's integers becomes such an array. Taken as 64-bit PCM, it would pass for silence.
        if values.itemsize == 8 and 0 < np.abs(samples).max() <= 2**31:
            raise AudioError(
                "these integers do not fill 64 bits; give their real type, as in astype('int16')"
            )
        samples /= 2.0 ** (8 * values.itemsize - 1)
    if samples.ndim == 2:
        samples = downmix(samples.T if len(samples) <= samples.shape[1] else samples)
    _check_finite(samples)
    return resample(samples, rate, sample_rate)


def resample(samples: Samples, rate: float, wanted_rate: int) -> Samples:
    if rate == wanted_rate:
        return samples
    import soxr

    return soxr.resample(samples, rate, wanted_rate)


def _check_rate(rate: int) -> None:
    if not LOWEST_RATE <= rate <= HIGHEST_RATE:
        raise AudioError(f"the sample rate is {rate} Hz; it must be from {LOWEST_RATE} to {HIGHEST_RATE}")


def _check_length(seconds: float, max_seconds: float) -> None:
    if seconds == 0:
        raise AudioError("there are no samples")
    if seconds > max_seconds:
        raise TooLong(f"longer than {max_seconds:g} s; cut it, or list its parts with offset and duration")


def _check_finite(samples: Samples) -> None:
    peak = float(np.abs(samples).max(initial=0))  # A NaN carries through.
    if not math.isfinite(peak):
        raise AudioError("some samples are NaN or infinite")
    if peak > _MAX_AMPLITUDE:
        raise AudioError("the samples are far out of range; they should be from -1 to 1")


def _resampled(blocks: _Blocks, sample_rate: int) -> Iterator[Samples]:
    for rate, run in groupby(blocks, itemgetter(0)):
        if rate == sample_rate:
            yield from (block for _, block in run)
            continue
        import soxr

        resampler = soxr.ResampleStream(rate, sample_rate, num_channels=1)
        for _, block in run:
            yield resampler.resample_chunk(block)
        yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)


def _decode(clip: Clip, max_seconds: float = math.inf, whole: bool = False) -> _Blocks:
    """The clip as checked blocks of [time], at the file's own rate. Every failure names the clip."""
    frames: Counter[int] = Counter()  # By rate. A running sum of seconds would gather rounding errors.
    with _naming(clip), closing(_file_blocks(clip)) as blocks:
        for rate, block in _mono(_handle_truncation(blocks, clip, whole), clip.channel):
            frames[rate] += len(block)
            seconds = sum(count / each for each, count in frames.items())
            _check_length(seconds, max_seconds)
            _check_finite(block)
            yield rate, block
        _check_length(frames.total(), math.inf)
    if clip.transient and not clip.offset and clip.duration is None:
        clip.transient.seconds = seconds


@contextmanager
def _naming(clip: Clip) -> Iterator[None]:
    """Turn any failure to read into an `AudioError` that names the clip."""
    import soundfile

    try:
        yield
    except (OSError, ValueError, soundfile.LibsndfileError) as error:
        kind = TooLong if isinstance(error, TooLong) else AudioError
        raise kind(f"{clip}: {getattr(error, 'strerror', None) or error}") from None


def _file_blocks(clip: Clip) -> _Blocks:
    """Blocks of [time, channels]. `EOFError` follows the last of a file that is cut off."""
    path, stamp = clip.path, file_stamp(clip.path)
    headers = _cached_headers(path, stamp) if path.is_file() else Headers()  # A pipe can be read only once.
    if headers.joined_parts:
        yield from _joined_blocks(clip, headers.joined_parts)
    elif headers.holds_more:
        _warn_once(path, f"{clip.name}: it is longer than its header says, and is read to its end")
        yield from _container_blocks(clip, ignore_length=True)
    # libsndfile would try MPEG, and print what it thinks of it.
    elif not headers.is_mpeg and (sound := _open_sound(path)) is not None:
        with sound:
            yield from _sound_blocks(sound, clip)
    else:
        yield from _container_blocks(clip)
    if headers.holds_less:
        raise EOFError


def _open_sound(path: Path) -> Any:
    """The file as libsndfile opens it, or None if FFmpeg has to read it."""
    import soundfile

    try:
        # By name: given a descriptor, it closes one that it refuses or does not, by version and by system.
        # The folder keeps it from taking a file that is named - for standard input.
        sound = soundfile.SoundFile(os.path.join(os.curdir, path))  # noqa: PTH118
    except (soundfile.LibsndfileError, TypeError, UnicodeError):  # The last two refuse a name, such as a.raw.
        return None
    # RAW is its guess from the suffix, for content that it does not know.
    if sound.format in ("MP3", "RAW") or sound.subtype in _LEFT_TO_FFMPEG:
        sound.close()
        return None
    return sound


def _sound_blocks(sound: Any, clip: Clip) -> _Blocks:
    import soundfile

    rate = sound.samplerate
    position = round(clip.offset * rate)
    stop = math.inf if clip.duration is None else position + round(clip.duration * rate)
    if position and position >= sound.frames:
        raise AudioError("the offset is past the end of the recording")
    size = _BLOCK_VALUES // sound.channels
    try:
        if position:
            sound.seek(position)
        while (wanted := int(min(size, stop - position, sound.frames - position))) > 0:
            if not len(block := sound.read(wanted, "float32", always_2d=True)):
                break
            position += len(block)
            yield rate, block
    except soundfile.LibsndfileError:
        if sound.format != "FLAC":
            raise
        # libsndfile gives up on the last block of a FLAC that is cut off, or that does not state its length.
        left = None if clip.duration is None else (stop - position) / rate
        yield from _container_blocks(Clip(clip.path, position / rate, left))


def _container_blocks(clip: Clip, *, part: range | None = None, ignore_length: bool = False) -> _Blocks:
    from newaconf.audio.container import open_container  # FFmpeg is slow to load.

    with open_container(clip.path, clip.offset, part=part, ignore_length=ignore_length) as container:
        yield from container.blocks(clip.offset, clip.duration)


def _joined_blocks(clip: Clip, parts: Sequence[range]) -> _Blocks:
    """Each part begins where the sound of the one before it ends."""
    offset, left, is_cut_off = clip.offset, clip.duration, False
    for part in parts:
        may_skip = offset and part != parts[-1]
        if may_skip and offset >= (seconds := _part_seconds(clip.path, part, file_stamp(clip.path))):
            offset -= seconds
            continue
        try:
            for rate, block in _container_blocks(Clip(clip.path, offset, left), part=part):
                yield rate, block
                left = None if left is None else left - len(block) / rate
        except EOFError:
            is_cut_off = True
        if left is not None and left < 1 / LOWEST_RATE:
            break
        offset = 0.0
    if is_cut_off:
        raise EOFError


# These two scan a whole file, and are called for each of its clips. `stamp` changes when the file does.
@lru_cache(4096)
def _cached_headers(path: Path, stamp: object) -> Headers:
    return read_headers(path)


@cache
def _part_seconds(path: Path, part: range, stamp: object) -> float:
    seconds = 0.0
    with suppress(EOFError):
        for rate, block in _container_blocks(Clip(path), part=part):
            seconds += len(block) / rate
    return seconds


def _handle_truncation(blocks: _Blocks, clip: Clip, whole: bool) -> _Blocks:
    seconds = 0.0
    try:
        for rate, block in blocks:
            _check_rate(rate)
            seconds += len(block) / rate
            yield rate, block
    except EOFError:
        if whole and clip.duration is None:
            raise AudioError(
                "the file is cut off; copy it again, or if no speech is lost, save it with an audio editor"
            ) from None
        if clip.duration is None or seconds < clip.duration - 1 / LOWEST_RATE:
            _warn_once(clip.path, f"{clip.name}: the file is cut off, and is read as far as it goes")
    if whole and seconds and (overshoot := (clip.duration or 0.0) - seconds) > _MAX_OVERSHOOT_SECONDS:
        raise AudioError(f"the segment ends {overshoot:.1f} s after its recording")


@cache  # A long recording is read twice, or once for each of its clips.
def _warn_once(path: Path, message: str) -> None:
    logger.warning("%s", message)


def _mono(blocks: _Blocks, channel: int | None) -> _Blocks:
    """Blocks of [time, channels] as [time]."""
    for (rate, count), run in groupby(blocks, lambda each: (each[0], each[1].shape[1])):
        if channel is not None and not 1 <= channel <= count:
            raise AudioError(f"there is no channel {channel}: it has {count}, and the first is 1")
        for block in _merge_small_blocks(block for _, block in run):
            yield rate, downmix(block) if channel is None else block[:, channel - 1].copy()


def _merge_small_blocks(blocks: Iterator[Samples]) -> Iterator[Samples]:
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


def downmix(block: NDArray[np.float32]) -> NDArray[np.float32]:
    """The mean [time] of [time, channels], once any channel that would cancel those before it is inverted.

    A miswired lead, or a balanced microphone in a stereo socket, records such a channel.
    """
    count = block.shape[1]
    if count == 1 or not len(block):
        return block[:, 0]
    with np.errstate(all="ignore"):  # Samples that are not finite stay so, and the caller refuses them.
        covariance = np.cov(block[::_CORRELATION_STRIDE].T.copy(), bias=True)
        signs = np.zeros(count, np.float32)
        for channel, row in enumerate(covariance):
            spread = np.sqrt(row[channel] * (signs @ covariance @ signs))
            signs[channel] = -1 if row @ signs < _OPPOSED_CORRELATION * spread else 1
        # A product, because numpy's mean over so short an axis takes longer than decoding does.
        return block @ (signs / count)
