"""Merging the small batches of a step into a few passes, since a GPU's host takes as long over any pass.

Each batch keeps its own batch-norm statistics, so merging changes neither the loss nor the gradient. It can
therefore follow the GPU's memory, and need not be the same when a run resumes.
"""

from collections.abc import Callable, Sequence

import torch

from newaconf.data import sorted_batches
from newaconf.train.dataset import Pass

_MAX_PASS_SECONDS = 600.0  # This much audio should keep any GPU busy, and more would only add padding.
_SHARE_OF_FREE_MEMORY = 0.5
_BYTES_TO_COME_FOR_A_PARAMETER = 16  # Its gradient, two moments and the optimizer's workspace.


def merge_batches(
    batches: list[list[int]], seconds: Sequence[float], clips: int, max_seconds: float
) -> list[Pass]:
    """Merge batches of similar length that have exactly `clips` items. `max_seconds` counts the padding."""
    full = [batch for batch in batches if len(batch) == clips]
    padded_seconds = [clips * max(seconds[number] for number in batch) for batch in full]
    passes = [[full[index] for index in each] for each in sorted_batches(padded_seconds, max_seconds, None)]
    return passes + [[batch] for batch in batches if len(batch) != clips]


def seconds_that_fit(
    rehearse: Callable[[], None], seconds: float, parameters: int, device: torch.device
) -> float:
    """Return how much audio a pass may have, by the memory that `rehearse` takes for `seconds` of it.

    It should rehearse the longest clips, since a second of those needs the most. Only CUDA is measured.
    """
    if device.type != "cuda":
        return 0.0
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    rehearse()
    needed = torch.cuda.max_memory_allocated(device) - before
    free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - before
    room = _SHARE_OF_FREE_MEMORY * max(free - _BYTES_TO_COME_FOR_A_PARAMETER * parameters, 0)
    return min(seconds * room / max(needed, 1), _MAX_PASS_SECONDS)
