"""Decoding MP3, M4A and the other formats of phones and cameras, with FFmpeg.

To seek in an MP3, FFmpeg reads it from the start, and to open an M4A it reads an index of the whole. Done for
each clip of a long recording, either would take quadratic time. So the last few such files stay open.
"""

import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from threading import Lock
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

# FFmpeg also reads playlists, which would let a file make it open other files and URLs.
_FORMATS = "aac,amr,asf,avi,caf,flac,matroska,mov,mp3,mpeg,mpegts,ogg,wav"
_STATE_THEIR_LENGTH = ("flac", "matroska", "mov")
_TAGS = (b"ID3", b"TAG")  # They lie between MP3 files that were joined.
_SLACK_SECONDS = 0.25
_JITTER_SECONDS, _MOST_OVERLAP_SECONDS = 0.1, 1.0
_MOST_GAP_SECONDS = 600.0  # Or else a few bytes could stand for days of silence.
_SECONDS_BEFORE_SEEK = 1.0  # A lossy decoder needs the frames before the one that is wanted.
_FIRST_SEEK_SECONDS = 2.0  # A seek to the very start would misplace the delay that the encoder added.
_CODECS_KEPT_OPEN = ("aac", "mp3")
_FILES_KEPT_OPEN = 8


class _Container:
    """An open file and its first audio track. `closing` closes both."""

    def __init__(self, path: Path, ignore_length: bool) -> None:
        options = {"format_whitelist": _FORMATS} | ({"ignore_length": "1"} if ignore_length else {})
        with ExitStack() as stack:
            stream = stack.enter_context(path.open("rb", buffering=0))
            try:
                self._file = stack.enter_context(
                    av.open(stream, "r", options=options, metadata_errors="ignore")
                )
                self._track = self._file.streams.audio[0]
                self.rate: int = self._track.rate
            except (av.FFmpegError, OSError, IndexError, AttributeError):
                raise ValueError("not an audio file, or a damaged one, or one that was cut off") from None
            self._tick = float(self._track.time_base or 1 / (self.rate or 1))
            self._origin = self._track.start_time or 0
            self._seconds, self._is_length_stated = self._length(os.fstat(stream.fileno()).st_size)
            self.is_reusable = self._track.codec.canonical_name in _CODECS_KEPT_OPEN
            self.closing = stack.pop_all()

    def blocks(self, offset: float, start: int, stop: float) -> Iterator[NDArray[np.float32]]:
        """Samples `start` to `stop`, of which the first is `offset` seconds in, as [time, channels].

        `EOFError` follows the last block of a file that is cut off.
        """
        try:
            for position, block in self._placed(offset):
                while start < (end := int(min(position, stop, start + self.rate))):
                    yield np.zeros((end - start, block.shape[1]), np.float32)  # The recorder dropped this.
                    start = end
                if start < (end := int(min(position + len(block), stop))):
                    yield block[start - position : end - position]
                    start = end
                if start >= stop:
                    return
        except av.FFmpegError as error:
            raise ValueError(f"the audio is damaged ({error.strerror})") from None

    def _placed(self, offset: float) -> Iterator[tuple[int, NDArray[np.float32]]]:
        """Blocks, each with the number of its first sample.

        Seeking and players go by the file's clock, so where the count of samples strays, the clock wins.
        """
        to_float = av.AudioResampler(format="flt", rate=self.rate)
        position, heard = None if offset > _FIRST_SEEK_SECONDS else 0, 0.0
        for frame in self._frames(offset):
            seconds = self._seconds_at(frame)
            if position is None:
                position = round(seconds * self.rate)
            elif frame.pts is not None and abs(jump := seconds - position / self.rate) > _JITTER_SECONDS:
                if jump < -_MOST_OVERLAP_SECONDS or seconds - offset > _MOST_GAP_SECONDS + 10 * heard:
                    raise ValueError(
                        f"its clock jumps near {position / self.rate:.1f} s; save it again with an editor"
                    )
                position = round(seconds * self.rate)
            for converted in to_float.resample(frame):
                samples = np.asarray(converted.to_ndarray(), np.float32)
                yield position, samples.reshape(-1, len(converted.layout.channels))
                position, heard = position + converted.samples, heard + converted.samples / self.rate

    def _frames(self, offset: float) -> Iterator[av.AudioFrame]:
        """The frames from a little before `offset`. Damage fails if it leaves a gap after that."""
        is_flac = self._track.codec.canonical_name == "flac"
        end, is_broken = offset, False
        for frame in self._decode(offset - _SECONDS_BEFORE_SEEK if offset > _FIRST_SEEK_SECONDS else 0):
            if frame is None:
                is_broken = True
                continue
            begin = self._seconds_at(frame)
            if (is_broken or is_flac) and begin > end + 0.002:  # FLAC's parser skips damage without a word.
                raise ValueError(f"the audio is damaged near {begin:.1f} s; save it again with an editor")
            end, is_broken = max(begin + frame.samples / frame.rate, offset), False
            yield frame
        is_short = end < self._seconds - _SLACK_SECONDS
        may_be_a_tag = self._file.format.name == "mp3" and not is_short
        if (is_short and self._is_length_stated) or (is_broken and not may_be_a_tag):
            raise EOFError

    def _seconds_at(self, frame: av.AudioFrame) -> float:
        return ((frame.pts or 0) - self._origin) * self._tick

    def _length(self, size: int) -> tuple[float, bool]:
        """The seconds of sound in a file of `size` bytes, and whether the file itself says so."""
        seconds = (self._track.duration or 0) * self._tick
        if not seconds and len(self._file.streams) == 1:  # A picture may go on after its sound.
            seconds = (self._file.duration or 0) / av.time_base
        if not seconds:
            return math.inf, False
        # Where it is not told, FFmpeg divides the size by the bit rate. What would not fit is no such guess.
        is_too_long_to_fit = seconds * (self._track.bit_rate or 0) / 8 > 1.05 * size
        is_stated = is_too_long_to_fit or self._file.format.name.startswith(_STATE_THEIR_LENGTH)
        return seconds - max(self._origin * self._tick, 0), is_stated

    def _decode(self, seconds: float) -> Iterator[av.AudioFrame | None]:
        """None stands for a packet that cannot be read or decoded."""
        decoder: Any = self._track.codec_context
        if seconds and self.is_reusable:
            # A new decoder: AAC's draws random numbers, so a used one would make a clip depend on the last.
            decoder = av.CodecContext.create(decoder.name, "r")
            for setting in ("extradata", "sample_rate", "layout"):
                setattr(decoder, setting, getattr(self._track.codec_context, setting))
        try:
            if seconds:
                self._file.seek(self._origin + int(seconds / self._tick), stream=self._track)
            for packet in self._file.demux(self._track):
                try:
                    yield from decoder.decode(packet)
                except av.FFmpegError:
                    if not bytes(packet).startswith(_TAGS):
                        yield None
        except av.FFmpegError:
            yield None


_idle: dict[tuple[object, ...], _Container] = {}
_lock = Lock()


@contextmanager
def open_container(path: Path, offset: float, *, ignore_length: bool = False) -> Iterator[_Container]:
    """The file, for the caller alone to read once from `offset`. A bad one raises `ValueError`.

    With `ignore_length`, a WAV file is read to its end, whatever its header says.
    """
    seeks = offset > _FIRST_SEEK_SECONDS
    status = path.stat()
    # A file that has changed is opened again, and a forked process must not share its parent's position.
    key = (path, status.st_ino, status.st_size, status.st_mtime_ns, os.getpid())
    with _lock:
        idle = _idle.pop(key, None) if seeks else None
    container = idle or _Container(path, ignore_length)
    with ExitStack() as stack:
        stack.push(container.closing)
        yield container
        with _lock:
            if seeks and container.is_reusable and key not in _idle:
                stack.pop_all()
                _idle[key] = container
            if len(_idle) > _FILES_KEPT_OPEN:
                _idle.pop(next(iter(_idle))).closing.close()
