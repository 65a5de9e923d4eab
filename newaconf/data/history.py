"""The splits that a corpus's clips had before, though the corpus has since grown, moved or been corrected.

No rule that sees only today's corpus can keep speakers apart and never hold out what was once in train: a
speaker who was once alone was in train. So the manifests in the output folder are read before they are
replaced, and each split is also recorded in the user's cache, for when the next goes to a new folder.
"""

import hashlib
import logging
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from newaconf.data.manifest import SPLITS, TRAIN, Utterance, read_rows, row_clip, row_speaker, text_field
from newaconf.data.overlap import ClipSpan, SpanIndex
from newaconf.formats import PathSpeller, closest_paths
from newaconf.utils.errors import UserError
from newaconf.utils.files import cache_folder, to_json_lines, write_atomically

logger = logging.getLogger(__name__)

# The record of another source is of this corpus too if nearly all of a sample of its rows are here.
_SAMPLE_ROWS, _NEARLY_ALL = 40, 0.9


@dataclass(frozen=True)
class _RecordRow:
    """A row of a record: a manifest's row with its real path and its split."""

    audio_filepath: str
    offset: float
    duration: float
    audio_channel: int | None
    speaker: str | None
    text: str
    split: str

    @property
    def span(self) -> ClipSpan:
        return self.offset, self.duration, self.audio_channel

    @property
    def content(self) -> Hashable:
        """What stays the same when the file is moved or renamed. A speaker may be prefixed with its name."""
        return self.speaker and self.speaker.rpartition(":")[2], self.text, self.offset, self.duration

    @property
    def name_and_times(self) -> Hashable:
        """What stays the same when the file is moved and the text is corrected."""
        return Path(self.audio_filepath).stem, self.offset, self.duration


_RowKey = Callable[[_RecordRow], Hashable]
_RowFinder = Callable[[_RecordRow], list[_RecordRow]]  # It gives the earlier rows that match a row.


class SplitHistory:
    """What is known of the earlier splits of `utterances`, which are read from `source` into `out_dir`."""

    def __init__(self, utterances: Sequence[Utterance], source: Path, out_dir: Path) -> None:
        self.utterances = utterances
        self._real_path = PathSpeller().absolute
        self._rows = [self._to_row(utterance) for utterance in utterances]
        name = hashlib.sha256(os.fsencode(source.resolve())).hexdigest()[:32]
        self._own_record = cache_folder() / "splits" / f"{name}.jsonl"

        manifests = filter(Path.is_file, (out_dir / f"{split}.jsonl" for split in SPLITS))
        in_folder = [row for path in manifests for row in self._read(path, path.stem)]
        self.folder_splits, _ = _match_rows(self._rows, in_folder)  # Each utterance's split in `out_dir`.
        self.records: list[Path] = []
        self.recorded_in_train = [False] * len(utterances)
        self._absent_from_train: list[_RecordRow] = []

    def load_records(self) -> None:
        """Read this source's record, and those of corpora that have been copied or merged into it."""
        known: set[int] = set()
        for path, is_newer in self._related_records():
            splits, absent = _match_rows(self._rows, list(self._read(path)))
            found = {index for index, split in enumerate(splits) if split}
            # A part that was prepared by itself, or an earlier stage, does not overrule the whole.
            if found and (known.isdisjoint(found) or (is_newer and found >= known)):
                known |= found
                self.records.append(path)
                self._absent_from_train += [row for row in absent if row.split == TRAIN]
                for index in found:
                    self.recorded_in_train[index] |= splits[index] == TRAIN

    def discard_records(self) -> None:
        self.records, self.recorded_in_train, self._absent_from_train = [], [False] * len(self._rows), []

    def has_only_gained_speakers(self) -> bool:
        """Whether the corpus is the one that was recorded, except that its speakers now have names."""
        if not self.records or not any(row.speaker for row in self._rows):
            return False
        if any(row.speaker for row in self._read(self.records[0])):
            return False
        splits, _ = _match_rows(self._rows, list(self._read(self.records[0])))
        return all(splits)

    def save_record(self, splits: Sequence[str]) -> None:
        """Record the new splits. Clips that have left train stay on record, since they may come back."""
        triples = zip(self._rows, splits, self.recorded_in_train, strict=True)
        rows = [replace(row, split=TRAIN if was_in_train else split) for row, split, was_in_train in triples]
        # The order is random, so that the first rows are a sample.
        rows.sort(key=lambda row: hashlib.sha256(ascii(row.content).encode()).digest())
        try:
            write_atomically(self._own_record, to_json_lines(map(vars, rows + self._absent_from_train)))
        except OSError as error:
            logger.warning(
                "Cannot record the split in %s: %s. As the corpus grows, prepare it in the same folder.",
                self._own_record.parent,
                error.strerror,
            )

    def _related_records(self) -> Iterator[tuple[Path, bool]]:
        """Yield this source's record and then the others, latest first, each with whether it is the newer."""
        times = {}
        with suppress(OSError):
            times = {path: path.stat().st_mtime_ns for path in self._own_record.parent.glob("*.jsonl")}
        own_time = times.pop(self._own_record, None)
        if own_time is not None:
            yield self._own_record, False
        contents = {row.content for row in self._rows}
        for path in sorted(times, key=times.__getitem__, reverse=True):
            found = [row.content in contents for row in islice(self._read(path), _SAMPLE_ROWS)]
            if found and sum(found) >= _NEARLY_ALL * len(found):
                yield path, own_time is not None and times[path] > own_time

    def _read(self, path: Path, split: str | None = None) -> Iterator[_RecordRow]:
        """Yield as many rows of a record or a manifest as can be read: a damaged one is soon replaced."""
        try:
            for where, row in read_rows(path):
                clip = row_clip({"offset": 0} | row, path.parent, where)
                utterance = Utterance(clip, text_field(row, "text", where), clip.duration, row_speaker(row))
                yield self._to_row(utterance, split or str(row.get("split")))
        except UserError as error:
            logger.warning("%s The sides of its clips from there on are not known.", error)

    def _to_row(self, utterance: Utterance, split: str = "") -> _RecordRow:
        clip, path = utterance.clip, self._real_path(utterance.clip.path)
        duration = utterance.duration or 0.0
        return _RecordRow(path, clip.offset, duration, clip.channel, utterance.speaker, utterance.text, split)


def _match_rows(
    rows: Sequence[_RecordRow], earlier: Sequence[_RecordRow]
) -> tuple[list[str | None], list[_RecordRow]]:
    """Return the earlier split of each row, and the earlier rows that are gone.

    The strictest match is tried first. Speakers talk across each other, so a row that is unchanged must keep
    its own split, whatever it overlaps.
    """
    if not earlier:
        return [None] * len(rows), []
    moves = _moved_recordings(rows, earlier)
    left = [
        replace(row, audio_filepath=moves[row.audio_filepath]) if row.audio_filepath in moves else row
        for row in earlier
    ]
    splits: list[str | None] = [None] * len(rows)
    for finder in (_unchanged, _with_corrected_text, _with_moved_boundaries):
        find, matched = finder(left), set()
        for index, row in enumerate(rows):
            if splits[index] is None and (same := find(row)):
                splits[index] = max(old.split for old in same)  # "train" sorts last.
                matched.update(same)
        left = [row for row in left if row not in matched]
    return splits, left


def _unchanged(earlier: Sequence[_RecordRow]) -> _RowFinder:
    return _with_same(lambda row: (row.audio_filepath, row.span, row.content), earlier)


def _with_corrected_text(earlier: Sequence[_RecordRow]) -> _RowFinder:
    return _with_same(lambda row: (row.audio_filepath, row.span), earlier)


def _with_same(key: _RowKey, earlier: Sequence[_RecordRow]) -> _RowFinder:
    groups = _group_by(key, earlier)
    return lambda row: groups.get(key(row), [])


def _with_moved_boundaries(earlier: Sequence[_RecordRow]) -> _RowFinder:
    groups = _group_by(lambda row: row.audio_filepath, earlier)
    indexes = {path: SpanIndex([row.span for row in group]) for path, group in groups.items()}

    def find(row: _RecordRow) -> list[_RecordRow]:
        path = row.audio_filepath
        return (
            [groups[path][each] for each in indexes[path].sharing_speech(row.span)] if path in groups else []
        )

    return find


def _moved_recordings(rows: Sequence[_RecordRow], earlier: Sequence[_RecordRow]) -> dict[str, str]:
    """Map the earlier path of each recording that has been moved or renamed to its present one."""
    old_paths, new_paths = ({row.audio_filepath for row in each} for each in (earlier, rows))
    gone = [row for row in earlier if row.audio_filepath not in new_paths]
    if not gone:
        return {}
    arrived = [row for row in rows if row.audio_filepath not in old_paths]
    moves: dict[str, str] = {}
    keys: list[_RowKey] = [lambda row: row.content, lambda row: row.name_and_times]
    for key in keys:
        candidates = _group_by(key, arrived)
        for row in gone:
            if row.audio_filepath not in moves and key(row) in candidates:
                paths = [Path(each.audio_filepath) for each in candidates[key(row)]]
                moves[row.audio_filepath] = str(closest_paths(Path(row.audio_filepath), paths)[0])
    return moves


def _group_by(key: _RowKey, rows: Iterable[_RecordRow]) -> dict[Hashable, list[_RecordRow]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return groups
