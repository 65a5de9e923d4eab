"""Finding the clips that share audio with others, even where their files have been copied or renamed."""

import logging
import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import accumulate
from pathlib import Path

from newaconf.audio import Clip
from newaconf.utils.errors import first_few
from newaconf.utils.files import file_sha256

logger = logging.getLogger(__name__)

_ROUNDING_SECONDS = 0.001  # Clips that only touch do not overlap, though their sums are not exact.
_NUDGE_SECONDS = 0.25  # A boundary that was moved by less than this has taken no speech from its neighbour.

# A clip's offset, duration and channel.
ClipSpan = tuple[float, float | None, int | None]
# The spans of each recording, which is named by its size and hash so that it is known wherever it is copied.
ClipRecord = Mapping[str, Sequence[ClipSpan]]


class SpanIndex:
    """The spans of one recording, sorted so that each of its clips need not be compared with all of them."""

    def __init__(self, spans: Sequence[ClipSpan]) -> None:
        self._spans = sorted(enumerate(spans), key=lambda numbered: numbered[1][0])
        self._starts = [offset for _, (offset, _, _) in self._spans]
        self._latest_ends = list(accumulate((_end(span) for _, span in self._spans), max))

    def sharing_speech(self, span: ClipSpan) -> list[int]:
        """Return the positions of the spans that overlap `span` by more than a corrected boundary would."""
        return [position for position, other in self._near(span) if _share_speech(span, other)]

    def overlaps(self, span: ClipSpan) -> bool:
        return any(_shared_seconds(span, other) > _ROUNDING_SECONDS for _, other in self._near(span))

    def _near(self, span: ClipSpan) -> list[tuple[int, ClipSpan]]:
        return self._spans[bisect_right(self._latest_ends, span[0]) : bisect_left(self._starts, _end(span))]


def overlapping(clips: Sequence[Clip], others: Iterable[Clip]) -> list[bool]:
    """Tell for each clip whether it overlaps one of `others`, in the same file or a byte-identical copy."""
    size, digest = cache(_file_size), cache(file_sha256)
    others = list(others)
    if missing := {str(other.path) for other in others if size(other.path) is None}:
        logger.warning("Cannot read %s, so copies cannot be recognised.", first_few(sorted(missing)))
    # Only files whose size occurs on both sides need to be read.
    sizes = ({size(clip.path) for clip in clips} & {size(other.path) for other in others}) - {None}
    spans: dict[str, list[ClipSpan]] = defaultdict(list)
    for other in others:
        if size(other.path) in sizes:
            spans[digest(other.path)].append(_span(other))
    index = cache(lambda name: SpanIndex(spans[name]))
    return [size(clip.path) in sizes and index(digest(clip.path)).overlaps(_span(clip)) for clip in clips]


def record_clips(clips: Iterable[Clip], *earlier: ClipRecord) -> ClipRecord:
    """Return the `earlier` records as one, with these clips added. It holds no path, text or speaker."""
    key = cache(_recording_key)
    spans: dict[str, set[ClipSpan]] = defaultdict(set)
    for record in earlier:
        for name, recorded in record.items():  # JSON gives the spans back as lists.
            spans[name] |= {(offset, duration, channel) for offset, duration, channel in recorded}
    for clip in clips:
        spans[key(clip.path)].add(_span(clip))
    return {name: sorted(spans[name], key=str) for name in sorted(spans)}


def overlapping_record(clips: Sequence[Clip], record: ClipRecord) -> list[bool]:
    """Tell for each clip whether it shares speech with one that `record_clips` was given."""
    size, key = cache(_file_size), cache(_recording_key)
    sizes = {name.partition(":")[0] for name in record}  # Only files of these sizes need to be read.
    index = cache(lambda name: SpanIndex(record.get(name, ())))
    return [
        bool(record)
        and str(size(clip.path)) in sizes
        and bool(index(key(clip.path)).sharing_speech(_span(clip)))
        for clip in clips
    ]


def _share_speech(one: ClipSpan, other: ClipSpan) -> bool:
    halves = (duration / 2 for _, duration, _ in (one, other) if duration is not None)
    return _shared_seconds(one, other) > min([_NUDGE_SECONDS, *halves])


def _shared_seconds(*spans: ClipSpan) -> float:
    if len({channel for _, _, channel in spans} - {None}) > 1:
        return 0.0
    return min(map(_end, spans)) - max(offset for offset, _, _ in spans)


def _end(span: ClipSpan) -> float:
    offset, duration, _ = span
    return math.inf if duration is None else offset + duration


def _span(clip: Clip) -> ClipSpan:
    return clip.offset, clip.duration, clip.channel


def _recording_key(path: Path) -> str:
    return f"{_file_size(path)}:{file_sha256(path)[:16]}"


def _file_size(path: Path) -> int | None:
    """Return None unless the file can be read."""
    try:
        if not path.is_file():  # Opening a pipe would wait for its writer.
            return None
        with path.open("rb") as stream:
            return stream.seek(0, 2)
    except (OSError, ValueError):
        return None
