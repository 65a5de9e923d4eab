"""Batches of clips of similar length, so that little of each is padding."""

from collections.abc import Iterable, Sequence

import numpy as np

# Lengths are blurred by this share before sorting, so that a clip meets new companions in each epoch.
_LENGTH_BLUR = 0.05


def sorted_batches(seconds: Sequence[float], max_seconds: float, max_clips: int | None) -> list[list[int]]:
    """Indices into `seconds`, shortest first. `max_seconds` counts the padding too."""
    return _fill(np.argsort(seconds, kind="stable").tolist(), seconds, max_seconds, max_clips)


def shuffled_batches(
    seconds: Sequence[float],
    max_seconds: float,
    max_clips: int | None,
    random: np.random.Generator,
    parts: int = 1,
) -> list[list[int]]:
    """Like `sorted_batches`, for one epoch of training: in random order, and different each time.

    A batch can be dealt out in `parts`, of which none is empty and each keeps to the limits.
    """
    blurred = np.asarray(seconds) * random.uniform(1 - _LENGTH_BLUR, 1 + _LENGTH_BLUR, len(seconds))
    batches = _fill(np.argsort(blurred, kind="stable").tolist(), seconds, max_seconds, max_clips, parts)
    if len(batches[-1]) < parts:  # Too few to go round, so some parts of the batch before get one more.
        batches[-2:] = [[*batches[-2], *batches[-1]]]
    random.shuffle(batches)
    return batches


def _fill(
    order: Iterable[int], seconds: Sequence[float], max_seconds: float, max_clips: int | None, parts: int = 1
) -> list[list[int]]:
    batches: list[list[int]] = [[]]
    longest = 0.0
    for index in order:
        longest, clips = max(longest, seconds[index]), len(batches[-1]) // parts
        if clips and (clips == max_clips or longest * (clips + 1) > max_seconds):
            batches.append([])
            longest = seconds[index]
        batches[-1].append(index)
    return [batch for batch in batches if batch]
