"""Replaying a search's step from a CUDA graph, which saves launching each of its many small kernels."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch

from newaconf.utils.errors import first_line

logger = logging.getLogger(__name__)

Step = Callable[[], None]

# A capture that has failed will fail again, and each failure may leave torch's own state untidy.
_cannot_capture: set[torch.device] = set()
_one_capture_at_a_time = threading.Lock()  # torch allows no more in a process.


class GraphedStep:
    """Each call runs `step` once: from a CUDA graph where that can be done, and otherwise as it is.

    A graph repeats the kernels of one run, on the same memory, and none of its Python. So `step` must keep
    its state in tensors of `device` that it changes in place. It must not read a value from the device, copy
    one to it, or use a shape that changes. Under autocast, the cache of cast weights must be off.
    """

    def __init__(self, step: Step, device: torch.device) -> None:
        self._step, self._device = step, device
        self._next: Step | None = None if device.type == "cuda" else step

    def __call__(self) -> None:
        if self._next is None:
            self._next = _run_and_capture(self._step, self._device)
        else:
            self._next()


def _run_and_capture(step: Step, device: torch.device) -> Step:
    """Run `step` once, and return the quickest way to run it again."""
    if device in _cannot_capture:
        step()
        return step
    with _one_capture_at_a_time, _on_side_stream(device) as stream:
        step()  # Libraries set themselves up on their first use of each stream, and a capture forbids that.
        try:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                step()
        except RuntimeError as error:  # A capture records kernels and runs none, so the state is as it was.
            _cannot_capture.add(device)
            reason = first_line(error)
            logger.warning("CUDA graph capture failed, so the search runs more slowly without it: %s", reason)
            return step
    return graph.replay


@contextmanager
def _on_side_stream(device: torch.device) -> Iterator[torch.cuda.Stream]:
    """Work on another stream than the default one, which cannot be captured, but in order with it.

    The stream is put back even after a failed capture, where `torch.cuda.graph` leaves its own in place.
    """
    with torch.cuda.device(device):
        main, side = torch.cuda.current_stream(), _side_stream(device)
        side.wait_stream(main)
        with torch.cuda.stream(side):
            yield side
        main.wait_stream(side)


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One is enough, and cuBLAS keeps a workspace for each that it has seen."""
    return torch.cuda.Stream(device)
