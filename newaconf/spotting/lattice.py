"""A clip's CTC output as a lattice: the few likely symbols of each frame, which are all spotting needs."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from newaconf.audio import AudioError, Clip
from newaconf.audio.segmentation import Window
from newaconf.inference import map_speech
from newaconf.model import CtcModel, Encoded, Precision

# An arc is a symbol on the frame that begins `time` milliseconds into the clip. Its `cost` is how far its
# log-probability lies below the frame's best. Frames are in order, and each has its best arc first.
ARC = np.dtype([("time", "<u4"), ("symbol", "<i4"), ("cost", "u1")])
Lattice = NDArray[np.void]

# These two symbols stand beside the tokenizer's pieces. A pause is put on both sides of a stretch of speech.
BLANK, PAUSE = -1, -2
STEPS_PER_NAT = 8
MAX_ARCS, MAX_NATS = 8, 8.0  # Of one frame.


def compute_lattices(
    model: CtcModel, clips: Sequence[Clip], batch_size: int, precision: Precision | None = None
) -> Iterator[Lattice | AudioError]:
    """Yield each clip's lattice or its error, in order. The audio is cut as it is for a transcript."""

    def to_lattices(encoded: Encoded) -> list[Lattice]:
        rows = zip(model.log_probs(encoded.frames), encoded.lengths.tolist(), strict=True)
        return [prune(log_probs[:length], model.frame_seconds) for log_probs, length in rows]

    for parts in map_speech(model, clips, to_lattices, batch_size, precision):
        yield parts if isinstance(parts, AudioError) else join(parts)


def prune(log_probs: Tensor, frame_seconds: float) -> Lattice:
    """The lattice of log-probabilities [frames, pieces + 1], blank last."""
    best = log_probs.topk(min(MAX_ARCS, log_probs.shape[1]))
    nats, symbols = (best.values[:, :1] - best.values).numpy(force=True), best.indices.numpy(force=True)
    symbols[symbols == log_probs.shape[1] - 1] = BLANK
    is_kept = nats <= MAX_NATS
    is_silent = (symbols[:, 0] == BLANK) & (is_kept.sum(1) == 1)
    is_kept[1:][is_silent[1:] & is_silent[:-1]] = False  # One frame stands for a run of sure blanks.

    lattice = np.empty(is_kept.sum(), ARC)
    lattice["time"] = np.rint(1000 * frame_seconds * is_kept.nonzero()[0])
    lattice["symbol"], lattice["cost"] = symbols[is_kept], np.ceil(STEPS_PER_NAT * nats[is_kept])
    return lattice


def join(parts: Sequence[tuple[Window, Lattice]]) -> Lattice:
    """One lattice from those of a clip's windows, less the context that the windows share."""
    joined = [np.empty(0, ARC)]
    for window, lattice in parts:
        start, first, last, end = (round(1000 * seconds) for seconds in window)
        shifted = lattice.copy()
        shifted["time"] += start
        if start == first:
            joined.append(np.array([(first, PAUSE, 0)], ARC))
        own = shifted[shifted["time"] >= first]
        joined += [own, np.array([(last, PAUSE, 0)], ARC)] if last == end else [own[own["time"] < last]]
    return np.concatenate(joined)


def frame_starts(lattice: Lattice) -> NDArray[np.int64]:
    """The index of each frame's first arc. A pause is a frame of its own, whatever its time."""
    is_pause = lattice["symbol"] == PAUSE
    is_first = np.ones(len(lattice), bool)
    is_first[1:] = (lattice["time"][1:] != lattice["time"][:-1]) | is_pause[1:] | is_pause[:-1]
    return np.flatnonzero(is_first)
