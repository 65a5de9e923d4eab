"""Decoding MP3, M4A and the other formats of phones and cameras, with FFmpeg.

To seek in an MP3, FFmpeg reads it from the start, and to open an M4A it reads an index of the whole. Done for
each clip of a long recording, either would take quadratic time. So the last few such files stay open.
"""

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
_FORMATS = "aac,amr,asf,avi,flac,matroska,mov,mp3,mpeg,mpegts,ogg,wav"
_SECONDS_BEFORE_SEEK = 1.0  # A lossy decoder needs the frames before the one that is wanted.
_FIRST_SEEK_SECONDS = 2.0  # A seek to the very start would misplace the delay that the encoder added.
_CODECS_KEPT_OPEN = ("aac", "mp3")
_FILES_KEPT_OPEN = 8


class _Container:
    """An open file and its first audio track. `closing` closes both."""

    def __init__(self, path: Path) -> None:
        with ExitStack() as stack:
            stream = stack.enter_context(path.open("rb", buffering=0))
            try:
                self._file = stack.enter_context(
                    av.open(stream, "r", options={"format_whitelist": _FORMATS}, metadata_errors="ignore")
                )
                self._track = self._file.streams.audio[0]
                self.rate: int = self._track.rate
            except (av.FFmpegError, OSError, IndexError, AttributeError):
                raise ValueError("not an audio file, or a damaged one") from None
            self.is_reusable = self._track.codec.canonical_name in _CODECS_KEPT_OPEN
            self.closing = stack.pop_all()

    def blocks(self, offset: float, start: int, stop: float) -> Iterator[NDArray[np.float32]]:
        """Samples `start` to `stop`, of which the first is `offset` seconds in, as [time, channels]."""
        to_float = av.AudioResampler(format="fltp", rate=self.rate)
        tick, origin = float(self._track.time_base or 1 / self.rate), self._track.start_time or 0
        position = None if offset > _FIRST_SEEK_SECONDS else 0
        try:
            if position is None:
                frames = self._frames_from(origin + int((offset - _SECONDS_BEFORE_SEEK) / tick))
            else:
                frames = self._file.decode(self._track)
            for frame in frames:
                if position is None:
                    position = round(((frame.pts or 0) - origin) * tick * self.rate)
                for converted in to_float.resample(frame):
                    block = converted.to_ndarray().T.astype(np.float32)
                    block_start, position = position, position + len(block)
                    if position > start:
                        yield block[max(start - block_start, 0) : int(min(stop, position)) - block_start]
                    if position >= stop:
                        return
        except av.FFmpegError as error:
            raise ValueError(f"the audio is damaged ({error.strerror})") from None

    def _frames_from(self, timestamp: int) -> Iterator[av.AudioFrame]:
        self._file.seek(timestamp, stream=self._track)
        if not self.is_reusable:
            return self._file.decode(self._track)
        # A new decoder: AAC's draws random numbers, so a used one would make a clip depend on the last.
        decoder: Any = av.CodecContext.create(self._track.codec_context.name, "r")
        for setting in ("extradata", "sample_rate", "layout"):
            setattr(decoder, setting, getattr(self._track.codec_context, setting))
        return (frame for packet in self._file.demux(self._track) for frame in decoder.decode(packet))


_idle: dict[tuple[object, ...], _Container] = {}
_lock = Lock()


@contextmanager
def open_container(path: Path, offset: float) -> Iterator[_Container]:
    """The file, for the caller alone to read once from `offset`. A bad one raises `ValueError`."""
    seeks = offset > _FIRST_SEEK_SECONDS
    status = path.stat()
    # A file that has changed is opened again, and a forked process must not share its parent's position.
    key = (path, status.st_ino, status.st_size, status.st_mtime_ns, os.getpid())
    with _lock:
        idle = _idle.pop(key, None) if seeks else None
    container = idle or _Container(path)
    with ExitStack() as stack:
        stack.push(container.closing)
        yield container
        with _lock:
            if seeks and container.is_reusable and key not in _idle:
                stack.pop_all()
                _idle[key] = container
            if len(_idle) > _FILES_KEPT_OPEN:
                _idle.pop(next(iter(_idle))).closing.close()
