"""The tables of large language models, kept on disk and memory-mapped.

An entry is one file, named by a hash of all that it was made from, so it is never stale. It has a line of
JSON that describes its arrays, then the arrays, and then a checksum. One that is damaged is built again.
"""

import errno
import json
import logging
import math
import mmap
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from newaconf import __version__
from newaconf.utils.files import cache_folder, digest, exclusive

logger = logging.getLogger(__name__)

_VERSION = 1  # Raise it when a table changes its form or its meaning.
_MAX_BYTES = 10 * 10**9
_SPARE_BYTES = 10**9  # The cache leaves this much of its disk to the user's own files.
_ALIGNMENT, _CHECKSUM_BYTES, _READ_BYTES = 64, 16, 1 << 18


class Parts(NamedTuple):
    """An array whose rows are made a few at a time, so that it need never be in memory as a whole."""

    dtype: np.dtype
    shape: tuple[int, ...]
    make: Callable[[], Iterable[NDArray]]


Arrays = Mapping[str, NDArray | Parts]


def cached_arrays(key: object, build: Callable[[], Arrays]) -> dict[str, NDArray]:
    """What `build` gives. It is stored under `key`, which is any JSON value, unless that is None."""
    if key is None:
        return in_memory(build())
    name = digest([key, __version__, _VERSION, sys.byteorder])
    path = cache_folder() / "language-models" / f"{name}.tables"
    if stored := _read(path):
        return stored
    with ExitStack() as stack:
        with suppress(OSError):  # Writing will then fail, and say so.
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            if stack.enter_context(exclusive(path.with_suffix(".lock"), path)):
                if stored := _read(path):  # Another run has built it meanwhile.
                    return stored
                for leftover in path.parent.glob(f"{name}.*"):  # It is damaged, or its run was killed.
                    if leftover.suffix != ".lock":
                        leftover.unlink()
        arrays = build()
        try:
            return _write(path, arrays)
        except OSError as error:
            _warn_once(path.parent, error.strerror)
    return in_memory(arrays)


@cache  # A model has several entries.
def _warn_once(folder: Path, reason: str | None) -> None:
    logger.warning(
        "Cannot write to %s (%s), so the next run will parse the ARPA file again. XDG_CACHE_HOME moves it.",
        *(folder, reason),
    )


def in_memory(arrays: Arrays) -> dict[str, NDArray]:
    return {name: _filled(each) if isinstance(each, Parts) else each for name, each in arrays.items()}


def _filled(parts: Parts) -> NDArray:
    whole, start = np.empty(parts.shape, parts.dtype), 0
    for part in parts.make():
        whole[start : start + len(part)] = part
        start += len(part)
    return whole


def _read(path: Path) -> dict[str, NDArray] | None:
    """An entry, if it is there and whole. The compiled search checks no index, so every byte is checked."""
    with suppress(OSError), path.open("rb") as stream:
        # Reading through the map would make all of it count as the process's memory.
        checksum, left = xxhash.xxh3_128(path.name.encode()), os.fstat(stream.fileno()).st_size
        while left > _CHECKSUM_BYTES and (block := stream.read(min(_READ_BYTES, left - _CHECKSUM_BYTES))):
            checksum.update(block)
            left -= len(block)
        if stream.read() == checksum.digest():
            with suppress(OSError):  # A read-only cache still serves.
                os.utime(path)
            return _mapped(stream.fileno())
    return None


def _mapped(descriptor: int) -> dict[str, NDArray]:
    # A private map is writable, as torch and numba expect of an array, though nothing writes to it.
    content, arrays = mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY), {}
    layout, end = json.loads(content.readline()), content.tell()
    for name, (dtype, shape) in layout.items():
        start = end + -end % _ALIGNMENT
        arrays[name] = np.frombuffer(content, dtype, math.prod(shape), start).reshape(shape)
        end = start + arrays[name].nbytes
    return arrays


def _write(path: Path, arrays: Arrays) -> dict[str, NDArray]:
    """Store an entry that only its owner can read. With a checksum, it need not be flushed to the disk."""
    _make_room(path.parent, sum(math.prod(each.shape) * each.dtype.itemsize for each in arrays.values()))
    descriptor, name = tempfile.mkstemp(".partial", f"{path.stem}.", path.parent)
    partial = Path(name)
    try:
        with os.fdopen(descriptor, "wb") as stream:
            checksum = xxhash.xxh3_128(path.name.encode())
            for block in _blocks(arrays, stream.tell):
                stream.write(block)
                checksum.update(block)
            stream.write(checksum.digest())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    with path.open("rb") as written:
        return _mapped(written.fileno())


def _blocks(arrays: Arrays, tell: Callable[[], int]) -> Iterator[bytes | memoryview]:
    yield json.dumps({name: [each.dtype.str, each.shape] for name, each in arrays.items()}).encode() + b"\n"
    for each in arrays.values():
        yield bytes(-tell() % _ALIGNMENT)
        for part in each.make() if isinstance(each, Parts) else [each]:
            yield np.ascontiguousarray(part, each.dtype).ravel().data


def _make_room(folder: Path, needed: int) -> None:
    """Remove the files that were used longest ago, until `needed` bytes fit. If they cannot, remove none."""
    files = []
    for path in (*folder.glob("*.tables"), *folder.glob("*.partial")):
        with suppress(FileNotFoundError):  # Another run may be making room too.
            status = path.stat()
            files.append((status.st_mtime_ns, status.st_size, path))
    used = sum(size for _, size, _ in files)
    if needed > _MAX_BYTES:
        raise OSError(errno.EFBIG, f"the tables need over {_MAX_BYTES / 1e9:g} GB")
    limit = min(_MAX_BYTES, used + shutil.disk_usage(folder).free - _SPARE_BYTES)
    if needed > limit:
        raise OSError(errno.ENOSPC, "the disk is nearly full")
    for _, size, path in sorted(files):
        if used + needed > limit:
            with suppress(FileNotFoundError, PermissionError):  # Windows keeps a file that is mapped.
                path.unlink()
            used -= size
