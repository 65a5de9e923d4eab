"""Which documents a run still has to write, and what becomes of the files that are in their way."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from newaconf.data import read_rows
from newaconf.formats import Eaf
from newaconf.inference.documents import Document, Request, is_eaf
from newaconf.inference.ledger import IfExists, Ledger
from newaconf.inference.transcriber import Transcriber
from newaconf.utils.errors import UserError, first_few
from newaconf.utils.files import AlreadyExists, check_writable
from newaconf.utils.progress import track

logger = logging.getLogger(__name__)

_EDITED = "Keeping what has been edited: %s. Move a file away to have it made again."
_INCOMPLETE = "Some clips failed or were cut short when these were written: %s. --overwrite tries them again."
_OUTDATED = (
    "Out of date, since the recording or its segments have changed, but kept as it may have been edited: %s. "
    "Move a file away to have it made again."
)
_OTHER_METHOD = (
    "These were made with other options, or with another model or language model. They are kept: %s. "
    "--overwrite makes them again."
)
_RENEWED = "Transcribing again, since the recording or its segments have changed: %s."
_UNKNOWN = "Nothing says what these were made from, so they are taken to be of the present recordings: %s."


class Pending(NamedTuple):
    """The `documents` to write, and the `stale` files that stay although they are outdated or incomplete."""

    documents: dict[Document, IfExists]
    stale: Sequence[Path] = ()


def find_pending(
    request: Request, documents: Sequence[Document], transcriber: Transcriber, overwrite: bool
) -> Pending:
    """Compare the documents that are asked for with the files that earlier runs have left."""
    if request.to_folder:
        return _pending_in_folder(documents, transcriber, overwrite)
    if request.output:
        return _pending_file(documents[0], request.output, request.inputs, transcriber, overwrite)
    return Pending({documents[0]: "keep"})


def _pending_in_folder(documents: Sequence[Document], transcriber: Transcriber, overwrite: bool) -> Pending:
    """Files that exist are kept, so that the same command goes on after a kill, or with new recordings."""
    ledger, pending = Ledger(), {}
    paths_by_warning: dict[str, list[Path]] = defaultdict(list)
    for document in track(documents, "Checking transcripts"):
        path = document.path or Path()
        if_exists, warning = _decide(document, path, ledger, overwrite, transcriber)
        if if_exists:
            check_writable(path, overwrite=True)
            pending[document] = if_exists
        if warning:
            paths_by_warning[warning].append(path)
    for warning, paths in paths_by_warning.items():
        _warn(warning, paths)
    if kept := len(documents) - len(pending):
        logger.info("%d of %d recordings already have their transcripts.", kept, len(documents))
    return Pending(pending, stale=paths_by_warning[_OUTDATED] + paths_by_warning[_INCOMPLETE])


def _decide(
    document: Document, path: Path, ledger: Ledger, overwrite: bool, transcriber: Transcriber
) -> tuple[IfExists | None, str | None]:
    """How to write a file in a folder, or None to leave it; and the warning to give, if any."""
    if not path.is_file():
        return "back up if edited" if overwrite else "keep", None
    entry, is_unedited = ledger.find(path)
    if overwrite and (is_unedited or entry is None or entry.content is None):
        return "back up if edited", None
    if entry is None:
        ledger.adopt(path, document.origins[0])
        return None, _UNKNOWN
    if not any(origin.matches(entry) for origin in document.origins):
        return ("back up", _RENEWED) if overwrite or is_unedited else (None, _OUTDATED)
    if overwrite:
        return None, _EDITED
    if is_unedited and entry.faults:
        return None, _INCOMPLETE
    if not is_unedited or (entry.asked_for and entry.asked_for == transcriber.asked_for(document.clips)):
        return None, None
    # Only now is the model loaded, to tell a real change from a copy or an option that changes nothing.
    return None, None if entry.method and transcriber.accepts(entry.method, document.clips) else _OTHER_METHOD


def _pending_file(
    document: Document, path: Path, inputs: Sequence[Path], transcriber: Transcriber, overwrite: bool
) -> Pending:
    """A single file is the very result that was asked for, so another model's must not pass for it."""
    if overwrite or not path.is_file():
        check_writable(path, overwrite=True)
        if not overwrite:
            return Pending({document: "keep"})
        return Pending(
            {document: "replace" if _is_untranscribed_input(path, inputs) else "back up if edited"}
        )
    entry, is_unedited = Ledger().find(path)
    if entry is None:
        if _links_to_recording(path, document):
            return _pending_in_folder([document], transcriber, overwrite=False)
        reason = ""
    elif not any(origin.matches(entry) for origin in document.origins):
        reason = ", and its recordings were others or have changed"
    elif entry.method and not transcriber.accepts(entry.method, document.clips):
        reason = ", and was made with another model or other options"
    elif is_unedited and entry.faults:
        _warn(_INCOMPLETE, [path])
        return Pending({}, stale=[path])
    else:
        logger.info("Nothing is new, so %s stays as it is.", path)
        return Pending({})
    raise AlreadyExists(
        f"{path} already exists{reason}. Write somewhere else, or give --overwrite, which saves any edits."
    )


def _is_untranscribed_input(path: Path, inputs: Sequence[Path]) -> bool:
    """Whether `path` is an input manifest with no transcripts, which loses nothing by being replaced."""
    is_input = path.resolve() in [source.resolve() for source in inputs]
    return is_input and not any("pred_text" in row for _, row in read_rows(path))


def _links_to_recording(draft: Path, document: Document) -> bool:
    """Whether `draft` names the document's recording as its own. Only an ELAN file can."""
    with suppress(UserError, OSError):
        if is_eaf(draft) and document.clips:
            linked = (link.follow(draft.parent) for link in Eaf(draft).links.values())
            return any(path and path.samefile(document.clips[0].path) for path in linked)
    return False


def _warn(message: str, paths: Sequence[Path]) -> None:
    if paths:
        logger.warning(message, first_few(list(map(str, paths))))
