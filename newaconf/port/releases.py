"""Fetching a model from the Hub: the known releases at a fixed revision, with their hashes checked."""

import fnmatch
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from newaconf import hub
from newaconf.errors import UserError
from newaconf.files import file_sha256
from newaconf.model.folder import CONFIG_FILE, TOKENIZER_FILE, WEIGHTS_FILE
from newaconf.port import kriti, parakeet


@dataclass(frozen=True)
class Release:
    """`files` gives each file's SHA-256, or None where its makers publish none."""

    revision: str
    files: Mapping[str, str | None]


RELEASES = {
    "ai4bharat/indicconformer_stt_ne_hybrid_ctc_rnnt_large": Release(
        "cd09ba7720f3b17d259f6bfd03e1463bc5ba517d", {"indicconformer_stt_ne_hybrid_rnnt_large.nemo": None}
    ),
    "harrrshall/kriti": Release(
        "762d1c17edaff0a548f3483e37e491fe8cc77971",
        {
            "kriti.nemo": "0144854f0cc78f4b6115b75089fad632c39207d5256e53f92da996b9bbe43582",
            kriti.HEAD_FILE: "5874b6fc6b4f1172dffa249a42f5054ffe196cff9b97854fe180eafc4134e9bb",
        },
    ),
    "nvidia/parakeet-ctc-0.6b": Release(
        "ad09ba1cc62743fbc9814de5d2016fca9096485a",
        dict.fromkeys(parakeet.FILES)
        | {WEIGHTS_FILE: "a1f5b1d2bc66d4a812a1c8ea48a9aa8678f863e1bd3ecbec3c75abd720897fda"},
    ),
}

# What to fetch from any other repository, best first. It may hold the same large weights in several forms,
# each known by its first pattern.
_FORMS = (
    ("*.nemo", kriti.HEAD_FILE),
    ("*.ckpt", f"*{TOKENIZER_FILE}"),
    (CONFIG_FILE, WEIGHTS_FILE, TOKENIZER_FILE, *parakeet.FILES),
)


def fetch_model(hub_id: str) -> Path:
    """The repository's folder, with the whole of one form of its model fetched."""
    repo, _, revision = hub_id.partition("@")
    release = RELEASES.get(repo.lower())
    if release is None or revision not in ("", release.revision):
        names = hub.list_files(hub_id, "model")
        form = next((form for form in _FORMS if fnmatch.filter(names, form[0])), ())
        return hub.download(hub_id, form, "model")
    folder = hub.download(f"{repo}@{release.revision}", list(release.files), "model")
    for name, published in release.files.items():
        if published and file_sha256(folder / name) != published:
            raise UserError(
                f"{name} from {repo} does not have its published SHA-256. "
                f"Delete {(folder / name).resolve()} and try again."
            )
    return folder
