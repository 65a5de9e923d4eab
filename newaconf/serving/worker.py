"""The queue of uploads, and the thread that transcribes them.

It takes one at a time, with all the cores. So no request can change another's result, and the memory that is
needed does not grow with their number.
"""

import logging
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from filelock import FileLock

from newaconf.audio import AudioError, Clip, TooLong, Transient, is_named_as_audio, stream_audio
from newaconf.decode import Transcript
from newaconf.utils.files import exclusive
from newaconf.utils.progress import watching

Transcribe = Callable[[Clip, str | None], Transcript]  # From a recording and its number of speakers.

_MEASURING_RATE = 4000
_FOLDER_PREFIX = "newaconf-upload-"


class Stopped(Exception):
    """The client has gone, or the server is closing."""


class Result(NamedTuple):
    """A transcript, and the recording that it is of, which has the user's name and is soon deleted."""

    transcript: Transcript
    warnings: list[str]
    recording: Clip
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
        _delete_leftovers()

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
        with _upload_folder() as folder, watching(report):
            # A format without a header is known only by its suffix.
            suffix = Path(job.name).suffix if is_named_as_audio(Path(job.name)) else ""
            recording = Clip(folder / f"recording{suffix}", transient=Transient(job.name))
            with job.upload, recording.path.open("wb") as copy:
                shutil.copyfileobj(job.upload, copy)
            try:
                with closing(_Warnings(job.name)) as warnings:
                    job.seconds = self._measure(job, recording)
                    transcript = self._transcribe(recording, job.speakers)
                return job.render(Result(transcript, warnings.messages, recording, job.seconds))
            except (AudioError, Stopped) as error:
                # A new error, because the old one's traceback holds the file open and its samples in memory.
                failure = type(error)(str(error))
        raise failure

    def _measure(self, job: Job, recording: Clip) -> float:
        """Decode the recording as far as the limit, since a few kilobytes can hold hours of silence."""
        samples = 0
        for block in stream_audio(recording, _MEASURING_RATE):
            samples += len(block)
            self._report(job, job.stage, 0, None)
            if samples > 60 * self.max_minutes * _MEASURING_RATE:
                raise TooLong(
                    f"{job.name}: it is longer than {self.max_minutes:g} minutes; cut it into parts"
                )
        return samples / _MEASURING_RATE

    def _report(self, job: Job, stage: str, count: float, total: float | None) -> None:
        """Note how far a job is, and stop one that nobody waits for. A bar with no total counts seconds."""
        if self._is_closing or not job.is_wanted:
            raise Stopped
        total = total or job.seconds
        job.stage, job.share = stage, min(count / total, 1) if total else None


@contextmanager
def _upload_folder() -> Iterator[Path]:
    """A private folder for one job. The lock beside it tells other servers that it is in use."""
    folder = Path(tempfile.gettempdir(), _FOLDER_PREFIX + uuid.uuid4().hex)
    with exclusive(folder.with_suffix(".lock"), folder):
        folder.mkdir(0o700)
        try:
            yield folder
        finally:
            shutil.rmtree(folder)


def _delete_leftovers() -> None:
    """Delete the upload of any server that was killed, which freed its lock."""
    for folder in Path(tempfile.gettempdir()).glob(_FOLDER_PREFIX + "[0-9a-f]" * 32):
        lock = folder.with_suffix(".lock")
        with suppress(OSError), FileLock(lock, blocking=False, fallback_to_soft=False):
            shutil.rmtree(folder, ignore_errors=True)
            lock.unlink()


class _Warnings(logging.Handler):
    """Collects what the library logs about the recording `name`, such as that it is cut off."""

    def __init__(self, name: str) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []
        self._start = f"{name}: "
        logging.getLogger("newaconf").addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()).startswith(self._start):
            self.messages.append(message)

    def close(self) -> None:
        logging.getLogger("newaconf").removeHandler(self)
        super().close()
