"""Decoding MP3, M4A and the other formats of phones and cameras, with FFmpeg.

To seek in an MP3, FFmpeg reads it from the start, and to open an M4A it reads an index of the whole. Done for
each clip of a long recording, either would take quadratic time. So the last few such files stay open.
"""

import math
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from threading import Lock
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from newaconf.utils.files import file_stamp

# FFmpeg also reads playlists, which would let a file make it open other files and URLs.
_FORMATS = (
    "aac,ac3,aiff,amr,ape,asf,au,avi,caf,dsf,dss,dts,dv,eac3,flac,flv,gsm,loas,matroska,mov,mp3,mpc,mpc8,mpeg,"
    "mpegts,mxf,nistsphere,ogg,oma,qcp,rm,shn,tak,tta,w64,wav,wv"
)
# How the usual formats begin. Such a file that does not open is damaged, and not of another format.
_SIGNATURES = re.compile(rb"....ftyp|(RIFF|RF64)....(WAVE|AVI )|fLaC|OggS|ID3|\x1aE\xdf\xa3|\Z", re.DOTALL)
_CONVERT = "convert it to WAV or FLAC"
_STATE_THEIR_LENGTH = ("flac", "matroska", "mov", "wv")
_TAGS = (b"ID3", b"TAG")  # They lie between MP3 files that were joined.
_SLACK_SECONDS = 0.25
_JITTER_SECONDS, _MAX_OVERLAP_SECONDS = 0.1, 1.0
_MAX_GAP_SECONDS = 600.0  # Or else a few bytes could stand for days of silence.
_SECONDS_BEFORE_SEEK = 1.0  # A lossy decoder needs the frames before the one that is wanted.
_FIRST_SEEK_SECONDS = 2.0  # A seek to the very start would misplace the delay that the encoder added.
_CODECS_KEPT_OPEN = ("aac", "mp3")
_FILES_KEPT_OPEN = 8

Block = tuple[int, NDArray[np.float32]]  # A rate, and samples of [time, channels].

_AMR_FRAME_SECONDS = 0.02
# The bytes in an AMR frame of each type of speech. The next type is a silence descriptor (SID).
_AMR_SPEECH_BYTES = {
    "amr_nb": (13, 14, 16, 18, 20, 21, 27, 32),
    "amr_wb": (18, 24, 33, 37, 41, 47, 51, 59, 61),
}
_AMR_SID_BYTES = 6
_AMR_LOST, _AMR_EMPTY = 14, 15


class _Container:
    """An open file, or the bytes `part` of it, and its first audio track. `closing` closes both."""

    def __init__(self, path: Path, part: range | None, ignore_length: bool) -> None:
        options = {"format_whitelist": _FORMATS} | ({"ignore_length": "1"} if ignore_length else {})
        with ExitStack() as stack:
            stream = stack.enter_context(path.open("rb", buffering=0))
            source: Any = f"subfile,,start,{part.start},end,{part.stop},,:file:{path}" if part else stream
            try:
                self._file = stack.enter_context(
                    av.open(source, "r", options=options, metadata_errors="ignore")
                )
            except (av.FFmpegError, OSError):
                if stream.seekable() and stream.seek(0) == 0 and _SIGNATURES.match(stream.read(12)):
                    raise ValueError("not an audio file, or a damaged one, or one that was cut off") from None
                raise ValueError(f"not an audio file, or of a format that is not read; {_CONVERT}") from None
            if not self._file.streams.audio:
                raise ValueError("not an audio file: it has no sound track")
            self._track = self._file.streams.audio[0]
            if self._track.codec_context is None:
                raise ValueError(f"its sound is in a format that is not read; {_CONVERT}")
            self._codec: str = self._track.codec.canonical_name
            self._tick = float(self._track.time_base or 1 / (self._track.rate or 1))
            self._origin = self._track.start_time or 0
            size = len(part) if part else os.fstat(stream.fileno()).st_size
            self._seconds, self._is_length_stated = self._length(size)
            self.is_reusable = self._codec in _CODECS_KEPT_OPEN
            self.closing = stack.pop_all()

    def blocks(self, offset: float, duration: float | None) -> Iterator[Block]:
        """The sound from `offset`, whose rate and channels may change on the way.

        `EOFError` follows the last block of a file that is cut off.
        """
        yielded = 0.0  # In seconds.
        try:
            for rate, position, block in self._positioned_blocks(offset):
                first = round(offset * rate)
                start = first + round(yielded * rate)
                stop = math.inf if duration is None else first + round(duration * rate)
                while start < (end := int(min(position, stop, start + rate))):
                    # Silence stands for what the recorder dropped.
                    yield rate, np.zeros((end - start, block.shape[1]), np.float32)
                    start = end
                if start < (end := int(min(position + len(block), stop))):
                    yield rate, block[start - position : end - position]
                    start = end
                if start >= stop:
                    return
                yielded = (start - first) / rate
        except av.FFmpegError as error:
            raise ValueError(f"the audio is damaged ({error.strerror})") from None

    def _positioned_blocks(self, offset: float) -> Iterator[tuple[int, int, NDArray[np.float32]]]:
        """Each block with its rate, and with the position of its first sample at that rate.

        Seeking and players go by the file's clock, so where the count of samples strays, the clock wins.
        """
        now, decoded, last_form = None if offset > _FIRST_SEEK_SECONDS else 0.0, 0.0, None
        for frame in self._frames(offset):
            seconds, rate = self._seconds_at(frame), frame.rate
            if now is None:
                now = seconds
            elif frame.pts is not None and abs(jump := seconds - now) > _JITTER_SECONDS:
                if jump < -_MAX_OVERLAP_SECONDS or seconds - offset > _MAX_GAP_SECONDS + 10 * decoded:
                    raise ValueError(f"its clock jumps near {now:.1f} s; save it again with an editor")
                now = seconds
            if (form := (frame.format.name, frame.layout, rate)) != last_form:
                to_float, last_form = av.AudioResampler(format="flt"), form
            for samples in _as_arrays(frame, to_float):
                position = round(now * rate)
                yield rate, position, samples
                now, decoded = (position + len(samples)) / rate, decoded + len(samples) / rate

    def _frames(self, offset: float) -> Iterator[av.AudioFrame]:
        """The frames from a little before `offset`. Damage fails if it leaves a gap after that."""
        end, is_broken = offset, False
        for frame in self._decode(offset - _SECONDS_BEFORE_SEEK if offset > _FIRST_SEEK_SECONDS else 0):
            if frame is None:
                is_broken = True
                continue
            begin = self._seconds_at(frame)
            # FLAC's parser skips damage without a word.
            if (is_broken or self._codec == "flac") and begin > end + 0.002:
                raise ValueError(f"the audio is damaged near {begin:.1f} s; save it again with an editor")
            end, is_broken = max(begin + frame.samples / frame.rate, offset), False
            yield frame
        if is_broken and not end:
            raise ValueError(f"none of its sound ({self._codec}) can be decoded; if it plays, {_CONVERT}")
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
        # FFmpeg guesses an unstated length from the size and the bit rate, so a longer one was stated.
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
        is_amr = self._codec in _AMR_SPEECH_BYTES and decoder.layout.nb_channels == 1
        try:
            if seconds:
                self._file.seek(self._origin + int(seconds / self._tick), stream=self._track)
            for packet in self._file.demux(self._track):
                try:
                    yield from self._decode_amr(decoder, packet) if is_amr else decoder.decode(packet)
                except av.FFmpegError:
                    if not bytes(packet).startswith(_TAGS):
                        yield None
        except av.FFmpegError:
            yield None

    def _decode_amr(self, decoder: Any, packet: av.Packet) -> Iterator[av.AudioFrame]:
        """A frame with no speech is as long as any other, and silent."""
        for number, data in enumerate(_split_amr_frames(bytes(packet), self._codec)):
            if data is None:
                silence = np.zeros((1, round(_AMR_FRAME_SECONDS * decoder.rate)), np.float32)
                frames = [av.AudioFrame.from_ndarray(silence, decoder.format.name, "mono")]
            else:
                frames = decoder.decode(av.Packet(data))
            for frame in frames:
                frame.rate = decoder.rate
                frame.pts = (packet.pts or 0) + round(number * _AMR_FRAME_SECONDS / self._tick)
                yield frame


_kept_open: dict[tuple[object, ...], _Container] = {}
_lock = Lock()


@contextmanager
def open_container(
    path: Path, offset: float, *, part: range | None, ignore_length: bool
) -> Iterator[_Container]:
    """Open a file for the caller alone to read once from `offset`. A bad file raises `ValueError`.

    With `ignore_length`, a WAV file is read to its end, whatever its header says.
    """
    seeks = offset > _FIRST_SEEK_SECONDS
    # A file that has changed is opened again, and a forked process must not share its parent's position.
    key = (path, part, file_stamp(path), os.getpid())
    with _lock:
        idle = _kept_open.pop(key, None) if seeks else None
    container = idle or _Container(path, part, ignore_length)
    with ExitStack() as stack:
        stack.push(container.closing)
        yield container
        with _lock:
            if seeks and container.is_reusable and key not in _kept_open:
                stack.pop_all()
                _kept_open[key] = container
            if len(_kept_open) > _FILES_KEPT_OPEN:
                _kept_open.pop(next(iter(_kept_open))).closing.close()


def _as_arrays(frame: av.AudioFrame, to_float: av.AudioResampler) -> Iterator[NDArray[np.float32]]:
    """A frame's samples, [time, channels]."""
    channels = frame.layout.nb_channels
    # Lossy codecs give floats already, and FFmpeg's conversion of so short a frame costs more than decoding.
    if frame.format.name == "fltp" and channels <= 2:
        samples = np.empty((frame.samples, channels), np.float32)
        planes: Any = frame.planes  # They are buffers, which their stubs do not say.
        for channel, plane in enumerate(planes):
            samples[:, channel] = np.frombuffer(plane, np.float32, frame.samples)
        yield samples
        return
    for converted in to_float.resample(frame):
        yield np.asarray(converted.to_ndarray(), np.float32).reshape(converted.samples, -1)


def _split_amr_frames(packet: bytes, codec: str) -> Iterator[bytes | None]:
    """Each frame of a packet of AMR, the codec of telephone calls, or None for one that holds no speech.

    In a pause a phone sends a silence descriptor and then empty frames (DTX). FFmpeg refuses both.
    """
    sizes, position = _AMR_SPEECH_BYTES[codec], 0
    pauses = {len(sizes): _AMR_SID_BYTES, _AMR_LOST: 1, _AMR_EMPTY: 1}
    while position < len(packet):
        kind = packet[position] >> 3 & 15
        # Any other type is damage, which the decoder will report.
        size = pauses.get(kind) or (sizes[kind] if kind < len(sizes) else len(packet))
        yield None if kind in pauses else packet[position : position + size]
        position += size
