"""An archive is transcribed in parts, which are what processes share out and what survives a kill.

The parts do not depend on the number of processes, so neither do their batches, and the results agree to
the last digit.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import chain
from typing import TypeVar

from newaconf.audio import Clip, estimate_seconds
from newaconf.decode import Transcript
from newaconf.inference.batches import POOL_SECONDS
from newaconf.inference.transcriber import Transcriber
from newaconf.utils.progress import progress_bar
from newaconf.utils.work_queue import WorkQueue

Item = TypeVar("Item")


def split_into_parts(
    items: Sequence[Item], clips_of: Callable[[Item], Sequence[Clip]], part_seconds: float = POOL_SECONDS
) -> list[list[Item]]:
    """Runs of items, each of which but the last holds at least `part_seconds` of audio."""
    parts: list[list[Item]] = []
    seconds = part_seconds
    for item in items:
        if seconds >= part_seconds:
            parts.append([])
            seconds = 0.0
        parts[-1].append(item)
        seconds += _seconds(clips_of(item))
    return parts


def transcribe_parts(
    transcriber: Transcriber,
    parts: Sequence[Sequence[Clip]],
    queue: WorkQueue | None,
    skip: Collection[int] = (),
) -> Iterator[tuple[int, list[Transcript]]]:
    """Yield the number and the transcripts of each part as it is done, but for the numbers in `skip`."""
    left = {number: part for number, part in enumerate(parts) if number not in skip}
    done: Iterator[tuple[int, list[Transcript]]]
    if queue and len(left) > 1:
        # The longest go first, so that no process is left with a long recording when the rest have ended.
        longest_first = dict(sorted(left.items(), key=lambda each: -_seconds(each[1])))
        done = queue.map(transcriber, longest_first, transcriber.briefing(chain(*left.values())))
    else:
        done = ((number, transcriber(part)) for number, part in left.items())
    with progress_bar("All clips", sum(map(len, parts))) as advance:
        if len(parts) > 1:  # One part has a bar of its own.
            advance(sum(len(parts[number]) for number in skip))
        for number, transcripts in done:
            yield number, transcripts
            advance(len(transcripts))


def _seconds(clips: Sequence[Clip]) -> float:
    return sum(map(estimate_seconds, clips))
