"""Threads that each compute on one core.

torch would share every operation out among all cores. That gains little with small tensors, and threads that
all do it get in each other's way.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from threading import Thread
from typing import Any

import torch


@contextmanager
def map_on_cores(threads: int) -> Iterator[Callable[..., Iterator[Any]]]:
    """Yield a `map` that runs in this many such threads. With none, it is the plain one."""
    if not threads:
        yield map
        return
    executor = ThreadPoolExecutor(threads, initializer=one_core_initializer())
    try:
        yield executor.map
    finally:
        executor.shutdown(cancel_futures=True)


def one_core_initializer() -> Callable[[], None]:
    """A function for a new thread to call. It gives that thread one core, and changes no other's count."""
    return partial(_use_one_core, torch.get_num_threads())


def _use_one_core(default: int) -> None:
    if torch.get_num_threads() == default == 1:  # Asking also keeps torch from applying the default later.
        return
    torch.set_num_threads(1)
    # That also set the count which new threads start with. Setting it back from here would undo both.
    other = Thread(target=torch.set_num_threads, args=(default,))
    other.start()
    other.join()
