"""Reading files within limits, and writing them so that neither a kill nor a second run loses work.

Every write goes to a hidden partial file, under a lock, and is renamed into place once it is on the disk.
`write_atomically` and `replacing` write one file, and `write_outputs` a set that belongs together.
"""

import filecmp
import gzip
import hashlib
import io
import json
import logging
import os
import re
import time
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

from filelock import BaseFileLock, FileLock, Timeout

from newaconf.utils.errors import UserError

logger = logging.getLogger(__name__)

MAX_JSON_BYTES = 32 << 20
MAX_JSON_DEPTH = 100
# Text packs to about a fifth. What unpacks to more than both of these is a bomb.
_MAX_EXPANSION, _ALWAYS_ALLOWED_BYTES = 100, 32 << 20
_MEBIBYTE = 1 << 20
_SURROGATE = re.compile(r"\\u[dD]|[\ud800-\udfff]")  # As an escape, or as a character.
_to_json_line = json.JSONEncoder(ensure_ascii=False).encode
_COARSEST_FILE_SECONDS = 2  # FAT keeps times to this precision.
_SMALLEST_REMEMBERED_BYTES = 1 << 16  # A smaller file is hashed about as quickly as it is looked up.

StrPath = str | os.PathLike[str]
StrPaths = StrPath | Iterable[StrPath]
# A file's bytes, or for a large one a function that writes them to the path that it is given.
Content = bytes | Callable[[Path], None]


def as_paths(given: StrPaths) -> list[Path]:
    """One path or several, as a list."""
    return [Path(given)] if isinstance(given, str | os.PathLike) else [Path(each) for each in given]


@contextmanager
def reading(path: Path) -> Iterator[IO[bytes]]:
    """The bytes of a UTF-8 file, gzipped if its name says so. A failure to read or decode is a UserError."""
    try:
        with path.open("rb") as stream:
            yield _gunzipped(stream, path) if path.suffix == ".gz" else stream
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None


def _gunzipped(packed: IO[bytes], path: Path) -> Any:
    """The unpacked stream. It is read through once, so that a bomb is refused before any is parsed."""
    stream = gzip.GzipFile(fileobj=packed)
    while stream.read(_MEBIBYTE):
        refuse_bomb(packed.tell(), stream.tell(), path)
    stream.rewind()
    return stream


def refuse_bomb(
    packed_bytes: int, unpacked_bytes: int, source: object, cure: str = "unpack it yourself"
) -> None:
    """Refuse a compressed file that unpacks to far more than text or audio would."""
    if unpacked_bytes > max(_MAX_EXPANSION * packed_bytes, _ALWAYS_ALLOWED_BYTES):
        raise UserError(f"{source} unpacks to over {_MAX_EXPANSION} times its size. If you trust it, {cure}.")


def read_at_most(stream: IO[bytes], max_bytes: int, source: object) -> bytes:
    """The whole stream, which is refused once it passes `max_bytes`."""
    data = bytearray()
    while block := stream.read(_MEBIBYTE):
        data += block
        if len(data) > max_bytes:
            raise UserError(f"{source} is larger than {max_bytes // _MEBIBYTE} MiB, the most for its kind.")
    return bytes(data)


def read_bytes(path: Path, max_bytes: int) -> bytes:
    with reading(path) as stream:
        return read_at_most(stream, max_bytes, path)


def read_text(path: Path, max_bytes: int | None = None) -> str:
    """A UTF-8 file, gzipped if its name says so, with any BOM removed and line ends as `\\n`."""
    with reading(path) as stream:
        content = io.BytesIO(read_at_most(stream, max_bytes, path)) if max_bytes else stream
        with io.TextIOWrapper(content, encoding="utf-8-sig") as text:
            return text.read()


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, each with its number."""
    # Not splitlines(): that also breaks at U+2028 and others, which may stand inside a transcript.
    return ((number, line) for number, line in enumerate(read_text(path).split("\n"), 1) if line.strip())


def parse_json(text: str) -> Any:
    """`json.loads`, which also raises JSONDecodeError for a value that could not be written out again."""
    try:
        value = json.loads(text)
        if text.count("[") + text.count("{") > MAX_JSON_DEPTH:
            _check_depth(value)
        if _SURROGATE.search(text):
            _to_json_line(value).encode()
        return value
    except json.JSONDecodeError:
        raise
    except RecursionError:
        reason = f"it is nested over {MAX_JSON_DEPTH} deep"
    except UnicodeEncodeError:  # Half of a surrogate pair.
        reason = "it cannot be stored as UTF-8"
    except ValueError:
        reason = "a number has too many digits"
    raise json.JSONDecodeError(reason, text, 0)


def _check_depth(value: Any, depth: int = 1) -> None:
    if isinstance(value, dict | list):
        if depth > MAX_JSON_DEPTH:
            raise RecursionError
        for item in value.values() if isinstance(value, dict) else value:
            _check_depth(item, depth + 1)


def read_json(path: Path, max_bytes: int = MAX_JSON_BYTES) -> dict[str, Any]:
    """The JSON object that a file holds."""
    try:
        value = parse_json(read_text(path, max_bytes))
    except json.JSONDecodeError as error:
        raise UserError(f"{path}:{error.lineno}: not valid JSON ({error.msg}).") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} should hold one JSON object.")
    return value


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, indent=2) + "\n"


def to_json_lines(rows: Iterable[Mapping[str, Any]]) -> str:
    return "".join(_to_json_line(row) + "\n" for row in rows)


def digest(value: object) -> str:
    """A short hash of plain values. Ledgers and caches store it, so the way it is made must not change."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "newaconf"


def file_sha256(path: Path) -> str:
    """The hash of a file's content. A large file is read only once by a process, unless it changes."""
    status = path.stat()
    # A file's times are coarse, so one that changed just now could change again and keep its stamp.
    # They may also lie in the future, if a recorder's clock was wrong.
    age = min(abs(time.time() - changed) for changed in (status.st_mtime, status.st_ctime))
    if status.st_size >= _SMALLEST_REMEMBERED_BYTES and age > _COARSEST_FILE_SECONDS:
        return _remembered_sha256(path.resolve(), file_stamp(path))
    return _sha256(path)


@lru_cache(1 << 16)
def _remembered_sha256(path: Path, stamp: object) -> str:
    return _sha256(path)


def _sha256(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def file_stamp(path: Path) -> tuple[int, ...]:
    """A cheap stand-in for a hash: it changes when the file's content does, and when the file is copied."""
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class AlreadyExists(UserError):
    """An output that may not be replaced."""


def already_exists(path: Path) -> AlreadyExists:
    return AlreadyExists(f"{path} already exists. Write somewhere else, or replace it with --overwrite.")


def check_writable(path: Path, *, overwrite: bool) -> None:
    """Fail before long work whose result could not be kept."""
    if path.exists() and not overwrite:
        raise already_exists(path)
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    if (path.exists() and not path.is_file()) or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise UserError(f"Cannot write {path}. Name a file in a folder that you may write to.")


def check_not_read(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    """Refuse an output that is one of the inputs, even with `--overwrite`."""

    def identity(path: Path) -> tuple[int, int]:
        status = path.stat()
        return status.st_dev, status.st_ino

    read = {identity(source) for source in inputs if source.exists()}
    for output in outputs:
        if output.exists() and identity(output) in read:
            raise UserError(f"{output} is one of the inputs, and is never changed. Write somewhere else.")


def write_atomically(path: Path, content: str | bytes, *, overwrite: bool = True) -> None:
    """Write one file, so that it is either whole or as it was before."""
    with replacing(path, overwrite=overwrite) as partial:
        partial.write_bytes(content.encode(errors="surrogateescape") if isinstance(content, str) else content)


@contextmanager
def replacing(
    path: Path, *, overwrite: bool = True, before_replace: Callable[[], None] | None = None
) -> Iterator[Path]:
    """Yield a temporary path that takes the place of `path` once it is wholly written.

    `before_replace` is called just before that, while no other run can write `path`.
    """
    with _partial_file(path) as partial:
        with _synced(partial, path):
            yield partial
        if not overwrite and path.exists():  # It may have been saved while the work went on.
            raise already_exists(path)
        if before_replace:
            before_replace()
        partial.replace(path.resolve())


def write_outputs(contents: Mapping[Path, Content], *, overwrite: bool, stale: Iterable[Path] = ()) -> None:
    """Write files that belong together, in order. The last one marks the set as whole.

    A file that already holds the same bytes is left alone, so a command can be run again. One that
    holds anything else is replaced only with `overwrite`; without it, nothing is written.
    No file is replaced until all are on the disk, so running out of room costs nothing.
    `stale` files belong to an earlier set, and go with it.
    """
    # Each file is written once, even if one name is a link to another.
    paths = list({path.resolve(): path for path in contents}.values())
    marker = next(reversed(list(contents)), None)
    with ExitStack() as stack:
        # Every run locks them in the same order, so that two never wait for each other.
        partials = {
            path: stack.enter_context(_partial_file(path)) for path in sorted(paths, key=Path.resolve)
        }

        pending = [path for path in paths if not _already_holds(path, contents[path], partials[path])]
        for path in pending:
            if path.exists() and not overwrite:
                raise already_exists(path)
        if marker and marker not in pending and len(pending) > 1:
            pending.append(marker)
        for path in pending:
            if not partials[path].exists():
                _write_partial(partials[path], contents[path], path)

        if len(pending) > 1:
            # The marker goes first and returns last, so a kill never leaves old files among new ones.
            for path in reversed(pending):
                path.resolve().unlink(missing_ok=True)
        for path in stale:
            _remove(path)
        for path in pending:
            partials[path].replace(path.resolve())


def remove_partial_files(folder: Path) -> None:
    """Remove what killed writers left in and below `folder`. Nothing may be writing there."""
    for partial in folder.rglob(f".{'?' * 32}.partial"):
        partial.unlink()


@contextmanager
def exclusive(lock_path: Path, guarded: Path) -> Iterator[bool]:
    """Wait for any other run that is writing `guarded`, and then keep the others out. A kill frees the lock.

    Yields False where nothing can be locked, as in a read-only folder and on some network disks.
    """
    lock = FileLock(lock_path, fallback_to_soft=False)  # A soft lock may outlive a killed process.
    may_remove = False
    try:
        try:
            _acquire(lock, guarded)
        except OSError as error:
            may_remove = not isinstance(error, PermissionError)  # That may be another user's lock.
        yield lock.is_locked
    finally:
        # filelock would leave the file among the user's own. Removing it before the release is safe:
        # a run that has locked a removed file notices, and tries again.
        if lock.is_locked or may_remove:
            with suppress(OSError):
                lock_path.unlink()
        lock.release()


def _acquire(lock: BaseFileLock, guarded: Path) -> None:
    try:
        lock.acquire(blocking=False)
    except Timeout:
        logger.info("Waiting for another run, which is writing %s.", guarded)
        lock.acquire()


@contextmanager
def _partial_file(path: Path) -> Iterator[Path]:
    """Wait until no other run is writing `path`, and yield a hidden name beside it to write under."""
    real = path.resolve()  # Write through a link, not over it.
    if real.exists() and not real.is_file():
        raise UserError(f"Cannot write {real}: it is a folder or a device. Name a file.")
    real.parent.mkdir(parents=True, exist_ok=True)
    name = hashlib.sha256(os.fsencode(real.name)).hexdigest()[:32]
    with exclusive(real.with_name(f".{name}.lock"), path) as is_locked:
        # With the same name each time, the next run clears what a killed one left.
        partial = real.with_name(f".{name if is_locked else uuid.uuid4().hex}.partial")
        try:
            _remove(partial)
            yield partial
        finally:
            _remove(partial)


def _remove(path: Path) -> None:
    if os.path.lexists(path):  # On a read-only disk, unlinking fails even where there is no file.
        path.unlink()


def _already_holds(path: Path, content: Content, partial: Path) -> bool:
    """Whether `path` holds `content`. To find out, a function's content is written to `partial`."""
    if not path.is_file():
        return False
    if isinstance(content, bytes):
        return path.read_bytes() == content
    _write_partial(partial, content, path)
    return filecmp.cmp(partial, path, shallow=False)


def _write_partial(partial: Path, content: Content, path: Path) -> None:
    with _synced(partial, path):
        if isinstance(content, bytes):
            partial.write_bytes(content)
        else:
            content(partial)


@contextmanager
def _synced(partial: Path, path: Path) -> Iterator[None]:
    """Flush `partial` to the disk afterwards. An error names `path`, the name that the user knows."""
    try:
        yield
        with partial.open("rb+") as stream:
            os.fsync(stream.fileno())
    except OSError as error:
        if error.errno and error.filename in (None, str(partial)):
            error.filename = str(path)
        raise
