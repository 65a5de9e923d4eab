"""Sending a model to the Hugging Face Hub, and nothing else that lies in its folder or its files.

The model is loaded and written afresh in a temporary folder, and only that is sent. Stray files and any
metadata in the weights' file thus stay behind.
"""

import copy
import hashlib
import logging
import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from newaconf import __version__
from newaconf.card import CARD_FILES, HUB_ID, LM_FILES, README_FILE, Card, Readme, copy_without_comments
from newaconf.model import TOKENIZER_FILE, TRAINED_ON_FILE, TRANSFORMERS_FILES, AcousticModel, Loaded
from newaconf.port.source import open_model
from newaconf.text import TAG, WORD_START, Tokenizer
from newaconf.utils.errors import UserError, first_few, first_line, require
from newaconf.utils.files import StrPath, file_sha256, read_json, read_text, to_json

if TYPE_CHECKING:
    from huggingface_hub import RepoFile

logger = logging.getLogger(__name__)

# Left from an earlier push, any of these would be taken for a part of the new model.
_MODEL_FILES = (*CARD_FILES, TOKENIZER_FILE, TRAINED_ON_FILE, *TRANSFORMERS_FILES)
# transformers keeps whatever settings a model came with, among them the paths that it was loaded from.
_PATH_KEY = re.compile(r"(^|_)(path|file|dir)s?$")
_ABSOLUTE_PATH = re.compile(r"(~?/|[A-Za-z]:[\\/]|\\\\)[^\\/]+[\\/]")
_SHORTEST_TELLING_PIECE = 4


@dataclass(frozen=True)
class Upload:
    """The `files` that are sent, with their sizes in bytes, and those that are `removed` from the repository.

    A dry run has no `url`.
    """

    repo: str
    files: Mapping[str, int]
    removed: Sequence[str] = ()
    url: str | None = None

    def table(self) -> str:
        lines = [f"{size:>15,}  {name}" for name, size in self.files.items()]
        return "\n".join(
            [f"{'Bytes':>15}  File", *lines, *(f"{'removed':>15}  {name}" for name in self.removed)]
        )


def push(
    model: StrPath | Loaded,
    repo: str,
    *,
    public: bool = False,
    with_lm: bool = False,
    dry_run: bool = False,
    language: str | None = None,
    overwrite: bool = False,
) -> Upload:
    """Send a model and its card to a repository on the Hub, in one commit.

    Args:
        model: Anything that `newaconf.load` opens, or what it returned.
        repo: The repository, as "owner/name". It is made if it does not exist.
        public: Make a new repository public, and allow sending to one that already is.
        with_lm: Send the model's language model too, which holds its text nearly word for word.
        dry_run: Only list the files, without contacting the Hub.
        language: The language to take from a multilingual `model` that is not loaded yet.
        overwrite: Replace or remove the files of another model in the repository, or its README.md.
    """
    require(re.fullmatch(HUB_ID, repo), f"'{repo}' is not the name of a repository. Write it as owner/name.")
    opened = open_model(model, language=language) if isinstance(model, str | PathLike) else model.model
    with tempfile.TemporaryDirectory(prefix="newaconf-") as scratch:
        folder = Path(scratch)
        _write_for_others(opened, folder, repo, with_lm)
        upload = Upload(repo, {path.name: path.stat().st_size for path in sorted(folder.iterdir())})
        if dry_run:
            return upload
        try:
            return _send(upload, folder, public, overwrite)
        except UserError:
            raise
        except Exception as error:  # The client passes on its HTTP library's errors, which change by release.
            raise UserError(f"Cannot push to {repo}: {_explain(error)}") from None


# What is sent


def _write_for_others(model: AcousticModel, folder: Path, repo: str, with_lm: bool) -> None:
    own = model.card.for_weights(model.fingerprint)
    require(own.lm or not with_lm, "The model has no language model to send. `newaconf bundle` adds one.")
    if own.lm and with_lm:
        copy_without_comments(own.lm.checked_path(), path := folder / own.lm.file)
        card = replace(own, lm=replace(own.lm, path=path, sha256=file_sha256(path)))
        logger.warning("%s holds the text that it was made from nearly word for word.", own.lm.file)
    else:
        card = own.with_lm(None)
        if own.lm:
            logger.info(
                "Leaving the language model out, so the model will decode greedily. --with-lm sends it."
            )
    card = replace(card, based_on={name: each for name, each in card.based_on.items() if name != repo})
    readme = _readme(model, own, card, repo)

    shared = copy.copy(model)  # It has the same tensors.
    shared.card = replace(card, readme=None)
    shared.save(folder)
    (folder / README_FILE).write_bytes(str(readme).encode())
    if (path := folder / TOKENIZER_FILE).is_file():
        tokenizer = Tokenizer.load(path)
        path.write_bytes(tokenizer.without_provenance().serialised)
        _mention_words(tokenizer)
    for path in folder.glob("*config.json"):
        path.write_bytes(to_json(_without_paths(read_json(path))).encode())


def _readme(model: AcousticModel, own: Card, sent: Card, repo: str) -> Readme:
    """A new card with the user's notes, or else the one that they have edited, if that is still true."""
    earlier, readme = Readme.read(own.readme), model.readme(sent, repo)
    if earlier is None:
        if own.readme and own.readme.exists():
            read_text(own.readme)  # It may be a card in another encoding, whose notes must not be lost.
            logger.warning("%s is not a card that newaconf wrote, so a new one is sent instead.", own.readme)
        return readme
    if earlier.is_edited or earlier.notes.strip():
        logger.info("What you have written in %s is sent too.", own.readme)
    if not earlier.is_edited:
        return readme._replace(notes=earlier.notes)
    require(
        earlier.checksum == model.readme(own).checksum,
        f"{own.readme} was edited, and is now out of date. Move it away, run `newaconf bundle` for a new "
        "card, and add your text below the last line of that.",
    )
    return earlier


def _mention_words(tokenizer: Tokenizer) -> None:
    """The model cannot do without its pieces, and from a small corpus they may be whole words and names."""
    spoken = {piece.strip(WORD_START) for piece in tokenizer.pieces if not TAG.fullmatch(piece)}
    if words := [each for each in spoken if len(each) >= _SHORTEST_TELLING_PIECE]:
        longest = first_few(sorted(words, key=lambda each: (-len(each), each)), 10)
        logger.warning("%s has words, or parts of them, from its text: %s.", TOKENIZER_FILE, longest)


def _without_paths(values: Mapping[str, Any]) -> dict[str, Any]:
    def is_path(key: str, value: object) -> bool:
        if isinstance(value, list):
            return any(is_path(key, each) for each in value)
        return isinstance(value, str) and bool(_PATH_KEY.search(key) or _ABSOLUTE_PATH.match(value))

    kept = {key: value for key, value in values.items() if not is_path(key, value)}
    return {key: _without_paths(value) if isinstance(value, dict) else value for key, value in kept.items()}


# Sending it


def _send(upload: Upload, folder: Path, public: bool, overwrite: bool) -> Upload:
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, RepoFile
    from huggingface_hub.errors import RepositoryNotFoundError

    api, repo = HfApi(), upload.repo
    try:
        found = api.repo_info(repo)
    except RepositoryNotFoundError:
        found = None
    is_public = not found.private if found else public
    require(
        public or not is_public, f"{repo} is public. To send the model there all the same, give --public."
    )

    entries = api.list_repo_tree(repo) if found else ()
    there = {each.path: each for each in entries if isinstance(each, RepoFile)}
    upload = replace(upload, removed=[name for name in _MODEL_FILES if name in there.keys() - upload.files])
    replaced = [name for name in upload.files if name in there and not _is_same(there[name], folder / name)]
    require(
        overwrite or not (replaced or upload.removed),
        f"This would replace or remove {first_few([*replaced, *upload.removed])} in {repo}. "
        "Push to another repository, or give --overwrite.",
    )
    if public and not is_public:  # Its history may hold what was never meant for everyone.
        logger.warning("%s is private, and stays so. Its settings on the Hub can change that.", repo)
    if set(upload.removed) & set(LM_FILES):
        logger.warning(
            "The history of %s keeps its language model. To be rid of it, use a new repository.", repo
        )
    logger.info("Sending to %s, which is %s:\n%s", repo, "public" if is_public else "private", upload.table())

    if not found:  # Without exist_ok, this fails on a repository that we have not looked at.
        api.create_repo(repo, private=not public)
    additions = [CommitOperationAdd(name, folder / name) for name in upload.files]
    api.create_commit(
        repo,
        [*additions, *map(CommitOperationDelete, upload.removed)],
        commit_message=f"Add a model from newaconf {__version__}",
        parent_commit=found.sha if found else None,
    )
    return replace(upload, url=f"{api.endpoint}/{repo}")


def _is_same(remote: "RepoFile", path: Path) -> bool:
    if remote.lfs:
        return remote.lfs.sha256 == file_sha256(path)
    with path.open("rb") as stream:  # This is how git names a file's content.
        start = hashlib.sha1(b"blob %d\0" % path.stat().st_size)
        return remote.blob_id == hashlib.file_digest(stream, lambda: start).hexdigest()


def _explain(error: Exception) -> str:
    from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled

    match error:
        case OfflineModeIsEnabled():
            return "HF_HUB_OFFLINE is set. Unset it, and try again."
        case HfHubHTTPError() if error.response.status_code in (401, 403, 409):
            return "access was refused. Run `hf auth login` with a token that may write to that repository."
        case ValueError():  # The Hub checks the card's metadata, and lists its objections on several lines.
            return " ".join(str(error).split())
    return f"{first_line(error).rstrip('.')}. Check the connection, and run the command again."
