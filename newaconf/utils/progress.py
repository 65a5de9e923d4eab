"""Long loops: progress bars on standard error, and threads that work ahead of the loop."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from operator import length_hint
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

Item = TypeVar("Item")
Result = TypeVar("Result")
Watcher = Callable[[str, float, float | None], None]  # It gets a bar's description, its count and its total.

console = Console(stderr=True)
_watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    """Report this thread's progress to `watcher`, in place of bars. It may raise to stop the work."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


@contextmanager
def progress_bar(description: str, total: int | None) -> Iterator[Callable[[float], None]]:
    """Yield a function that advances a bar. The bar vanishes at the end, and never reaches a log file."""
    progress = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not (console.is_terminal or console.is_jupyter),
    )
    task = progress.add_task(description, total=total)
    watcher = _watcher.get()

    def advance(amount: float) -> None:
        progress.advance(task, amount)
        if watcher:
            watcher(description, progress.tasks[0].completed, total)
        elif not progress.finished:  # Work that is done in one step needs no bar.
            progress.start()

    try:
        yield advance
    finally:
        if progress.live.is_started:
            progress.stop()


def track(
    items: Iterable[Item],
    description: str,
    total: int | None = None,
    size: Callable[[Item], float] = lambda _: 1,
) -> Iterator[Item]:
    """Yield `items`, with a bar that counts each by its `size`."""
    with progress_bar(description, total or length_hint(items) or None) as advance:
        for item in items:
            yield item
            advance(size(item))


def read_ahead(
    work: Callable[[Item], Result],
    items: Iterable[Item],
    threads: int,
    initializer: Callable[[], None] | None = None,
) -> Iterator[Result]:
    """`map(work, items)` in threads, which stay at most two results each ahead of the caller."""
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(threads, initializer=initializer) as pool:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
