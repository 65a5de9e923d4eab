"""Which of a model folder's files the card brings, and which of them may be replaced or removed."""

import gzip
import logging
import shutil
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path

from newaconf.card.facts import CARD_FILE, LM_FILES, README_FILE, Card, read_card
from newaconf.card.readme import Readme
from newaconf.utils.errors import UserError, require
from newaconf.utils.files import Content, file_sha256, reading, to_json

logger = logging.getLogger(__name__)

CARD_FILES = (CARD_FILE, README_FILE, *LM_FILES)

_ARPA_HEADER = b"\\data\\"
_RENEW = "For a new card, move it away and run `newaconf bundle`."


def card_files(card: Card, readme: Readme, folder: Path) -> dict[str, Content]:
    """The files that `card` adds to `folder`. None of them would replace what a user has written there."""
    files: dict[str, Content] = {}
    if card.lm:
        target = folder / card.lm.file
        require(
            not target.is_file() or file_sha256(target) == card.lm.sha256 or target.name in own_files(folder),
            f"The language model would replace {target}, which newaconf did not put there. Move it away.",
        )
        files[card.lm.file] = partial(shutil.copyfile, card.lm.checked_path())

    path = folder / README_FILE
    earlier = Readme.read(path if path.exists() else card.readme)
    if earlier and earlier.is_edited:
        if not path.exists():
            files[README_FILE] = str(earlier).encode()
        if earlier.checksum != readme.checksum:
            logger.warning("%s is out of date, but is kept since it was edited. %s", path, _RENEW)
    elif earlier or not path.exists():
        files[README_FILE] = str(readme._replace(notes=earlier.notes if earlier else "")).encode()
    else:
        logger.warning("%s is not newaconf's card in UTF-8, so it is kept as it is. %s", path, _RENEW)
    return files | {CARD_FILE: to_json(card.as_dict()).encode()}


def own_files(folder: Path) -> list[str]:
    """The names of the card's files in `folder` that hold nothing of a user's, and so go with their model."""
    names = [CARD_FILE]
    readme = Readme.read(folder / README_FILE)
    if readme and not readme.is_edited and not readme.notes.strip():
        names.append(README_FILE)
    with suppress(UserError):
        if (lm := read_card(folder).lm) and lm.is_intact:
            names.append(lm.file)
    return names


def copy_without_comments(arpa: Path, target: Path) -> None:
    """Copy an ARPA file less what precedes its header, where tools note their inputs' paths, as gzip does."""
    with reading(arpa) as source, target.open("wb") as stream:
        is_packed = arpa.suffix == ".gz"
        with gzip.GzipFile("", "wb", 3, stream, mtime=0) if is_packed else nullcontext(stream) as copy:
            next((line for line in source if line.strip().endswith(_ARPA_HEADER)), None)
            copy.write(_ARPA_HEADER + b"\n")
            shutil.copyfileobj(source, copy)
