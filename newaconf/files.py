"""Reading text, and writing so that neither a kill nor a second run loses work."""

import gzip
import hashlib
import json
import os
import uuid
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from newaconf.errors import UserError


def read_text(path: Path) -> str:
    """A UTF-8 file, gzipped if its name says so, with any BOM removed and line ends as `\\n`."""
    opener = gzip.open if path.suffix == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as stream:
            return stream.read()
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, each with its number."""
    # Not splitlines(): that also breaks at U+2028 and others, which may stand inside a transcript.
    return ((number, line) for number, line in enumerate(read_text(path).split("\n"), 1) if line.strip())


def read_json(path: Path) -> dict[str, Any]:
    """A file that holds one JSON object."""
    try:
        value = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(f"{path}:{error.lineno}: not valid JSON ({error.msg}).") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} should hold one JSON object.")
    return value


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, indent=2) + "\n"


def to_json_lines(rows: Iterable[Mapping[str, Any]]) -> str:
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def file_sha256(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that takes the place of `path` once it is wholly written."""
    path = path.resolve()  # Write through a link, not over it.
    if path.exists() and not path.is_file():
        raise UserError(f"Cannot write {path}: it is a folder or a device. Name a file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield partial
        with partial.open("rb+") as stream:
            os.fsync(stream.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def remove_partial_files(folder: Path) -> None:
    """Remove what `replacing` left in and below `folder` when it was killed. Nothing may be writing there."""
    for partial in folder.rglob(f".{'?' * 32}.partial"):
        partial.unlink()


def write_atomically(path: Path, content: str | bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content.encode(errors="surrogateescape") if isinstance(content, str) else content)


def already_exists(path: Path) -> UserError:
    return UserError(f"{path} already exists. Write somewhere else, or replace it with --overwrite.")


def check_writable(path: Path, *, overwrite: bool) -> None:
    """Fail before long work whose result could not be kept."""
    if path.exists() and not overwrite:
        raise already_exists(path)
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    if (path.exists() and not path.is_file()) or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise UserError(f"Cannot write {path}. Name a file in a folder that you may write to.")


def write_outputs(contents: Mapping[Path, bytes], *, overwrite: bool) -> None:
    """Write files that belong together, in order. The last one marks the set as whole.

    A file that already holds the same bytes is left alone, so a command can be run again. One that
    holds anything else is replaced only with `overwrite`; without it, nothing is written.
    """
    pending = [path for path, data in contents.items() if not path.is_file() or path.read_bytes() != data]
    conflicts = [path for path in pending if path.exists()]
    if conflicts and not overwrite:
        raise already_exists(conflicts[0])
    if len(pending) > 1:
        # Without its marker, a mixture of old and new files cannot pass for whole after a kill.
        marker = list(contents)[-1]
        marker.unlink(missing_ok=True)
        pending = [*(path for path in pending if path != marker), marker]
    for path in pending:
        write_atomically(path, contents[path])
