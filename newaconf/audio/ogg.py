"""Whether an Ogg file is several that were joined end to end. libsndfile would read only the first."""

import os
import re
from typing import BinaryIO

_PAGE = re.compile(rb"OggS\0[\0-\7].{8}(?P<stream>.{4})", re.DOTALL)
_LONGEST_PAGE = 65_307


def is_chained(file: BinaryIO) -> bool:
    """Whether its first and last pages are of different streams. The file's position is left as it was."""
    if not file.seekable():
        return False
    position = file.tell()
    file.seek(0)
    first = _PAGE.match(file.read(18))
    file.seek(max(file.seek(0, os.SEEK_END) - _LONGEST_PAGE, 0))
    last = _PAGE.findall(file.read())[-1:]
    file.seek(position)
    return bool(first and last and first["stream"] != last[0])
