"""The ledger: a hidden file in an output folder that says what `transcribe` wrote there, and from what.

A later run reads it to tell which drafts were edited and which recordings have changed. It holds hashes of
content, so it stays true when the folder is copied. Entries are only appended, and each before its file is
put in place, so that after a kill both the old file and the new one are known.
"""

import hashlib
import json
import logging
import os
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from itertools import count
from pathlib import Path
from typing import Literal
from urllib.parse import quote

from newaconf.audio import Clip
from newaconf.utils.files import digest, file_sha256, file_stamp, parse_json, replacing

logger = logging.getLogger(__name__)

LEDGER_FILE = ".newaconf-transcripts"

# What to do with a file that is in the way. A backup is the same file under another name.
IfExists = Literal["keep", "back up", "back up if edited", "replace"]


@dataclass(frozen=True)
class LedgerEntry:
    """One line of a ledger: hashes of a file's `content`, its `source` audio, and its model and options.

    `stamp` stands for the source while its files are untouched. `faults` counts the clips that failed or
    were cut short. A file that `transcribe` found, and did not write, has neither `content` nor `method`.
    `asked_for` stands for the method while the options and the model's files are untouched.
    """

    name: str
    source: str
    stamp: str
    content: str | None = None
    method: str | None = None
    faults: int = 0
    asked_for: str | None = None


class Origin:
    """What a document is made from: its clips, and any other `details` that go into it."""

    def __init__(self, clips: Sequence[Clip], details: object) -> None:
        self._clips, self._details = clips, details
        self.stamp = self._digest(file_stamp)

    def matches(self, entry: LedgerEntry) -> bool:
        """Whether the entry was made from this. Recordings that are untouched since are not read."""
        return entry.stamp == self.stamp or entry.source == self.fingerprint()

    def fingerprint(self) -> str:
        """A hash of the content. It is empty if a recording changed during the run, as in being copied."""
        fingerprint = self._digest(file_sha256)
        return fingerprint if self._digest(file_stamp) == self.stamp else ""

    def _digest(self, describe: Callable[[Path], object]) -> str:
        files = dict.fromkeys(clip.path for clip in self._clips)
        for path in files:
            with suppress(OSError, ValueError):  # Its clips fail.
                # A pipe may bring other sound each time, and can be read only once.
                files[path] = file_stamp(path) if path.is_fifo() else path.is_file() and describe(path)
        clips = [(files[clip.path], clip.offset, clip.duration, clip.channel) for clip in self._clips]
        return digest([clips, self._details])


class Ledger:
    """Reads and appends to the ledgers of any number of folders."""

    def __init__(self) -> None:
        self._entries: dict[tuple[Path, str], list[LedgerEntry]] = defaultdict(list)
        self._bytes_read: dict[Path, int] = defaultdict(int)

    def find(self, path: Path) -> tuple[LedgerEntry | None, bool]:
        """The entry of a file that exists, and whether the file is still as it was written."""
        history, content = self._history(path), file_sha256(path)
        if unedited := [entry for entry in history if entry.content == content]:
            return unedited[-1], True
        return history[-1] if history else None, False

    def adopt(self, path: Path, origin: Origin) -> None:
        """Take a file with no entry to be made from `origin`, so that a change from now on is noticed."""
        with suppress(OSError):  # A folder that cannot be written to may still be complete.
            self._add(path, LedgerEntry(_name(path), origin.fingerprint(), origin.stamp))

    def write(
        self,
        path: Path,
        text: str,
        origin: Origin,
        method: str,
        asked_for: str | None,
        faults: int,
        if_exists: IfExists,
    ) -> None:
        """Write a transcript. `if_exists` says what becomes of a file that has its name."""
        data = text.encode(errors="surrogateescape")
        content = hashlib.sha256(data).hexdigest()
        entry = LedgerEntry(
            _name(path), origin.fingerprint(), origin.stamp, content, method, faults, asked_for
        )

        def before_replace() -> None:
            differs = if_exists != "replace" and path.exists() and file_sha256(path) != content
            if differs and (if_exists == "back up" or not self.find(path)[1]):
                _back_up(path)
            with suppress(PermissionError):  # The ledger of a shared folder may be someone else's.
                self._add(path, entry)

        with replacing(path, overwrite=if_exists != "keep", before_replace=before_replace) as partial:
            partial.write_bytes(data)

    def _add(self, path: Path, entry: LedgerEntry) -> None:
        if [replace(each, stamp=entry.stamp) for each in self._history(path)[-1:]] == [entry]:
            return
        append_line(_ledger_of(path), asdict(entry))

    def _history(self, path: Path) -> list[LedgerEntry]:
        """A file's entries, oldest first, with any that another run has appended since the last call."""
        ledger = _ledger_of(path)
        with suppress(FileNotFoundError, PermissionError), ledger.open("rb") as stream:
            stream.seek(self._bytes_read[ledger])
            for line in stream:
                with suppress(ValueError, TypeError):  # Without its entry, a file is taken for edited.
                    entry = LedgerEntry(**parse_json(line.decode()))
                    self._entries[ledger, entry.name].append(entry)
            self._bytes_read[ledger] = stream.tell()
        return self._entries[ledger, _name(path)]


def append_line(path: Path, value: object, known_as: Path | None = None) -> None:
    """Put `value` on the disk as a line of JSON. An error names the file as it is `known_as` to the user."""
    try:
        with path.open("ab") as stream:
            stream.write(f"\n{json.dumps(value)}".encode())  # A torn line spoils no other.
            stream.flush()
            os.fsync(stream.fileno())
    except OSError as error:
        error.filename = str(known_as or path)
        raise


def _ledger_of(path: Path) -> Path:
    return path.resolve().with_name(LEDGER_FILE)


def _name(path: Path) -> str:
    """A file's name in ASCII. It is the same after a copy by way of macOS, which decomposes letters."""
    return quote(unicodedata.normalize("NFC", path.resolve().name), errors="surrogateescape")


def _back_up(path: Path) -> None:
    real = path.resolve()
    names = (real.with_stem(f"{real.stem}.kept{number}") for number in count(1))
    kept = real.rename(next(name for name in names if not os.path.lexists(name)))
    logger.warning("The earlier %s is kept as %s.", path, kept.name)
