"""Whether a WAV file is as long as its header says. A recorder that loses power leaves the two apart."""

import os
import re
import struct
from typing import BinaryIO, Literal

_MOST_CHUNKS = 100
_FIRST_PLACEHOLDER = 0x7FFF0000  # A program that writes to a pipe states a size of 2 or 4 GiB.
_SLACK_BYTES = 2048  # Some writers count the header in, or pad the file.
_CHUNK = re.compile(rb"\0?(?:ID3|TAG|APETAGEX|[\w ]{4}(?P<size>....))", re.DOTALL)


def length_fault(stream: BinaryIO) -> Literal["more audio", "less audio"] | None:
    """What a WAV file holds, against what its header says. The stream is left at its start."""
    try:
        stated = _stated_audio(stream)
        if stated is None:
            return None
        start, size = stated
        spare = stream.seek(0, os.SEEK_END) - start - size
        if spare < -_SLACK_BYTES and not _FIRST_PLACEHOLDER <= size < 2**32:
            return "less audio"
        return "more audio" if spare > _SLACK_BYTES and _is_audio(stream, start + size, spare) else None
    finally:
        stream.seek(0)


def _stated_audio(stream: BinaryIO) -> tuple[int, int] | None:
    """The first byte of the samples and their size, if it is a WAV or RF64 file."""
    header = stream.read(36)
    if header[:4] not in (b"RIFF", b"RF64") or header[8:12] != b"WAVE":
        return None
    stream.seek(12)
    for _ in range(_MOST_CHUNKS):
        name, size = struct.unpack("<4sI", stream.read(8).ljust(8, b"\0"))
        if name == b"data":
            return stream.tell(), int.from_bytes(header[28:], "little") if header[12:16] == b"ds64" else size
        stream.seek(size + size % 2, os.SEEK_CUR)
    return None


def _is_audio(stream: BinaryIO, start: int, size: int) -> bool:
    """Whether the bytes that end a file are neither metadata nor padding."""
    stream.seek(start)
    first = stream.read(_SLACK_BYTES)
    stream.seek(-_SLACK_BYTES, os.SEEK_END)
    if chunk := _CHUNK.match(first):
        return int.from_bytes(chunk["size"] or b"", "little") > size
    return any(first) or any(stream.read(_SLACK_BYTES))
