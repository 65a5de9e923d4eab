"""The frames of AMR, the codec of telephone calls.

In a pause a phone sends a note of the background noise, and then empty frames (DTX). FFmpeg refuses both.
"""

from collections.abc import Iterator

FRAME_SECONDS = 0.02
# By FFmpeg's name for the codec, the bytes in a frame of each type of speech. The next type is the note.
SPEECH_BYTES = {"amr_nb": (13, 14, 16, 18, 20, 21, 27, 32), "amr_wb": (18, 24, 33, 37, 41, 47, 51, 59, 61)}

_NOTE_BYTES = 6
_LOST, _EMPTY = 14, 15


def split_frames(packet: bytes, codec: str) -> Iterator[bytes | None]:
    """Each frame of a packet, with None for one that holds no speech."""
    sizes, position = SPEECH_BYTES[codec], 0
    pauses = {len(sizes): _NOTE_BYTES, _LOST: 1, _EMPTY: 1}
    while position < len(packet):
        kind = packet[position] >> 3 & 15
        # Any other type is damage, which the decoder will report.
        size = pauses.get(kind) or (sizes[kind] if kind < len(sizes) else len(packet))
        yield None if kind in pauses else packet[position : position + size]
        position += size
