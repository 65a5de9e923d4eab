"""Sharing work out among processes: each takes the next item when it is free, and the first gets the results.

The processes meet only in their store, and wait by polling it, so no wait can time out.
"""

import logging
import pickle
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from logging.handlers import QueueHandler
from queue import SimpleQueue
from typing import Any, TypeVar

from torch.distributed import DistError

from newaconf.utils.errors import UserError
from newaconf.utils.processes import REPORTED_ERRORS, Process

logger = logging.getLogger(__name__)

Item = TypeVar("Item")
Result = TypeVar("Result")

_POLL_SECONDS = 0.05
_PULSE_SECONDS = 5.0
_PATIENCE_SECONDS = 300.0  # With no pulse for this long, the other processes are taken for lost.
_CHUNK_BYTES = 4 << 20  # torch's store refuses a value of over 8 MiB.


class WorkQueue:
    """The first process calls `map`, at most once, and then `close`. Each of the others calls `serve`."""

    def __init__(self, process: Process) -> None:
        assert process.store is not None
        self._store, self._rank = process.store, process.rank
        self._received = dict.fromkeys(range(1, process.world_size), 0)  # How many results, from each rank.

    def map(
        self, work: Callable[[Item], Result], items: Mapping[int, Item], briefing: object
    ) -> Iterator[tuple[int, Result]]:
        """Yield the key and the result of each item as it is done, here or elsewhere. They start in order."""
        self._put("job", (briefing, items, logging.getLogger("newaconf").getEffectiveLevel()))
        missing = dict(items)
        for key in self._take_keys(items):
            yield key, work(missing.pop(key))
            yield from self._collect(missing)
        pulse, last_beat = 0, time.monotonic()
        while missing and time.monotonic() - last_beat < _PATIENCE_SECONDS:
            time.sleep(_POLL_SECONDS)
            yield from self._collect(missing)
            if (latest := self._store.add("pulse", 0)) != pulse:
                pulse, last_beat = latest, time.monotonic()
        if missing:
            logger.warning("Another process has stopped answering, so the first one does its work.")
            yield from ((key, work(item)) for key, item in missing.items())

    def close(self) -> None:
        """Let the other processes end."""
        self._store.set("closed", "")

    def serve(self, start: Callable[[Any], Callable[[Any], object]]) -> None:
        """Work until the queue is closed. `start` makes the function for an item, given the briefing."""
        try:
            while not (self._has("job") or self._has("closed")):
                time.sleep(_POLL_SECONDS)
            if not self._has("closed"):
                for number, outcome in enumerate(self._outcomes(start)):
                    self._put(f"outcome/{self._rank}/{number}", outcome)
        except DistError:
            raise UserError("The first process has gone. Run the command again to go on.") from None
        # A machine that left early might take torchrun's store with it.
        with suppress(DistError):
            while not self._has("closed"):
                time.sleep(_POLL_SECONDS)

    def _outcomes(self, start: Callable[[Any], Callable[[Any], object]]) -> Iterator[object]:
        """For each item that this process takes, its key, its result and its log. An error comes last."""
        briefing, items, log_level = self._get("job")
        try:
            work = start(briefing)
            with self._pulsing():
                for key in self._take_keys(items):
                    with _kept_log(log_level) as records:
                        result = work(items[key])
                    yield key, result, records
        except REPORTED_ERRORS as error:
            yield error

    def _take_keys(self, items: Mapping[int, object]) -> Iterator[int]:
        keys = list(items)
        while not self._has("closed") and (taken := self._store.add("taken", 1)) <= len(keys):
            yield keys[taken - 1]

    def _collect(self, missing: dict[int, Any]) -> Iterator[tuple[int, Any]]:
        """Yield the results that have arrived, and strike them from `missing`."""
        for rank in self._received:
            while self._has(name := f"outcome/{rank}/{self._received[rank]}"):
                self._received[rank] += 1
                if isinstance(outcome := self._get(name, delete=True), Exception):
                    raise outcome
                key, result, records = outcome
                for record in records:
                    logging.getLogger(record.name).handle(record)
                del missing[key]
                yield key, result

    @contextmanager
    def _pulsing(self) -> Iterator[None]:
        """Show that this process is at work. torchrun does not notice when another machine dies."""
        has_ended = threading.Event()

        def beat() -> None:
            with suppress(DistError):
                while not has_ended.wait(_PULSE_SECONDS):
                    self._store.add("pulse", 1)

        threading.Thread(target=beat, daemon=True).start()
        try:
            yield
        finally:
            has_ended.set()

    def _has(self, name: str) -> bool:
        return self._store.check([name])

    def _put(self, name: str, value: object) -> None:
        """The number of chunks is stored last, so that a value is found only when it is whole."""
        data, store = pickle.dumps(value), self._store
        starts = range(0, len(data), _CHUNK_BYTES)
        for number, start in enumerate(starts):
            store.set(f"{name}/{number}", data[start : start + _CHUNK_BYTES])  # type: ignore[arg-type]
        store.set(name, str(len(starts)))

    def _get(self, name: str, delete: bool = False) -> Any:
        chunks = [f"{name}/{number}" for number in range(int(self._store.get(name)))]
        value = pickle.loads(b"".join(map(self._store.get, chunks)))
        for chunk in chunks if delete else ():
            self._store.delete_key(chunk)
        return value


@contextmanager
def _kept_log(level: int) -> Iterator[list[logging.LogRecord]]:
    """Instead of being shown, what the library logs in the block is in the list afterwards."""
    library = logging.getLogger("newaconf")
    records: list[logging.LogRecord] = []
    kept: SimpleQueue[logging.LogRecord] = SimpleQueue()
    handlers, propagate, old_level = library.handlers, library.propagate, library.level
    library.handlers, library.propagate = [QueueHandler(kept)], False
    library.setLevel(level)
    try:
        yield records
    finally:
        library.handlers, library.propagate = handlers, propagate
        library.setLevel(old_level)
    records += [kept.get() for _ in range(kept.qsize())]
