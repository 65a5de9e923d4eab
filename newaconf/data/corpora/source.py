"""From what the user names to the files that list a corpus, and the reader for their layout."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from newaconf import hub
from newaconf.data.corpora.download import fetch_openslr43
from newaconf.data.corpora.entry import Entry, split_named_by
from newaconf.data.corpora.finder import AudioFinder, files_under
from newaconf.data.corpora.kaldi import WAV_SCP, read_kaldi
from newaconf.data.corpora.nemo import read_nemo
from newaconf.data.corpora.openslr import INDEX_COLUMNS, read_openslr
from newaconf.data.corpora.parquet import read_parquet
from newaconf.data.corpora.table import TABLE_SUFFIXES, read_table
from newaconf.data.manifest import is_manifest
from newaconf.errors import UserError, first_few

logger = logging.getLogger(__name__)

Reader = Callable[[Path, AudioFinder], Iterable[Entry]]

# Where a folder holds several layouts side by side, the earlier one is read.
_PREFERENCE: tuple[Reader, ...] = (read_nemo, read_parquet, read_kaldi, read_openslr, read_table)
_LAYOUTS = "parquet files, JSON Lines manifests, a Kaldi wav.scp, an OpenSLR index, or a CSV or TSV file"
_SHARD = re.compile(r"[-_]?\d+(-of-(?P<count>\d+).*)?\.parquet$")


@dataclass(frozen=True)
class Corpus:
    """The files under `root` that list the utterances, each with the official split that it holds."""

    root: Path
    reader: Reader
    listings: dict[Path, str | None]

    def entries(self) -> Iterator[Entry]:
        finder = AudioFinder(self.root)
        for listing, split in self.listings.items():
            for entry in self.reader(listing, finder):
                yield replace(entry, split=entry.split or split)


def locate(source: str) -> Path:
    """The file or folder that `source` names, fetched first if it is `openslr43` or a Hub id."""
    if source == "openslr43":
        return fetch_openslr43()
    if hub.is_hub_id(source):
        folder = hub.download(source, ["*.parquet"], "dataset")
        if not any(folder.rglob("*.parquet")):
            raise UserError(f"{source} has no parquet files. Download it, and give its folder instead.")
        return folder
    if not Path(source).exists():
        raise UserError(f"{source} does not exist. Give a folder, a file, a Hub dataset id or openslr43.")
    return Path(source)


def open_corpus(path: Path, is_output: Callable[[Path], bool]) -> Corpus:
    """The corpus in a file or a folder. Files for which `is_output` holds are no part of it."""
    if not path.is_dir():
        reader = _reader_for(path)
        if reader is None:
            raise UserError(f"Cannot read a corpus from {path}. Unpack or export it to {_LAYOUTS}.")
        return Corpus(path.parent, reader, {path: None})

    found: dict[tuple[int, int], dict[Path, str | None]] = defaultdict(dict)
    for file in files_under(path):
        if (reader := _reader_for(file)) and not _is_other_json(file) and not is_output(file):
            found[len(file.parts), _PREFERENCE.index(reader)][file] = _split_of(file.relative_to(path))
    if not found:
        raise UserError(f"Found no corpus in {path}. It should hold {_LAYOUTS}.")
    # Official splits come before all else, then the listing nearest to the top.
    depth, layout = min(found, key=lambda key: ("train" not in found[key].values(), key))
    listings = found[depth, layout]
    if "train" in listings.values():
        listings = {file: split for file, split in listings.items() if split}
    else:
        listings = dict.fromkeys(listings)
    for split in dict.fromkeys(listings.values()):
        _check_one_whole([file for file in listings if listings[file] == split], split)
    if others := [str(file) for group in found.values() for file in group if file not in listings]:
        logger.info("Not reading %s.", first_few(others))
    return Corpus(path, _PREFERENCE[layout], listings)


def _reader_for(file: Path) -> Reader | None:
    if file.name == WAV_SCP:
        return read_kaldi
    if file.name in INDEX_COLUMNS:
        return read_openslr
    if file.suffix.lower() == ".parquet":
        return read_parquet
    if file.suffix.lower() in TABLE_SUFFIXES:
        return read_table
    return read_nemo if is_manifest(file) else None


def _is_other_json(file: Path) -> bool:
    """Whether a `.json` file is something like `dataset_info.json`, rather than a manifest."""
    return file.suffix == ".json" and not split_named_by(file.stem) and "manifest" not in file.stem.lower()


def _split_of(relative: Path) -> str | None:
    """The split in the file's name, or else in its folder's."""
    return split_named_by(relative.name) or split_named_by(relative.parent.name)


def _check_one_whole(files: list[Path], split: str | None) -> None:
    """Check that `files` are one listing, or all the shards of one."""
    if len({(file.parent, _SHARD.sub("", file.name)) for file in files}) > 1:
        raise UserError(
            f"Cannot tell which is the {f'{split} split' if split else 'corpus'}: "
            f"{first_few([str(file) for file in files])}. Name the one to read, or move the others away."
        )
    shard = _SHARD.search(files[0].name)
    if shard and shard["count"] and int(shard["count"]) != len(files):
        raise UserError(
            f"{files[0]} is one of {int(shard['count'])} shards, but its folder holds {len(files)}. "
            "Download the corpus again."
        )
