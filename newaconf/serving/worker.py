"""The queue of uploads, and the thread that transcribes them.

It takes one at a time, with all the cores. So no request can change another's result, and the memory that is
needed does not grow with their number.
"""

import logging
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO, NamedTuple

from newaconf.audio import AudioError, Clip, TooLong, is_named_as_audio, stream_audio
from newaconf.decode import Transcript
from newaconf.utils.progress import watching

Transcribe = Callable[[Path, str | None], Transcript]  # From a recording and its number of speakers.

_MEASURING_RATE = 4000


class Stopped(Exception):
    """The client has gone, or the server is closing."""


class Result(NamedTuple):
    """A transcript, and the recording that it is of. `name` is the user's, and `path` is soon deleted."""

    transcript: Transcript
    warnings: list[str]
    name: str
    path: Path
    seconds: float


@dataclass(eq=False)
class Job:
    """One upload. `render` makes the answer from its result, while the recording is still there."""

    upload: BinaryIO
    name: str
    speakers: str | None
    render: Callable[[Result], Any]
    stage: str = "Starting"
    share: float | None = None  # Of this stage, if that is known.
    seconds: float | None = None
    is_wanted: bool = True
    answer: Future[Any] = field(init=False)


class Worker:
    """Runs jobs in the order in which they came. Only one thread may call `queued` and `ahead_of`."""

    def __init__(self, transcribe: Transcribe, max_minutes: float) -> None:
        self.max_minutes = max_minutes
        self._transcribe = transcribe
        self._thread = ThreadPoolExecutor(1)
        self._jobs: list[Job] = []
        self._is_closing = False

    @contextmanager
    def queued(self, job: Job) -> Iterator[Job]:
        """Start `job` when its turn comes. On leaving the block, whatever remains of it is given up."""
        if self._is_closing:
            raise Stopped
        job.answer = self._thread.submit(self._run, job)
        self._jobs.append(job)
        try:
            yield job
        finally:
            job.is_wanted = False
            self._jobs.remove(job)

    def ahead_of(self, job: Job) -> int:
        return sum(not other.answer.done() for other in self._jobs[: self._jobs.index(job)])

    def close(self) -> None:
        """Stop every job, and return once no recording is left on the disk."""
        self._is_closing = True
        self._thread.shutdown()

    def _run(self, job: Job) -> Any:
        report = partial(self._report, job)
        report("Reading the recording", 0, None)
        with TemporaryDirectory(prefix="newaconf-upload-") as folder, watching(report):
            # A format without a header is known only by its suffix.
            suffix = Path(job.name).suffix if is_named_as_audio(Path(job.name)) else ""
            path = Path(folder, f"recording{suffix}")
            with job.upload, path.open("wb") as copy:
                shutil.copyfileobj(job.upload, copy)
            try:
                with closing(_Warnings(path, job.name)) as warnings:
                    job.seconds = self._measure(job, path)
                    transcript = self._transcribe(path, job.speakers)
                return job.render(Result(transcript, warnings.messages, job.name, path, job.seconds))
            except AudioError as error:
                failure: Exception = type(error)(str(error).replace(str(path), job.name))
            except Stopped:
                failure = Stopped()
        # These are new errors, because the old ones' tracebacks hold the file open and its samples in memory.
        raise failure

    def _measure(self, job: Job, path: Path) -> float:
        """Decode the recording as far as the limit, since a few kilobytes can hold hours of silence."""
        samples = 0
        for block in stream_audio(Clip(path), _MEASURING_RATE):
            samples += len(block)
            self._report(job, job.stage, 0, None)
            if samples > 60 * self.max_minutes * _MEASURING_RATE:
                raise TooLong(f"{path}: it is longer than {self.max_minutes:g} minutes; cut it into parts")
        return samples / _MEASURING_RATE

    def _report(self, job: Job, stage: str, count: float, total: float | None) -> None:
        """Note how far a job is, and stop one that nobody waits for. A bar with no total counts seconds."""
        if self._is_closing or not job.is_wanted:
            raise Stopped
        total = total or job.seconds
        job.stage, job.share = stage, min(count / total, 1) if total else None


class _Warnings(logging.Handler):
    """Collects what the library logs about the file at `path`, such as that it is cut off."""

    def __init__(self, path: Path, name: str) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []
        self._path, self._shown = str(path), name
        logging.getLogger("newaconf").addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        if self._path in (message := record.getMessage()):
            self.messages.append(message.replace(self._path, self._shown))

    def close(self) -> None:
        logging.getLogger("newaconf").removeHandler(self)
        super().close()
