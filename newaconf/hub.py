"""Fetching models and corpora from the Hugging Face Hub into its cache."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from newaconf.errors import UserError, first_line

_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+(@[\w./-]+)?", re.ASCII)
_FILE_SUFFIXES = {".ckpt", ".csv", ".json", ".jsonl", ".nemo", ".parquet", ".tsv"}


def is_hub_id(source: str) -> bool:
    """Whether `source` is `owner/name[@revision]`, rather than a path or a mistyped one."""
    if not _HUB_ID.fullmatch(source):
        return False
    path = Path(source)
    return path.suffix not in _FILE_SUFFIXES and not Path(path.parts[0]).exists()


def list_dataset(hub_id: str) -> list[str]:
    """The names of a dataset's files, without fetching them. Offline, the names of those in the cache."""
    import huggingface_hub

    repo, _, revision = hub_id.partition("@")
    try:
        return huggingface_hub.list_repo_files(repo, repo_type="dataset", revision=revision or None)
    except Exception:  # Asked for no files, `download` finds the cached folder or says what is wrong.
        folder = download(hub_id, [], "dataset")
        return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def download(hub_id: str, patterns: Sequence[str], kind: Literal["model", "dataset"]) -> Path:
    """The folder that holds those files of `owner/name[@revision]` whose names match `patterns`."""
    import huggingface_hub
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

    repo, _, revision = hub_id.partition("@")
    page = f"https://huggingface.co/{'datasets/' if kind == 'dataset' else ''}{repo}"
    try:
        return Path(
            huggingface_hub.snapshot_download(
                repo, repo_type=kind, revision=revision or None, allow_patterns=list(patterns)
            )
        )
    except GatedRepoError:
        cure = f"it is gated. Accept its terms at {page}, run `hf auth login`, and try again"
    except RepositoryNotFoundError:
        cure = (
            f"it is neither a path here nor a public {kind} on the Hub. "
            "Check the name; if it is private, run `hf auth login`"
        )
    except RevisionNotFoundError:
        cure = f"it has no revision '{revision}'. See {page}"
    except Exception as error:  # The client passes on its HTTP library's errors, which change by release.
        reason = first_line(error).rstrip(".")
        cure = (
            f"{reason}. Check the connection, and run `hf auth login` if it is gated; "
            f"or download it from {page} and give its folder instead"
        )
    raise UserError(f"Cannot fetch {hub_id}: {cure}.")
