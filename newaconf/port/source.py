"""From a path or a Hub id to a model, whatever its format."""

import fnmatch
import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path

from newaconf.card import CARD_FILE, HUB_ID, LM_FILES, README_FILE, license_in
from newaconf.model import (
    CONFIG_FILE,
    TOKENIZER_FILE,
    TRAINED_ON_FILE,
    WEIGHTS_FILE,
    AcousticModel,
    family_of,
    holds_in_earlier_format,
    load_model,
    names_ctc,
    save_model,
)
from newaconf.port import parakeet
from newaconf.port.indicconformer import DANDA_HEAD_FILE
from newaconf.port.nemo import port_nemo
from newaconf.utils import download
from newaconf.utils.errors import UserError, first_few, require
from newaconf.utils.files import StrPath, file_sha256, read_json

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Release:
    """A known model at a fixed revision. `files` gives each file's SHA-256, where one is published."""

    revision: str
    files: Mapping[str, str | None]
    license: str | None = None


RELEASES = {
    "ai4bharat/indicconformer_stt_ne_hybrid_ctc_rnnt_large": Release(
        "cd09ba7720f3b17d259f6bfd03e1463bc5ba517d",
        {
            # As Kriti's export script pins it.
            "indicconformer_stt_ne_hybrid_rnnt_large.nemo": (
                "8c75fee5d82e61d31ddc4e891875617f730b4dfef0f4b226ff1e576bf4143039"
            )
        },
        "mit",
    ),
    "harrrshall/kriti": Release(
        "762d1c17edaff0a548f3483e37e491fe8cc77971",
        {
            "kriti.nemo": "0144854f0cc78f4b6115b75089fad632c39207d5256e53f92da996b9bbe43582",
            DANDA_HEAD_FILE: "5874b6fc6b4f1172dffa249a42f5054ffe196cff9b97854fe180eafc4134e9bb",
        },
        "mit",
    ),
    "facebook/w2v-bert-2.0": Release(
        "da985ba0987f70aaeb84a80f2851cfac8c697a7b",
        {CONFIG_FILE: None, WEIGHTS_FILE: "eb890c9660ed6e3414b6812e27257b8ce5454365d5490d3ad581ea60b93be043"},
        "mit",
    ),
    "nvidia/parakeet-ctc-0.6b": Release(
        "ad09ba1cc62743fbc9814de5d2016fca9096485a",
        dict.fromkeys(parakeet.FILES)
        | {WEIGHTS_FILE: "a1f5b1d2bc66d4a812a1c8ea48a9aa8678f863e1bd3ecbec3c75abd720897fda"},
        "cc-by-4.0",
    ),
}

# A repository may hold the same large weights in several forms, each known by its first pattern. Best first.
_CHECKPOINT_FORMS = (("*.nemo", DANDA_HEAD_FILE), ("*.ckpt", f"*{TOKENIZER_FILE}"))


def open_model(
    source: StrPath, *, language: str | None = None, tokenizer: StrPath | None = None
) -> AcousticModel:
    """The model in a model folder, a checkpoint, a folder that holds one, or a Hub repository.

    `language` chooses among the heads of a multilingual checkpoint, or is the one that a Whisper writes.
    It has no effect on any other model. `tokenizer` is the SentencePiece file of a `.ckpt`.
    """
    path = locate(source, language)
    require(
        path.exists(), f"{source} does not exist. Give a model folder, a .nemo or .ckpt file, or a Hub id."
    )
    if _is_model_folder(path):
        require(not tokenizer, f"{source} has its own tokenizer. Leave --tokenizer out.")
        model = parakeet.port_parakeet(path) if parakeet.is_parakeet(path) else load_model(path, language)
    else:
        checkpoint = path if path.is_file() else _only_checkpoint(path, source)
        model = port_nemo(checkpoint, language, Path(tokenizer) if tokenizer else None)
    if repo := _repo_of(path):
        release = RELEASES.get(repo.lower())
        license = release.license if release else license_in(path / README_FILE)
        model.card = replace(model.card, based_on={repo: license, **model.card.based_on})
    return model


def _repo_of(folder: Path) -> str | None:
    """The id of the repository that `locate` has downloaded into `folder`, if it is such a one."""
    cached = re.search(r"/models--([^/]+?)--([^/]+)/snapshots/\w+$", folder.as_posix())
    repo = "/".join(cached.groups()) if cached else ""
    return repo if re.fullmatch(HUB_ID, repo) else None


def convert(
    source: StrPath,
    out_dir: StrPath,
    *,
    language: str | None = None,
    tokenizer: StrPath | None = None,
    overwrite: bool = False,
) -> AcousticModel:
    """Write the model that `open_model` finds in `source` as the model folder `out_dir`, and return it."""
    model = open_model(source, language=language, tokenizer=tokenizer)
    if not overwrite and holds_in_earlier_format(out_dir, model):
        logger.info("%s already holds this model.", out_dir)
    else:
        save_model(model, out_dir, overwrite=overwrite)
        logger.info("Wrote %s: %s parameters.", out_dir, f"{model.parameter_count():,}")
    return model


def locate(source: StrPath, language: str | None = None) -> Path:
    """The path itself, or the folder that a Hub id has been downloaded into."""
    if not (isinstance(source, str) and download.is_hub_id(source)):
        return Path(source)
    folder = _download_model(source, language)
    if _checkpoints(folder) or _is_model_folder(folder):
        return folder
    raise UserError(
        f"{source} holds no .nemo or .ckpt file, and no model of a kind that newaconf reads."
        + _upgrade_hint(folder)
    )


def _is_model_folder(path: Path) -> bool:
    return path.is_dir() and (bool(family_of(path)) or parakeet.is_parakeet(path))


def _only_checkpoint(folder: Path, source: StrPath) -> Path:
    checkpoints = _checkpoints(folder)
    if len(checkpoints) == 1:
        return checkpoints[0]
    if family_of(folder / "model"):
        raise UserError(f"{source} is an experiment folder. Its model is {folder / 'model'}.")
    if checkpoints:
        names = first_few([str(path) for path in checkpoints])
        raise UserError(f"{source} holds several checkpoints. Name one: {names}.")
    raise UserError(
        f"{source} holds no .nemo or .ckpt file, and no whole model folder.{_upgrade_hint(folder)}"
    )


def _checkpoints(folder: Path) -> list[Path]:
    """The `.nemo` files, which carry their tokenizer, or else the `.ckpt`s. The top level comes first."""
    for pattern in ("*.nemo", "*.ckpt", "**/*.nemo", "**/*.ckpt"):
        if found := sorted(path for path in folder.glob(pattern) if path.is_file() and path.name[0] != "."):
            return found
    return []


def _upgrade_hint(folder: Path) -> str:
    """A sentence for a CTC model that a later transformers may read. It is empty for anything else."""
    if not ((folder / CONFIG_FILE).is_file() and names_ctc(read_json(folder / CONFIG_FILE))):
        return ""
    return (
        f" Its CTC model is of a kind that transformers {version('transformers')} does not know. "
        "Run: pip install --upgrade transformers"
    )


def _download_model(hub_id: str, language: str | None) -> Path:
    """Download one form of the repository's model, and return its folder. A known release is verified."""
    repo, _, revision = hub_id.partition("@")
    release = RELEASES.get(repo.lower())
    if release is None or revision not in ("", release.revision):
        needed = _needed_files(hub_id, language)
        with suppress(UserError):  # The card names the licence. Offline, a cache that lacks it will do.
            return download.from_hub(hub_id, [*needed, README_FILE], "model")
        return download.from_hub(hub_id, needed, "model")
    try:
        folder = download.from_hub(f"{repo}@{release.revision}", list(release.files), "model")
    except UserError as error:
        command = f"hf download {repo} {' '.join(release.files)} --revision {release.revision}"
        raise UserError(f"{error} To fetch it on another machine, run `{command} --local-dir DIR`.") from None
    for name, published in release.files.items():
        if published and file_sha256(folder / name) != published:
            raise UserError(
                f"{name} from {repo} does not have its published SHA-256. "
                f"Delete {(folder / name).resolve()} and try again."
            )
    return folder


def _needed_files(hub_id: str, language: str | None) -> Sequence[str]:
    """The patterns of the files that make up the repository's model."""
    names = download.list_hub_files(hub_id, "model")
    bundled = (CARD_FILE, *LM_FILES) if CARD_FILE in names else ()
    for form in _CHECKPOINT_FORMS:
        if fnmatch.filter(names, form[0]) and not bundled:
            return form
    folder = download.from_hub(hub_id, [CONFIG_FILE] if CONFIG_FILE in names else [], "model")
    if parakeet.is_parakeet(folder):
        return parakeet.FILES
    family = family_of(folder)
    return (*family.hub_files(names, language), TRAINED_ON_FILE, *bundled) if family else ()
