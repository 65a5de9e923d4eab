"""Finding the audio file that a listing or an annotation file names.

The path may have been written on another machine, with backslashes, in another letter case or with its
letters composed another way, and the file may have moved since.
"""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property
from itertools import takewhile
from pathlib import Path, PurePath, PurePosixPath

from newaconf.audio import AUDIO_SUFFIXES, is_named_as_audio
from newaconf.utils.errors import UserError, first_few

# Stands in for the audio of a row that names none, so that the row is listed with the other missing files.
NO_FILE = "(no audio named)"
PRAAT_OPENS = (".aif", ".aiff", ".flac", ".mp3", ".oga", ".ogg", ".opus", ".sph", ".wav")

# Windows hides these by an attribute, which other systems do not see.
_SYSTEM_FOLDERS = ("$recycle.bin", "system volume information", "__macosx")


class AudioFinder:
    """Looks up the audio files under `root` by name. A name may lack its suffix or differ in case."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._claims: dict[Path, tuple[tuple[Path, bool], str]] = {}

    def find_clip(self, written: str, where: str, *folders: Path) -> Path:
        """Return the file that the row at `where` names as `written`.

        The path is tried from each of `folders` and from the root, and then looked up by name. A file that
        is nowhere gets the path that it should have had, so that it can be listed as missing.
        """
        path = posix_path(written or NO_FILE)
        for folder in (*folders, self._root):
            stored = as_stored(folder, str(path))
            if is_file(stored):
                return self._claim(stored, stored, where)
        matches = self._moved_clips(path, folders[0])
        if not matches:
            return folders[0] / path
        if len(matches) > 1:
            raise UserError(
                f"{where}: '{written}' could be {first_few([str(match) for match in matches])}. "
                "Remove the copies, or write the path of the right one."
            )
        return self._claim(matches[0], folders[0] / path, where)

    def find_recording(self, written: PurePosixPath, document: Path) -> Path | None:
        """Return the recording of that name beside an ELAN or Praat file, or else anywhere under the root."""
        matches = self._named(written.name)
        beside = [match for match in matches if match.parent == document.parent]
        matches = beside or closest_paths(written, matches)
        # Praat cannot open a phone's M4A, so the WAV that was made from it is the one that was annotated.
        if len({match.parent for match in matches}) == 1:
            matches = [match for match in matches if match.suffix.lower() in PRAAT_OPENS] or matches
        if len(matches) > 1:
            raise UserError(
                f"{document}: its recording could be {first_few([str(match) for match in matches])}. "
                f"Put it beside the right one, under a name such as {matches[0].name}{document.suffix}."
            )
        return matches[0] if matches else None

    def has_file_named(self, written: str) -> bool:
        return bool(self._named(posix_path(written).name))

    @cached_property
    def files(self) -> list[Path]:
        """All the audio files, except one in a rare format whose conversion lies beside it."""
        files = list(filter(is_named_as_audio, files_under(self._root)))
        common = {path for path in files if path.suffix.lower() in AUDIO_SUFFIXES}
        converted = {path.with_suffix("") for path in common}
        return [path for path in files if path in common or path.with_suffix("") not in converted]

    def _moved_clips(self, path: PurePosixPath, folder: Path) -> list[Path]:
        """Return the files that could be the one at `path`, which is not where it should be in `folder`."""
        parent = as_stored(folder, str(path.parent))
        same_name = self._named(path.name)
        if not path.is_absolute() and os.path.isdir(parent):  # noqa: PTH112 - Path raises on long names.
            # If ram/ is there but ram/1.wav is not, the file is missing: sita/1.wav is no substitute.
            inside = [match for match in same_name if match.is_relative_to(parent)]
            return inside if inside or path.parent.name else same_name
        if same_folder_and_name := self._named(f"{path.parent.name}/{path.name}"):
            return closest_paths(path, same_folder_and_name)
        return [] if len(same_name) > 1 and fold_name(path.parent.name) in self._folder_names else same_name

    def _claim(self, found: Path, expected: Path, where: str) -> Path:
        """Refuse one file to rows that name it in different folders or case: one of them has lost its own."""
        claim = expected.parent, _has_exact_name(found, expected.name)
        first_claim, first_row = self._claims.setdefault(found, (claim, where))
        if first_claim != claim:
            raise UserError(
                f"{where}: {found} could be the audio of this row or of {first_row}. Correct their paths."
            )
        return found

    def _named(self, name: str) -> list[Path]:
        """Return the files called `name` or `folder/name`, preferring those in the same letter case."""
        in_any_case = self._by_name.get(fold_name(name), [])
        return [path for path in in_any_case if _has_exact_name(path, posix_path(name).name)] or in_any_case

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        index = defaultdict(list)
        for path in self.files:
            for name in (path.name, path.stem):
                index[fold_name(name)].append(path)
                if path.parent != self._root:
                    index[fold_name(f"{path.parent.name}/{name}")].append(path)
        return dict(index)

    @cached_property
    def _folder_names(self) -> set[str]:
        return {fold_name(path.parent.name) for path in self.files if path.parent != self._root}


def recording_beside(written: PurePosixPath, document: Path) -> Path | None:
    """Return the recording of that name in the folder of `document`, in the best format that it has there."""
    recordings = (path for path in sorted(document.parent.iterdir()) if path.suffix.lower() in AUDIO_SUFFIXES)
    named = [path for path in recordings if _has_exact_name(path, written.name)]
    return min(named, key=wav_first, default=None)


def wav_first(path: Path) -> tuple[bool, bool]:
    """A key that sorts the formats of one recording: WAV, then the others that Praat opens, then the rest."""
    return path.suffix.lower() != ".wav", path.suffix.lower() not in PRAAT_OPENS


def files_under(root: Path) -> Iterator[Path]:
    """Yield every file that is not hidden, in a fixed order. Links are followed, but not in circles."""
    seen = set()
    for folder, subfolders, names in os.walk(root, followlinks=True):
        real = Path(folder).resolve()
        if real in seen:
            subfolders.clear()
            continue
        seen.add(real)
        subfolders[:] = sorted(name for name in subfolders if not _is_hidden(name))
        yield from (Path(folder, name) for name in sorted(names) if not _is_hidden(name))


def as_stored(folder: Path, written: str) -> Path:
    """Return the path `written` from `folder` as the disk spells it, or as written if it does not exist."""
    literal = folder / written
    if (written.isascii() and "\\" not in written) or os.path.lexists(literal):
        return literal
    path = folder
    for name in posix_path(written).parts:
        stored = next((each for each in unicode_forms(name) if os.path.lexists(path / each)), None)
        if stored is None:
            return literal
        path /= stored
    return path


def closest_paths(old: PurePath, candidates: Sequence[Path]) -> list[Path]:
    """Return the candidates for a file that has moved whose folders end most like those of its `old` path."""

    def folders_upwards(path: PurePath) -> list[str]:
        return [fold_name(name) for name in reversed(path.parent.parts)]

    if len(candidates) < 2:
        return list(candidates)
    counts = [shared_prefix_length([folders_upwards(old), folders_upwards(path)]) for path in candidates]
    most = max(counts)
    return [path for path, count in zip(candidates, counts, strict=True) if count == most]


def shared_prefix_length(paths: Iterable[Sequence[str]]) -> int:
    """Count the names that all of the paths begin with."""
    return sum(1 for _ in takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False)))


class PathSpeller:
    """Writes the paths of many files as `with_real_folder` gives them, and looks each folder up only once."""

    def __init__(self) -> None:
        self._real = cache(lambda folder: str(_real_folder(folder)).removesuffix(os.sep))
        self._relative = cache(lambda folder, start: relative_path(_real_folder(folder), start.resolve()))

    def absolute(self, path: Path) -> str:
        return f"{self._real(path.parent)}{os.sep}{path.name}"

    def relative(self, path: Path, start: Path) -> str:
        """Return the path from the folder `start`, as `relative_path` writes it."""
        folder = self._relative(path.parent, start)
        return path.name if folder == "." else f"{folder.removesuffix('/')}/{path.name}"


def with_real_folder(path: Path) -> Path:
    """Resolve the folder but not the name, which in a download cache is a link to a blob with no suffix."""
    return _real_folder(path.parent) / path.name


def _real_folder(folder: Path) -> Path:
    try:
        return Path(os.path.realpath(folder))
    except ValueError:  # A path with a null byte is a failed clip, and is still listed.
        return folder


def relative_path(path: Path, folder: Path) -> str:
    """Return `path` from `folder`, with forward slashes. On another Windows drive it can only be absolute."""
    try:
        return Path(os.path.relpath(path, folder)).as_posix()
    except ValueError:
        return path.absolute().as_posix()


def posix_path(written: str) -> PurePosixPath:
    return PurePosixPath(written.replace("\\", "/"))


def unicode_forms(name: str) -> tuple[str, str, str]:
    """Return a name as it is, composed and decomposed. macOS stores the last, and accepts any of them."""
    return name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)


def fold_name(name: str) -> str:
    """Return one form for all the spellings that Windows and macOS take for the same name."""
    return unicodedata.normalize("NFC", name).lower()


def is_file(path: Path) -> bool:
    """Like `Path.is_file`, but without raising on a name that is too long."""
    return os.path.isfile(path)  # noqa: PTH113


def _has_exact_name(path: Path, name: str) -> bool:
    own = (unicodedata.normalize("NFC", each) for each in (path.name, path.stem))
    return unicodedata.normalize("NFC", name) in own


def _is_hidden(name: str) -> bool:
    """Hidden files include a memory card's `.Trashes`, and the `._a.wav` that macOS leaves beside `a.wav`."""
    return name.startswith(".") or name.lower() in _SYSTEM_FOLDERS
