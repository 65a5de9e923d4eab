"""Finding the audio file that a listing means, though its path may be from another machine."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path, PurePosixPath

from newaconf.audio.read import AUDIO_SUFFIXES
from newaconf.errors import UserError, first_few

# Stands in for the audio of a row that names none, so that the row is listed with the other missing files.
NO_FILE = "(no audio named)"


def files_under(root: Path) -> Iterator[Path]:
    """Every file that is not hidden, in a fixed order. Links to folders are followed, but not in circles."""
    seen = set()
    for folder, subfolders, names in os.walk(root, followlinks=True):
        real = Path(folder).resolve()
        if real in seen:
            subfolders.clear()
            continue
        seen.add(real)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        yield from (Path(folder, name) for name in sorted(names) if not name.startswith("."))


class AudioFinder:
    """The audio files under `root`."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._claims: dict[Path, tuple[Path, str]] = {}

    def find(self, written: str, where: str, *folders: Path) -> Path:
        """The file at `written`, taken from one of `folders`, or else the only one with its name.

        A name may lack its suffix. A file that is nowhere gets the path at which it was expected.
        """
        path = _portable(written or NO_FILE)
        for folder in (*folders, self._root):
            if os.path.isfile(folder / path):  # noqa: PTH113 - Path.is_file raises on names that are too long.
                return self._claim(folder / path, folder / path, where)
        matches = self._namesakes(path, folders[0])
        if not matches:
            return folders[0] / path
        if len(matches) > 1:
            raise UserError(
                f"{where}: '{written}' could be {first_few([str(match) for match in matches])}. "
                "Remove the copies, or write the path of the right one."
            )
        return self._claim(matches[0], folders[0] / path, where)

    def holds(self, written: str) -> bool:
        """Whether any audio file has that name."""
        return _nfc(_portable(written).name) in self._by_name

    def named(self, name: str) -> list[Path]:
        """The audio files with that name, which may lack its suffix."""
        return self._by_name.get(_nfc(name), [])

    def _claim(self, found: Path, expected: Path, where: str) -> Path:
        """Refuse to give one file to rows that look in different folders: one of them has lost its own."""
        folder, first = self._claims.setdefault(found, (expected.parent, where))
        if folder != expected.parent:
            raise UserError(
                f"{where}: {found} could be the audio of this row or of {first}. Correct their paths."
            )
        return found

    def _namesakes(self, path: PurePosixPath, folder: Path) -> list[Path]:
        everywhere = self.named(path.name)
        if path.is_absolute() or not everywhere:
            return everywhere
        named_folder = folder / path.parent
        inside = [match for match in everywhere if match.is_relative_to(named_folder)]
        # If ram/ is there but ram/1.wav is not, the file is missing: sita/1.wav is no substitute.
        return inside if inside or (path.parent.name and named_folder.is_dir()) else everywhere

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        index = defaultdict(list)
        for path in files_under(self._root):
            if path.suffix.lower() in AUDIO_SUFFIXES:
                index[_nfc(path.name)].append(path)
                index[_nfc(path.stem)].append(path)
        return dict(index)


def _portable(written: str) -> PurePosixPath:
    return PurePosixPath(written.replace("\\", "/"))


def _nfc(name: str) -> str:
    return unicodedata.normalize("NFC", name)
