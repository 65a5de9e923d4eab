"""From each speaker's score in each frame of the VAD, to turns."""

from collections.abc import Callable
from functools import cache

import numpy as np
from numpy.typing import NDArray

from newaconf.audio.segmentation import runs
from newaconf.audio.vad import FRAME_SECONDS
from newaconf.formats import Turn

Floats = NDArray[np.floating]
Indices = NDArray[np.int64]
Mask = NDArray[np.bool_]

# In frames. A turn takes at most this much of the silence before and after it.
_MAX_LEAD, _MAX_TAIL = 32, 16


def best_path(scores: Floats, change_costs: Floats) -> Indices:
    """The speaker of each frame, by Viterbi, from `scores` [frames, speakers].

    `change_costs` [frames] are paid wherever a frame has another speaker than the one before it.
    """
    path, stays = np.empty(len(scores), np.int64), np.empty(scores.shape, np.bool_)
    arrays = np.ascontiguousarray(scores, np.float32), np.ascontiguousarray(change_costs, np.float64)
    _compiled_viterbi()(*arrays, np.zeros(scores.shape[1]), stays, path)
    return path


@cache
def _compiled_viterbi() -> Callable[..., None]:
    from newaconf.utils.compiling import compiled  # numba is slow to load.

    return compiled("the search for speakers' turns")(_viterbi)


def _viterbi(scores: Floats, change_costs: Floats, totals: Floats, stays: Mask, path: Indices) -> None:
    """Fill `path`, which first holds the speaker who leads after each frame."""
    leader = 0
    for frame in range(len(scores)):
        changed, leader = totals[leader] - change_costs[frame], 0
        for each in range(len(totals)):
            stays[frame, each] = totals[each] >= changed
            totals[each] = max(totals[each], changed) + scores[frame, each]
            leader = each if totals[each] > totals[leader] else leader
        path[frame] = leader
    for frame in range(len(scores) - 1, 0, -1):
        if stays[frame, path[frame]]:
            path[frame - 1] = path[frame]


def without_gaps(chosen: Mask, shortest: int) -> Mask:
    """Choose also the frames of each gap that is under `shortest` frames long."""
    filled = chosen.copy()
    for stop, start in runs(chosen).ravel()[1:-1].reshape(-1, 2).tolist():
        filled[stop:start] = start - stop < shortest
    return filled


def to_turns(speaks: Mask, *, by_channel: bool = False) -> list[Turn]:
    """The turns in `speaks` [speakers, frames], in order. Speakers are numbered from 1, by their rows.

    A silence is shared between the turns on either side. The later gets more, since the VAD is late.
    """
    held, length = speaks.copy(), speaks.shape[1]
    for start, stop in runs(speaks.sum(0) == 0).tolist():
        middle = start + (stop - start) // 3 if start and stop < length else stop if start else 0
        if start:
            held[:, start : min(middle, start + _MAX_TAIL)] = speaks[:, start - 1, None]
        if stop < length:
            held[:, max(middle, stop - _MAX_LEAD) : stop] = speaks[:, stop, None]
    turns = (
        Turn(start, end, f"speaker {number}", number if by_channel else None)
        for number, own in enumerate(held, 1)
        for start, end in (runs(own) * FRAME_SECONDS).round(3).tolist()
    )
    return sorted(turns, key=lambda turn: turn.start)
