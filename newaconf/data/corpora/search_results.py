"""Recognising what `search` has written among a user's files, so that hits are not taken for transcripts."""

import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from newaconf.data.corpora.tables import is_table
from newaconf.formats import FOUND, HIT_COLUMNS, Eaf, is_file
from newaconf.utils.errors import UserError, first_few
from newaconf.utils.files import reading

logger = logging.getLogger(__name__)

_MAX_HEADER_BYTES = 1000


def without_search_results(files: Sequence[Path]) -> list[Path]:
    """Leave out the files that `search` wrote, unless someone has added a column or written on a new tier."""
    results = dict.fromkeys(filter(_holds_only_hits, files))
    if results:
        logger.info("Not reading what search wrote: %s.", first_few(list(map(str, results))))
    return [file for file in files if file not in results]


def _holds_only_hits(file: Path) -> bool:
    with suppress(UserError):  # Reading it gives the message later.
        if file.name.endswith(f".{FOUND}.eaf"):
            return all(f"-{FOUND}" in tier.name for tier in Eaf(file).tiers if tier.has_text)
        if is_table(file) and is_file(file):
            return _header(file) in (HIT_COLUMNS, HIT_COLUMNS[:-1])
    return False


def _header(table: Path) -> tuple[str, ...]:
    """Return the words of the first line, whatever delimiter and quotes a spreadsheet has saved it with."""
    with reading(table) as stream:
        return tuple(re.findall(r"\w+", stream.readline(_MAX_HEADER_BYTES).decode(errors="replace")))
