"""Measuring a corpus: the lengths of its clips, and its counts of sentences, words, hours and speakers.

The counts are those of Tables 1 to 3 and 6 in the Nwāchā Munā paper.
"""

import logging
import math
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from newaconf.audio import AudioError, Clip, measure_seconds
from newaconf.data.corpora.tables import TABLE_SUFFIXES
from newaconf.data.manifest import (
    SPLITS,
    Utterance,
    check_prepare_finished,
    is_manifest,
    read_manifest,
    read_sentences,
)
from newaconf.data.splits import speaker_key
from newaconf.utils.errors import UserError
from newaconf.utils.files import StrPaths, as_paths
from newaconf.utils.progress import read_ahead, track
from newaconf.utils.tables import Markdown, markdown_table

logger = logging.getLogger(__name__)

_SHORT_WORDS, _MEDIUM_WORDS = 5, 10
_THREADS = min(max(os.cpu_count() or 1, 4), 16)  # Even on two cores, some can wait for a slow disk.
# Work that takes less than this for each item is mostly Python's, and threads only get in each other's way.
_QUICK_SECONDS, _ITEMS_JUDGED = 0.001, 16

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class CorpusStats:
    """Words are the raw text split on whitespace. A figure that the source does not give is None."""

    utterances: int
    words: int
    unique_words: int
    short_sentences: int
    medium_sentences: int
    long_sentences: int
    hours: float | None
    mean_seconds: float | None
    speakers: int | None


@dataclass(frozen=True)
class CorpusDescription:
    """The statistics of several files, together and apart. `failed_clips` could not be measured."""

    total: CorpusStats
    splits: dict[str, CorpusStats]
    failed_clips: int


def describe(sources: StrPaths) -> CorpusDescription:
    """Count what is in one or more manifests, text files, or folders that `prepare` wrote."""
    paths = as_paths(sources)
    files = list(dict.fromkeys(file for path in paths for file in _files_to_count(path)))
    names = [file.name.partition(".")[0] for file in files]
    if len(set(names)) < len(names):
        names = [str(file) for file in files]
    parts, failed_clips = {}, 0
    for name, file in zip(names, files, strict=True):
        if is_manifest(file):
            parts[name] = list(measure_in_threads(_with_duration, read_manifest(file)))
            failed_clips += sum(utterance.duration is None for utterance in parts[name])
        else:
            parts[name] = [Utterance(Clip(file), text) for text in read_sentences(file)]
    total = _count([utterance for part in parts.values() for utterance in part])
    return CorpusDescription(total, {name: _count(part) for name, part in parts.items()}, failed_clips)


def _files_to_count(path: Path) -> list[Path]:
    if path.is_dir():
        check_prepare_finished(path)
        if manifests := list(filter(Path.exists, (path / f"{split}.jsonl" for split in SPLITS))):
            return manifests
    elif path.suffix.lower() not in (*TABLE_SUFFIXES, ".parquet"):
        return [path]
    raise UserError(
        f"{path} is not a manifest, plain text or a prepared folder. Run `newaconf prepare` first."
    )


def _with_duration(utterance: Utterance) -> Utterance:
    """Measure an utterance that has no duration. If that fails, it still has none."""
    if utterance.duration is not None:
        return utterance
    result = seconds_or_error(utterance.clip)
    if isinstance(result, str):
        logger.warning("%s: %s. Its length is not counted.", utterance.clip, result)
        return utterance
    return replace(utterance, duration=result)


def _count(utterances: Sequence[Utterance]) -> CorpusStats:
    sentences = [utterance.text.split() for utterance in utterances]
    lengths = [len(sentence) for sentence in sentences]
    seconds = [utterance.duration for utterance in utterances if utterance.duration is not None]
    return CorpusStats(
        utterances=len(utterances),
        words=sum(lengths),
        unique_words=len({word for sentence in sentences for word in sentence}),
        short_sentences=sum(length <= _SHORT_WORDS for length in lengths),
        medium_sentences=sum(_SHORT_WORDS < length <= _MEDIUM_WORDS for length in lengths),
        long_sentences=sum(length > _MEDIUM_WORDS for length in lengths),
        hours=math.fsum(seconds) / 3600 if seconds else None,
        mean_seconds=math.fsum(seconds) / len(seconds) if seconds else None,
        speakers=len({speaker_key(utterance.speaker) for utterance in utterances} - {None}) or None,
    )


def format_description(description: CorpusDescription) -> str:
    """Return a Markdown table of the totals and, if there are several files, one with a row for each."""
    total = description.total
    totals = {
        "Utterances": total.utterances,
        "Words": total.words,
        "Unique words": total.unique_words,
        f"Short (0-{_SHORT_WORDS} words)": total.short_sentences,
        f"Medium ({_SHORT_WORDS + 1}-{_MEDIUM_WORDS} words)": total.medium_sentences,
        f"Long (over {_MEDIUM_WORDS} words)": total.long_sentences,
        "Hours": total.hours,
        "Mean seconds": total.mean_seconds,
        "Speakers": total.speakers,
    }
    rows = [[name, _figure(value)] for name, value in totals.items() if value is not None]
    tables = [markdown_table(["Corpus", "Total"], rows, left_columns=1, padded=True)]
    if len(description.splits) > 1:
        header = ["Split", "Hours", "Utterances", "Words", "Speakers"]
        # These are read in a terminal, so a name such as nemo_val is shown without escapes.
        rows = [
            [Markdown(name), *map(_figure, (stats.hours, stats.utterances, stats.words, stats.speakers))]
            for name, stats in description.splits.items()
        ]
        tables.append(markdown_table(header, rows, left_columns=1, padded=True))
    return "\n\n".join(tables)


def _figure(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,}" if isinstance(value, int) else f"{value:,.2f}"


def seconds_or_error(clip: Clip, *, whole: bool = False) -> float | str:
    """Return the length of a clip, or why it cannot be used. With `whole`, one that is cut off cannot."""
    try:
        return measure_seconds(clip, whole=whole)
    except AudioError as error:
        return str(error).removeprefix(f"{clip}: ")


def measure_in_threads(measure: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
    """Like `map`, but with a progress bar, and a few items at a time once they prove to be slow."""
    remaining = track(items, "Measuring audio")
    were_slow: deque[bool] = deque(maxlen=_ITEMS_JUDGED)
    for item in remaining:
        started = time.perf_counter()
        result = measure(item)
        were_slow.append(time.perf_counter() - started > _QUICK_SECONDS)
        yield result
        if sum(were_slow) > (len(were_slow) + 1) / 2:  # A few may only have been interrupted.
            break
    yield from read_ahead(measure, remaining, _THREADS)
