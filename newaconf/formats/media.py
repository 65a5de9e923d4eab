"""The links from an ELAN file to its recordings.

They look like URLs, but ELAN neither writes nor reads percent escapes: a space or a Devanagari letter stands
as it is. It follows a relative link only if that begins with `./` or `../`.
"""

import os
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath, PurePosixPath
from urllib.parse import quote, unquote

from newaconf.formats.draft import NOT_XML

# ELAN's own names. It draws a waveform for the first, and opens a picture for those of video.
_VIDEO_SUFFIXES = (
    ".3g2 .3gp .3gpp .asf .avi .dv .f4v .flv .m2t .m2ts .m4v .mkv .mod .mxf .mts .ogv .ts .vob .webm .wmv"
)
_MIME_TYPES = {
    ".wav": "audio/x-wav",
    ".mp4": "video/mp4",
    **dict.fromkeys((".mov", ".qt"), "video/quicktime"),
    **dict.fromkeys((".mpeg", ".mpg"), "video/mpeg"),
    **dict.fromkeys(_VIDEO_SUFFIXES.split(), "video/*"),
}
_FILE_SCHEME = re.compile(r"^file:(///(?=[A-Za-z]:)|/(?=[A-Za-z]:|\.\.?/)|//(localhost)?(?=/))?")


@dataclass(frozen=True)
class MediaLink:
    """`origin` is where in the recording the annotations' time begins, in seconds."""

    absolute: str
    relative: str
    is_video: bool
    origin: float

    @property
    def path(self) -> PurePosixPath:
        return PurePosixPath((self.relative or self.absolute).replace("\\", "/"))

    @property
    def name(self) -> str:
        return self.path.name

    def follow(self, folder: Path) -> Path | None:
        """The file, from an .eaf in `folder`: by the relative link, the absolute one, or its name there."""
        links = [link.replace("\\", "/") for link in (self.relative, self.absolute) if link]
        paths = [_FILE_SCHEME.sub("", link) for link in links]
        names = [PurePosixPath(path).name for path in paths]
        for spelling in (spelling for path in paths + names for spelling in _spellings(path)):
            is_remote = spelling.startswith("//") or "://" in spelling
            if not is_remote and os.path.isfile(folder / spelling):  # noqa: PTH113 - Path raises on long names.
                return folder / spelling
        return None


def absolute_link(recording: Path) -> str:
    path = _real(recording).as_posix()
    return _writable(f"file:{path}" if path.startswith("//") else f"file:///{path.lstrip('/')}")


def relative_link(recording: Path, folder: Path) -> str:
    path = relative_path(_real(recording), folder.resolve())
    if path == _real(recording).as_posix():
        return absolute_link(recording)
    return _writable(path if path.startswith("../") else f"./{path}")


def relative_path(path: Path, folder: Path) -> str:
    """`path` from `folder`, with forward slashes. On another of Windows' drives it can only be absolute."""
    try:
        return Path(os.path.relpath(path, folder)).as_posix()
    except ValueError:
        return path.absolute().as_posix()


def mime_type(recording: PurePath) -> str:
    return _MIME_TYPES.get(recording.suffix.lower(), "audio/*")


def _real(recording: Path) -> Path:
    """The file's own name is not resolved: in a download cache it is a link to a blob with no suffix."""
    return recording.parent.resolve() / recording.name


def _writable(link: str) -> str:
    return NOT_XML.sub(lambda match: quote(match[0], errors="surrogateescape"), link)


def _spellings(path: str) -> Iterator[str]:
    """Other programs do write percent escapes, and macOS decomposes the letters of a name."""
    for text in (path, unquote(path, errors="surrogateescape")):
        yield from (text, unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text))
