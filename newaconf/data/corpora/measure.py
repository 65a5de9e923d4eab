"""The lengths of many clips, found by decoding a few at a time."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import TypeVar

from newaconf.audio.read import AudioError, Clip, measure_seconds
from newaconf.progress import track

Item = TypeVar("Item")
Result = TypeVar("Result")

_THREADS = 4
_ITEMS_IN_MEMORY = 64


def seconds_or_fault(clip: Clip, embedded: bytes | None = None) -> float | str:
    """The length of the clip, or of the file whose bytes are `embedded`; or else why it cannot be used."""
    if embedded is not None:
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(folder, "clip")
            copy.write_bytes(embedded)
            return seconds_or_fault(Clip(copy))
    try:
        return measure_seconds(clip)
    except AudioError as error:
        return str(error).removeprefix(f"{clip}: ")


def in_threads(measure: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map` under a progress bar. Unlike a pool's own, it does not take in all the items at once."""
    remaining = track(items, "Measuring audio")
    with ThreadPoolExecutor(_THREADS) as pool:
        while batch := list(islice(remaining, _ITEMS_IN_MEMORY)):
            yield from pool.map(measure, batch)
