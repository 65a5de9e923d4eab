"""From a corpus in any layout to train.jsonl, dev.jsonl and test.jsonl."""

import logging
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path, PurePosixPath

from newaconf.audio import Clip
from newaconf.data.corpora.entry import CorpusEntry
from newaconf.data.corpora.layouts import CorpusReader, locate_corpus, open_corpus
from newaconf.data.history import SplitHistory
from newaconf.data.manifest import (
    PREPARED_FILES,
    SKIPPED,
    SPLITS,
    TRAIN,
    ManifestRow,
    Utterance,
    channel_field,
    check_prepare_finished,
    read_rows,
)
from newaconf.data.splits import assign_splits, missing_splits, repeated_share, speaker_key
from newaconf.data.stats import measure_in_threads, seconds_or_error
from newaconf.formats import PathSpeller
from newaconf.text import normalise
from newaconf.utils.errors import UserError, first_few
from newaconf.utils.files import StrPath, already_exists, exclusive, to_json_lines, write_outputs

logger = logging.getLogger(__name__)

_AUDIO_FOLDER = "audio"  # Audio that a parquet file holds is written here, under the output folder.
_ERRORS_SHOWN = 20
_IGNORE_MARKS = ("%ignore%", "%junk%")  # SayMore's marks for a segment that is not to be transcribed.


@dataclass(frozen=True)
class PreparedCorpus:
    """The paths of the manifests that `prepare` wrote, their rows, and the rows of skipped.jsonl."""

    train: Path
    dev: Path
    test: Path
    splits: dict[str, list[ManifestRow]] = field(repr=False)
    skipped: list[ManifestRow] = field(repr=False)

    @property
    def repeated_share(self) -> float:
        """The share of test sentences, from 0 to 1, that also occur in train and so flatter a score."""
        train, test = ([row["text"] for row in self.splits[split]] for split in (TRAIN, "test"))
        return repeated_share(train, test)


@dataclass(frozen=True)
class _CheckedEntry:
    """An entry with its length in seconds, or with the reason why it cannot be used."""

    entry: CorpusEntry
    seconds: float | None
    error: str | None
    was_embedded: bool

    @property
    def utterance(self) -> Utterance:
        return Utterance(self.entry.clip, self.entry.text, self.seconds, self.entry.speaker)

    @property
    def is_kept(self) -> bool:
        """A bad clip stays in an official test split, since dropping it would flatter the score."""
        entry = self.entry
        return not self.error or (entry.split == "test" and not entry.error and bool(normalise(entry.text)))


def prepare(
    source: StrPath,
    out_dir: StrPath,
    *,
    language: str | None = None,
    tiers: str | Sequence[str] = (),
    columns: Mapping[str, str] | None = None,
    overwrite: bool = False,
) -> PreparedCorpus:
    """Write train.jsonl, dev.jsonl and test.jsonl for a corpus in `out_dir`, and return their paths and rows.

    `source` is a folder or a file or, if it is a string, a Hub dataset id or "openslr43". `language` chooses
    one language of a multilingual corpus, by the name that its folders, files or rows give it. `tiers` are
    the names, or shell-style patterns, of the tiers to read from ELAN and Praat files. `columns` names
    the column of a table that has each role, such as `{"text": "Newari"}`, where the header does not tell.

    Every clip is decoded, and those that cannot be used are listed in skipped.jsonl. Official splits are
    kept, and any that are missing are held out, by speaker if that is possible. Manifests that hold another
    corpus are replaced only with `overwrite`.
    """
    out_dir = Path(out_dir).resolve()  # From a linked folder, `..` leads to the parent of the real one.
    location = locate_corpus(source, language)
    corpus = _open_source(location, out_dir, language, [tiers] if isinstance(tiers, str) else tiers, columns)

    # Decode every clip. Nothing is written until all of the corpus is known.
    check = partial(_check_entry, out_dir=out_dir, overwrite=overwrite)
    checked = list(measure_in_threads(check, _without_ignored(corpus.entries())))
    failed = [item for item in checked if item.error]
    kept = [item for item in checked if item.is_kept]
    _warn_of_errors(failed)
    _require_usable(checked, source)

    # Give each clip its split.
    entries = [item.entry for item in kept]
    _warn_of_repeats(entries)
    _warn_of_shared_speakers(entries)
    history = SplitHistory([item.utterance for item in kept], location, out_dir)
    assigned = assign_splits(entries, history, corpus.root)
    splits: dict[str, list[ManifestRow]] = {split: [] for split in SPLITS}
    spell = partial(PathSpeller().relative, start=out_dir)
    for item, split in zip(kept, assigned, strict=True):
        splits[split].append(_manifest_row(item, spell))
    skipped = [_skipped_row(item, spell) for item in failed]

    # Write, with no other run coming between the check of what is there and the writing.
    rows = {SKIPPED: skipped} | {f"{split}.jsonl": splits[split] for split in SPLITS}
    files = {out_dir / name: rows[name] for name in PREPARED_FILES}
    out_dir.mkdir(parents=True, exist_ok=True)
    with exclusive(out_dir / ".prepare.lock", out_dir):
        if not overwrite:
            _refuse_other_corpus(files)
        _write_embedded_audio(corpus, {item.entry.clip.path for item in kept if item.was_embedded}, out_dir)
        if missing_splits(entries):
            history.save_record(assigned)  # First, since a kill may come between old manifests and new.
        write_outputs({path: to_json_lines(files[path]).encode() for path in files}, overwrite=True)
    train, dev, test = (out_dir / f"{split}.jsonl" for split in SPLITS)
    return PreparedCorpus(train, dev, test, splits, skipped)


def _open_source(
    path: Path, out_dir: Path, language: str | None, tiers: Sequence[str], columns: Mapping[str, str] | None
) -> CorpusReader:
    """Open the corpus, without taking what `prepare` wrote inside it for a part of it."""

    def is_output(file: Path) -> bool:
        folder = file.parent
        is_prepared = folder.resolve() == out_dir or (folder != path and (folder / SKIPPED).exists())
        return file.name == SKIPPED or (file.name in PREPARED_FILES and is_prepared)

    if out_dir.exists() and not out_dir.is_dir():
        raise UserError(f"{out_dir} is a file. Name a folder to write the manifests in.")
    if path.resolve() in (out_dir, *(out_dir / name for name in PREPARED_FILES)):
        raise UserError(f"{path} cannot be both read and written. Write to {out_dir / 'prepared'}, say.")
    check_prepare_finished(path)
    corpus = open_corpus(path, language=language, tiers=tiers, columns=columns, exclude=is_output)
    logger.info("Reading %s.", first_few([str(listing) for listing in corpus.listings]))
    return corpus


def _without_ignored(entries: Iterable[CorpusEntry]) -> Iterator[CorpusEntry]:
    ignored = []
    for entry in entries:
        if entry.text.strip().lower() in _IGNORE_MARKS:
            ignored.append(entry.where)
        else:
            yield entry
    if ignored:
        logger.info("Leaving out the segments that are marked to be ignored: %s.", first_few(ignored))


def _check_entry(entry: CorpusEntry, out_dir: Path, overwrite: bool) -> _CheckedEntry:
    """Measure an entry. Its embedded audio is let go, since all of a corpus may not fit in memory."""
    embedded = entry.embedded
    if embedded is not None:
        path = out_dir / _AUDIO_FOLDER / entry.clip.path
        if not overwrite and path.exists() and path.read_bytes() != embedded:
            raise already_exists(path)
        entry = replace(entry, clip=replace(entry.clip, path=path), embedded=None)

    result: float | str
    if entry.error or not normalise(entry.text):
        result = entry.error or "the transcript is empty"
    elif embedded is None:
        result = seconds_or_error(entry.clip, whole=True)
    else:
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(folder, "clip")
            copy.write_bytes(embedded)
            result = seconds_or_error(Clip(copy), whole=True)
    seconds, error = (entry.clip.duration, result) if isinstance(result, str) else (round(result, 3), None)
    return _CheckedEntry(entry, seconds, error, was_embedded=embedded is not None)


def _warn_of_errors(failed: list[_CheckedEntry]) -> None:
    for item in failed[:_ERRORS_SHOWN]:
        outcome = "Kept in test, where it counts as deleted words" if item.is_kept else "Skipped"
        logger.warning("%s: %s: %s. %s.", item.entry.where, item.entry.clip, item.error, outcome)
    if len(failed) > _ERRORS_SHOWN:
        logger.warning("... and %d more.", len(failed) - _ERRORS_SHOWN)


def _require_usable(checked: list[_CheckedEntry], source: StrPath) -> None:
    """Refuse a corpus that has a split with no usable clip, or rows that its official splits leave out."""
    advice = "Check that it lists utterances, and that their audio files are in or below its folder."
    if all(item.error for item in checked):
        raise UserError(f"Nothing in {source} can be used. {advice}")
    official = {item.entry.split for item in checked if item.entry.split}
    unmarked = [item.entry.where for item in checked if not item.entry.split]
    if TRAIN in official and unmarked:
        raise UserError(
            f"{unmarked[0]}: other rows have a split, and this has none. Write train, dev or test."
        )
    usable = {item.entry.split or TRAIN for item in checked if item.is_kept}
    if lost := (official | {TRAIN}) - usable:
        raise UserError(f"Nothing in the {min(lost)} split of {source} can be used. {advice}")


def _warn_of_repeats(entries: list[CorpusEntry]) -> None:
    counts = Counter(entry.clip for entry in entries)
    if repeats := [str(clip) for clip, count in counts.items() if count > 1]:
        logger.warning("Some clips are listed more than once, and kept so: %s.", first_few(repeats))


def _warn_of_shared_speakers(entries: list[CorpusEntry]) -> None:
    pairs = {(speaker_key(entry.speaker), entry.split or TRAIN) for entry in entries}
    split_counts = Counter[str | None](speaker for speaker, _ in pairs if speaker)
    names = {entry.speaker for entry in entries if entry.speaker}
    if shared := sorted(name for name in names if split_counts[speaker_key(name)] > 1):
        logger.warning("The official splits share speakers, and are kept so: %s.", first_few(shared))


def _manifest_row(item: _CheckedEntry, spell: Callable[[Path], str]) -> ManifestRow:
    clip = item.entry.clip
    row = {
        "audio_filepath": spell(clip.path),
        "text": item.entry.text,
        "duration": item.seconds,
        "offset": clip.offset if clip.offset or clip.duration is not None else None,
        "speaker": item.entry.speaker,
        **channel_field(clip),
    }
    return {key: value for key, value in row.items() if value is not None}


def _skipped_row(item: _CheckedEntry, spell: Callable[[Path], str]) -> ManifestRow:
    source = Path(item.entry.where).name  # Without its folder, so that a corpus that has moved is the same.
    details = {"source": source, "split": item.entry.split, "reason": item.error, "kept": item.is_kept}
    return _manifest_row(item, spell) | details


def _refuse_other_corpus(files: dict[Path, list[ManifestRow]]) -> None:
    """Refuse to replace a file unless it has the same rows, apart from the folders of their audio."""

    def without_folder(row: ManifestRow) -> ManifestRow:
        return row | {"audio_filepath": PurePosixPath(str(row.get("audio_filepath"))).name}

    for path in filter(Path.exists, files):
        try:
            existing = [without_folder(row) for _, row in read_rows(path)]
        except UserError:
            existing = None
        if existing != [without_folder(row) for row in files[path]]:
            raise already_exists(path)


def _write_embedded_audio(corpus: CorpusReader, wanted: set[Path], out_dir: Path) -> None:
    """Read the corpus a second time, and write the `wanted` files from the audio that it holds."""
    if not wanted:
        return
    for entry in corpus.entries():
        path = out_dir / _AUDIO_FOLDER / entry.clip.path
        if entry.embedded is not None and path in wanted:
            write_outputs({path: entry.embedded}, overwrite=True)
