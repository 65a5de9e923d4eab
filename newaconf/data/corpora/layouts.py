"""From the source that a user names to the files that list its utterances, and the reader for their layout.

A listing is a file that lists utterances, such as a manifest, a table or a `wav.scp`. A folder may hold many,
in several layouts, languages and splits, and only those of one corpus are read.
"""

import glob
import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from newaconf.audio import is_named_as_audio
from newaconf.data.corpora import kaldi, lhotse, published, spreadsheets, tables
from newaconf.data.corpora.annotated import is_annotated, read_annotated
from newaconf.data.corpora.columns import ChosenColumns, check_chosen_columns
from newaconf.data.corpora.entry import CorpusEntry, split_named_by
from newaconf.data.corpora.paired import has_pairs, read_paired
from newaconf.data.corpora.search_results import without_search_results
from newaconf.data.manifest import DROPPED_SUFFIX, TRAIN, is_manifest
from newaconf.formats import AudioFinder, files_under
from newaconf.utils import download
from newaconf.utils.errors import UserError, first_few, require, suggest
from newaconf.utils.files import StrPath, cache_folder

logger = logging.getLogger(__name__)


class CorpusLayout(NamedTuple):
    """How to recognise one kind of listing, and how to read it.

    `read` takes the listing and an `AudioFinder`, and also the `chosen` columns if the layout `has_columns`.
    """

    matches: Callable[[Path], bool]
    read: Callable[..., Iterable[CorpusEntry]]
    has_columns: bool = False


# A file has the first layout that matches it. Of several listings side by side, the earlier layout is read.
LAYOUTS = (
    CorpusLayout(lambda file: is_manifest(file) and not lhotse.manifest_kind(file), published.read_nemo),
    CorpusLayout(lambda file: lhotse.manifest_kind(file) == "cuts", lhotse.read_cuts),
    CorpusLayout(lambda file: lhotse.manifest_kind(file) == "supervisions", lhotse.read_supervisions),
    CorpusLayout(published.is_parquet, published.read_parquet, has_columns=True),
    CorpusLayout(kaldi.is_wav_scp, kaldi.read_kaldi),
    CorpusLayout(published.is_openslr_index, published.read_openslr),
    CorpusLayout(tables.is_table, published.read_fleurs_or_table, has_columns=True),
    CorpusLayout(spreadsheets.is_spreadsheet, spreadsheets.read_spreadsheet, has_columns=True),
)
OPENSLR43_URL = "https://www.openslr.org/resources/43/ne_np_female.zip"

_SUPPORTED = (
    "parquet files, JSON Lines manifests, lhotse's cuts or supervisions, a Kaldi wav.scp, an OpenSLR index, "
    "a CSV, TSV, .xlsx or .ods file, ELAN or Praat files, or clips that each have a .lab or .txt file "
    "beside them"
)
_EXPORT_SECONDS = 60  # A spreadsheet that is saved this soon after its CSV export holds the same rows.
_SHARD = re.compile(r"[-_]?\d+(-of-(?P<count>\d+).*)?\.parquet$")

# Listings, each with the official split that it holds.
_Listings = dict[Path, str | None]


@dataclass(frozen=True)
class CorpusReader:
    """Reads the `listings` under `root` that make up a corpus, in the `language` that the user asked for."""

    root: Path
    listings: _Listings
    read: Callable[[Path], Iterable[CorpusEntry]]
    language: str | None

    def entries(self) -> Iterator[CorpusEntry]:
        """Read the entries one at a time. They can be read again."""
        entries = (
            replace(entry, split=entry.split or split)
            for listing, split in self.listings.items()
            for entry in self.read(listing)
        )
        # Rows are not picked if the paths settle the language: those in `nepali/` may call it `ne`.
        paths = (self.root.resolve().name / listing.relative_to(self.root) for listing in self.listings)
        if self.language and not all(_names_language(path, self.language) for path in paths):
            return _entries_in_language(entries, self.language, self.root)
        return _refuse_mixed_languages(entries)


def locate_corpus(source: StrPath, language: str | None) -> Path:
    """Return the file or folder that `source` names. `openslr43` and Hub datasets are fetched first."""
    if source == "openslr43":
        return download.unzip_from_url(OPENSLR43_URL, cache_folder() / "openslr43")
    if isinstance(source, str) and download.is_hub_id(source):
        return _fetch_hub_dataset(source, language)
    if not Path(source).exists():
        raise UserError(f"{source} does not exist. Give a folder, a file, a Hub dataset id or openslr43.")
    return Path(source)


def _fetch_hub_dataset(hub_id: str, language: str | None) -> Path:
    """Choose among the files by their names first, since all of a multilingual corpus can take terabytes."""
    root = Path(hub_id)
    names = download.list_hub_files(hub_id, "dataset")
    files = [root / name for name in sorted(names) if name.endswith(".parquet")]
    if not files:
        raise UserError(f"{hub_id} has no parquet files. Download it, and give its folder instead.")
    _, listings = _choose_listings(root, files, language)
    patterns = [glob.escape(file.relative_to(root).as_posix()) for file in listings]
    return download.from_hub(hub_id, patterns, "dataset")


def open_corpus(
    source: StrPath,
    *,
    language: str | None = None,
    tiers: Sequence[str] = (),
    columns: ChosenColumns | None = None,
    exclude: Callable[[Path], bool] = lambda _: False,
) -> CorpusReader:
    """Find the corpus in a file or a folder, passing over the listings for which `exclude` holds.

    A listing in one of the LAYOUTS comes first. ELAN and Praat files are read if there is none, or if `tiers`
    are named. Then come clips with a transcript file beside each, and last of all a spreadsheet, since
    a folder may hold one for any purpose. If `columns` are chosen, only a listing that has columns is read.
    """
    chosen = columns or {}
    check_chosen_columns(chosen)
    require(not (tiers and chosen), "--tier is for ELAN and Praat files, and --column for tables. Give one.")
    path = Path(source)
    root, files = (path, list(files_under(path))) if path.is_dir() else (path.parent, [path])
    finder = AudioFinder(root)
    documents = [file for file in files if not is_named_as_audio(file)]
    documents = without_search_results(documents) if path.is_dir() else documents
    annotated = [file for file in documents if is_annotated(file)]
    candidates = [file for file in documents if _is_listing(file) and not exclude(file)]
    if tiers and not annotated:
        raise UserError(f"--tier is for .eaf and .TextGrid files, and {path} has none. Leave it out.")

    is_paired = has_pairs(files)
    if chosen:
        candidates = [file for file in candidates if (own := _layout_of(file)) and own.has_columns]
        require(candidates, f"--column is for tables, spreadsheets and parquet files, and {path} has none.")
        annotated, is_paired = [], False
    if path.is_dir():
        candidates = _spreadsheets_or_others(candidates, finder, chosen, bool(annotated) or is_paired)

    if not tiers and is_paired and _are_only_side_tables(candidates, finder, chosen):
        if not annotated:
            splits = _splits_by_folder(_files_in_language(finder.files, root, language), root)
            return _already_read(root, read_paired(list(splits), root, language), splits, language)
        logger.warning("Not reading the .lab and .txt files in %s, since it has ELAN or Praat files.", path)
    if annotated and (tiers or not candidates):
        splits = _splits_by_folder(_files_in_language(annotated, root, language), root)
        return _already_read(root, read_annotated(list(splits), root, tiers), splits, language)
    if annotated:
        logger.info("Not reading the ELAN and Praat files in %s. To read them instead, give --tier.", path)

    if path.is_dir():
        layout, listings = _choose_listings(root, candidates, language)
    elif own_layout := _layout_of(path):
        layout, listings = own_layout, {path: None}
    else:
        raise UserError(f"Cannot read a corpus from {path}. Unpack or export it to {_SUPPORTED}.")
    read = partial(layout.read, chosen=chosen) if layout.has_columns else layout.read
    return CorpusReader(root, listings, lambda listing: read(listing, finder), language)


def _already_read(
    root: Path, entries: dict[Path, list[CorpusEntry]], splits: _Listings, language: str | None
) -> CorpusReader:
    return CorpusReader(root, {file: splits[file] for file in entries}, entries.__getitem__, language)


# Choosing among the files


def _layout_of(file: Path) -> CorpusLayout | None:
    return next((layout for layout in LAYOUTS if layout.matches(file)), None)


def _is_listing(file: Path) -> bool:
    """Whether a file that was found in a folder lists utterances. Most `.json` files there do not."""
    if file.name.endswith(DROPPED_SUFFIX) or not _layout_of(file):
        return False
    if file.suffix.lower() == ".json":
        return bool(
            split_named_by(file.stem) or "manifest" in file.stem.lower() or lhotse.manifest_kind(file)
        )
    return True


def _spreadsheets_or_others(
    listings: list[Path], finder: AudioFinder, chosen: ChosenColumns, has_other_transcripts: bool
) -> list[Path]:
    """Return the spreadsheets that list clips if the folder has no other corpus, and otherwise the rest."""
    books = [file for file in listings if spreadsheets.is_spreadsheet(file) and file.is_file()]
    others = [file for file in listings if not spreadsheets.is_spreadsheet(file)]
    if not books:
        return others
    try:
        has_no_other_corpus = not has_other_transcripts and _are_only_side_tables(others, finder, chosen)
    except UserError:  # A table that cannot be read gives its own message later, if it is the corpus.
        has_no_other_corpus = False
    if has_no_other_corpus:
        # A split is never passed over. If none lists clips, reading the largest says what it lacks.
        of_clips = (
            book
            for book in books
            if len(books) == 1 or split_named_by(book.name) or spreadsheets.lists_clips(book, finder, chosen)
        )
        return list(of_clips) or [max(books, key=lambda book: book.stat().st_size)]
    _log_unread_spreadsheets(books, others)
    return others


def _log_unread_spreadsheets(books: list[Path], listings: list[Path]) -> None:
    exports = {file.with_suffix(""): file for file in listings if tables.is_table(file) and file.is_file()}
    for book in books:
        export = exports.get(book.with_suffix(""))
        if export and book.stat().st_mtime > export.stat().st_mtime + _EXPORT_SECONDS:
            logger.warning("%s is older than %s, and may be out of date.", export, book.name)
    logger.info(
        "Not reading %s. To read a spreadsheet, name it as the source.", first_few([*map(str, books)])
    )


def _are_only_side_tables(files: Sequence[Path], finder: AudioFinder, chosen: ChosenColumns) -> bool:
    """Whether all of the files are tables of something other than clips, such as speakers."""
    if not all(tables.is_table(file) and not published.is_openslr_index(file) for file in files):
        return False
    return not any(published.is_fleurs(file) or tables.lists_clips(file, finder, chosen) for file in files)


def _choose_listings(root: Path, files: list[Path], language: str | None) -> tuple[CorpusLayout, _Listings]:
    """Choose the listings of one layout at one depth: those with official splits, or else the topmost."""
    groups: dict[tuple[int, int], _Listings] = defaultdict(dict)
    for file in _files_in_language(files, root, language):
        split = split_named_by(file.name) or split_named_by(file.relative_to(root).parent.name)
        groups[len(file.parts), LAYOUTS.index(_layout_of(file))][file] = split
    if not groups:
        raise UserError(f"Found no corpus in {root}. It should hold {_SUPPORTED}.")
    depth, layout = min(groups, key=lambda key: (TRAIN not in groups[key].values(), key))
    listings = _official_splits_only(groups.pop((depth, layout)))
    _check_one_folder(listings, root)
    for split in dict.fromkeys(listings.values()):
        _check_one_listing([file for file in listings if listings[file] == split], split)
    if others := [str(file) for group in groups.values() for file in group]:
        logger.info("Not reading %s.", first_few(others))
    return LAYOUTS[layout], listings


def _splits_by_folder(files: list[Path], root: Path) -> _Listings:
    """Only a top folder's whole name marks a split: test.eaf and "training day" are ordinary names."""
    tops = {file: file.relative_to(root).parts[0] for file in files}
    splits = {file: split_named_by(top) if top.isalpha() else None for file, top in tops.items()}
    return _official_splits_only(splits)


def _official_splits_only(listings: _Listings) -> _Listings:
    """Splits are official only if train is among them, and then files outside them are left out."""
    if TRAIN not in listings.values():
        return dict.fromkeys(listings)
    if others := [str(file) for file, split in listings.items() if not split]:
        message = "Not reading %s: only the official splits are, and it is in none of them."
        logger.warning(message, first_few(others))
    return {file: split for file, split in listings.items() if split}


def _check_one_folder(listings: Iterable[Path], root: Path) -> None:
    """Refuse listings from folders side by side, unless those are named for splits."""
    folders = {
        "/".join(part for part in listing.relative_to(root).parent.parts if not split_named_by(part))
        for listing in listings
    }
    if len(folders) > 1:
        raise UserError(
            f"{root} holds several corpora or languages: {first_few(sorted(folders))}. "
            "Name the one to read, or choose it with --language and its folder's name."
        )


def _check_one_listing(files: list[Path], split: str | None) -> None:
    """Check that `files` are one listing, or all the shards of one."""
    if len({(file.parent, _SHARD.sub("", file.name)) for file in files}) > 1:
        raise UserError(
            f"Cannot tell which is the {f'{split} split' if split else 'corpus'}: "
            f"{first_few([str(file) for file in files])}. "
            "Name the one to read, choose it with --language, or move the others away."
        )
    shard = _SHARD.search(files[0].name)
    if shard and shard["count"] and int(shard["count"]) != len(files):
        raise UserError(
            f"{files[0]} is one of {int(shard['count'])} shards, but its folder holds {len(files)}. "
            "Download the corpus again."
        )


# Taking one language from a corpus of many, whether its paths or its rows tell them apart


def _names_language(path: Path, language: str) -> bool:
    """Whether `language` is a word of the path, as `ne` and `ne_np` are of `data/ne_np/dev.tsv`."""
    word = rf"(?<![a-z0-9]){re.escape(language)}(?![a-z0-9])"
    return re.search(word, path.with_suffix("").as_posix(), re.IGNORECASE) is not None


def _files_in_language(files: list[Path], root: Path, language: str | None) -> list[Path]:
    """Return the files whose paths name the language, or all of them if none does."""
    return [file for file in files if language and _names_language(file.relative_to(root), language)] or files


def _entries_in_language(entries: Iterable[CorpusEntry], language: str, root: Path) -> Iterator[CorpusEntry]:
    seen = set()
    for entry in entries:
        if entry.language:
            seen.add(entry.language.casefold())
            if entry.language.casefold() == language.casefold():
                yield entry
    if language.casefold() not in seen:
        advice = suggest(language, seen) if seen else "Check the name, or leave --language out."
        raise UserError(f"No folder, file or row of {root} is marked as '{language}'. {advice}")


def _refuse_mixed_languages(entries: Iterable[CorpusEntry]) -> Iterator[CorpusEntry]:
    first = None
    for entry in entries:
        first = first or entry.language
        if first and entry.language and entry.language.casefold() != first.casefold():
            raise UserError(
                f"{entry.where}: this row is in '{entry.language}', and earlier ones are in '{first}'. "
                "Choose one with --language."
            )
        yield entry
