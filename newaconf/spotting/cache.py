"""The lattices of the clips that have been searched, kept so that the next search need not encode them."""

import logging
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from newaconf.audio import AudioError, Clip
from newaconf.model import CtcModel, Precision
from newaconf.spotting.lattice import ARC, Lattice, compute_lattices
from newaconf.utils.errors import UserError
from newaconf.utils.files import cache_folder, digest, file_sha256, write_atomically
from newaconf.utils.progress import track

logger = logging.getLogger(__name__)

_VERSION = 1  # Raise it when a lattice changes its form or its meaning.


class LatticeCache:
    """A file for each clip, named by its recording's content, in a folder named by the model's.

    So nothing in it is ever stale, and moving a model or a recording costs nothing. A file is renamed into
    place, and has zlib's checksum. One that is damaged counts as missing.
    """

    def __init__(self, model: CtcModel, batch_size: int, precision: Precision) -> None:
        self._model, self._batch_size, self._precision = model, batch_size, precision
        self.folder = (
            cache_folder()
            / "lattices"
            / digest([_VERSION, model.fingerprint(), repr(model.config), precision])
        )
        self._is_writable = True

    def lattices(self, clips: Sequence[Clip]) -> Iterator[Lattice | AudioError]:
        """Yield each clip's lattice or its error, in order. Only those that the cache lacks are encoded."""
        paths = [self._path(clip) for clip in track(clips, "Looking in the cache")]
        are_missing = [self._read(path) is None for path in paths]
        missing = [clip for clip, is_missing in zip(clips, are_missing, strict=True) if is_missing]
        logger.info("Encoding %d of %d clips. The cache has the others.", len(missing), len(clips))
        computed = compute_lattices(self._model, missing, self._batch_size, self._precision)

        for clip, path, is_missing in zip(clips, paths, are_missing, strict=True):
            lattice = next(computed) if is_missing else self._read(path)
            if lattice is None:  # The cache has been cleared meanwhile.
                (lattice,) = compute_lattices(self._model, [clip], self._batch_size, self._precision)
            # A recording that changed while it was read, as in being copied, is not what its name says.
            if is_missing and path and not isinstance(lattice, AudioError) and path == self._path(clip):
                self._write(path, lattice)
            yield lattice
        next(computed, None)  # The progress bar leaves the screen only when the iterator ends.

    def _path(self, clip: Clip) -> Path | None:
        """None for a file that cannot be read, and for a pipe, which can be read only once."""
        with suppress(OSError, ValueError):
            if clip.path.is_file():
                part = clip.offset, clip.duration, clip.channel, clip.is_utterance
                return self.folder / f"{digest([file_sha256(clip.path), *part])}.lattice"
        return None

    def _read(self, path: Path | None) -> Lattice | None:
        with suppress(OSError, ValueError, zlib.error):
            return np.frombuffer(zlib.decompress(path.read_bytes()), ARC) if path else None
        return None

    def _write(self, path: Path, lattice: Lattice) -> None:
        try:
            write_atomically(path, zlib.compress(lattice.tobytes()))
        except (OSError, UserError) as error:
            if self._is_writable:
                logger.warning(
                    "Cannot write to %s (%s), so the next search will encode again. XDG_CACHE_HOME moves it.",
                    *(self.folder, getattr(error, "strerror", error)),
                )
            self._is_writable = False
