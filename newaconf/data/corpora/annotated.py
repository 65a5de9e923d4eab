"""ELAN and Praat files as a corpus: an entry for each annotation of the tiers that hold transcripts."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import permutations
from pathlib import Path, PurePosixPath

from newaconf.audio import Clip
from newaconf.data.corpora.entry import CorpusEntry
from newaconf.formats import (
    AudioFinder,
    Eaf,
    LinkedRecordings,
    MediaFile,
    Tier,
    fill_phrases_from_words,
    is_file,
    list_tiers,
    match_tiers,
    milliseconds,
    read_textgrid,
    relative_path,
    transcript_tiers,
)
from newaconf.utils.errors import UserError, first_few
from newaconf.utils.files import StrPath

logger = logging.getLogger(__name__)

_TIERS_SHOWN = 30
_DRAFT_ENDING = re.compile(r"(\.channel\d+)?(\.kept\d+)?$")  # What `transcribe` may add to a draft's name.

_EntriesByFile = dict[Path, list[CorpusEntry]]
_Span = tuple[int, int]  # A start and an end in milliseconds.


def is_annotated(file: StrPath) -> bool:
    return Path(file).suffix.lower() in (".eaf", ".textgrid")


def read_annotated(files: Sequence[Path], root: Path, patterns: Sequence[str]) -> _EntriesByFile:
    """Return the entries of each file. `patterns` name the tiers; without any, they must be obvious."""
    finder = AudioFinder(root)
    entries: _EntriesByFile = {}
    read: dict[str, Tier] = {}
    unread: dict[str, Tier] = {}
    for file in files:
        tiers, recording_of = _open_annotated(file, finder)
        chosen = choose_tiers(file, tiers, patterns)
        read |= {tier.name: tier for tier in chosen}
        unread |= {tier.name: tier for tier in tiers if all(tier.name != each.name for each in chosen)}
        entries[file] = []
        for tier in map(Tier.join_untimed_words, chosen):
            recording = recording_of(tier)
            scope = f"{relative_path(recording.path, root)}:" if len(files) > 1 else ""
            entries[file] += _tier_entries(file, tier, recording, tier.speaker(scope))
        if not entries[file]:  # An entry with no text gets the file listed in skipped.jsonl.
            error = "no tier is named by --tier" if patterns and not chosen else None
            entries[file] = [CorpusEntry(str(file), Clip(recording_of(Tier("", [])).path), "", error=error)]
    _report_tiers(patterns, read, unread, files[0] if len(files) == 1 else root)
    entries = _without_older_versions(entries)
    _warn_of_copies(entries)
    return entries


def choose_tiers(file: Path, tiers: list[Tier], patterns: Sequence[str]) -> list[Tier]:
    """Return the `tiers` of a file that `patterns` name, or else those that clearly hold its transcripts."""
    chosen = match_tiers(tiers, patterns) if patterns else transcript_tiers(tiers)
    if chosen is None:
        raise UserError(
            f"{file}: cannot tell which tiers hold the transcripts. "
            f"Name each with --tier, or with a pattern such as --tier 'tx@*':{list_tiers(tiers)}"
        )
    return chosen


def _open_annotated(file: Path, finder: AudioFinder) -> tuple[list[Tier], Callable[[Tier], MediaFile]]:
    """Return the tiers, and a function that gives the recording of each."""
    if file.suffix.lower() == ".textgrid":
        found = finder.find_recording(PurePosixPath(file.stem), file)
        found = found or finder.find_recording(PurePosixPath(_DRAFT_ENDING.sub("", file.stem)), file)
        return read_textgrid(file), lambda _: MediaFile(found or file.with_suffix(""))
    eaf = Eaf(file)
    recordings = LinkedRecordings(file, eaf.links.values(), finder.find_recording)
    return fill_phrases_from_words(eaf.tiers), recordings.for_tier


def _tier_entries(file: Path, tier: Tier, recording: MediaFile, speaker: str | None) -> Iterator[CorpusEntry]:
    missing = None if is_file(recording.path) else f"No such file; put the recording beside {file.name}"
    untimed = f"the annotation on '{tier.name}' has no stretch of the recording to itself"
    for annotation in tier.annotations:
        clip = annotation.clip(*recording)
        error = missing if clip else untimed
        clip = replace(clip or Clip(recording.path), channel=tier.channel)
        yield CorpusEntry(f"{file}:{annotation.line}", clip, annotation.text, speaker, error=error)


def _report_tiers(
    patterns: Sequence[str], read: dict[str, Tier], unread: dict[str, Tier], source: Path
) -> None:
    for pattern in patterns:
        if not match_tiers(read.values(), [pattern]):
            tiers = list((read | unread).values())[:_TIERS_SHOWN]
            raise UserError(f"{source} has no tier '{pattern}'. Choose among:{list_tiers(tiers)}")
    logger.info("Tiers read: %s.", first_few(list(read), _TIERS_SHOWN) or "none")
    if others := [name for name, tier in unread.items() if tier.has_text]:
        logger.info("Tiers not read: %s.", first_few(others, _TIERS_SHOWN))


# Several files may annotate one recording, and its speech must not be listed twice


def _without_older_versions(files: _EntriesByFile) -> _EntriesByFile:
    """Leave out each file that another only repeats or fills in, and refuse files that disagree.

    Each channel counts as a recording.
    """
    by_recording: dict[tuple[str, int | None], _EntriesByFile] = defaultdict(dict)
    real_path = cache(os.path.realpath)
    for file, entries in files.items():
        for entry in entries:
            by_recording[real_path(entry.clip.path), entry.clip.channel].setdefault(file, []).append(entry)
    kept = dict(files)
    for versions in by_recording.values():
        for file, other in permutations(reversed(versions), 2):
            if file in kept and other in kept and _is_superseded(files[file], files[other]):
                logger.warning("Not reading %s: %s has the same recording, and all of its text.", file, other)
                del kept[file]
        _refuse_overlaps({file: entries for file, entries in versions.items() if file in kept})
    return kept


def _is_superseded(entries: list[CorpusEntry], others: list[CorpusEntry]) -> bool:
    """Whether `others` are the same as `entries`, except that they may fill in blanks."""
    own, theirs = _transcribed(entries), _transcribed(others)
    if not own:  # A file with an error is kept, so that the error is listed.
        return bool(theirs) and not any(entry.error for entry in entries)
    blanks = {_span(entry) for entry in entries if not entry.text}
    return own <= theirs and all(span in blanks for span, _ in theirs - own)


def _refuse_overlaps(versions: _EntriesByFile) -> None:
    """Files may share a recording only if each has its own part of it."""
    open_until: dict[Path, int] = {}
    spans = sorted((span, file) for file, entries in versions.items() for span, _ in _transcribed(entries))
    for (start, end), file in spans:
        open_until = {other: until for other, until in open_until.items() if until > start + 1}
        if others := open_until.keys() - {file}:
            raise UserError(
                f"{min(others)} and {file} both transcribe {versions[file][0].clip.path}, and they differ. "
                "Keep the corrected one in the folder, and move the other away."
            )
        open_until[file] = max(end, open_until.get(file, 0))


def _warn_of_copies(files: _EntriesByFile) -> None:
    """A recording that was copied or converted is another file, but its name and its times give it away."""
    first_file: dict[tuple[str, int | None, _Span], Path] = {}
    pairs = set()
    for file, entries in files.items():
        clip = entries[0].clip
        for span, _ in _transcribed(entries):
            other = first_file.setdefault((clip.path.stem, clip.channel, span), file)
            if other != file:
                pairs.add(f"{other} and {file}")
    if pairs:
        logger.warning(
            "These have the same times in recordings of the same name, and are all read: %s. "
            "If a recording is a copy, move its annotations away.",
            first_few(sorted(pairs)),
        )


def _transcribed(entries: list[CorpusEntry]) -> set[tuple[_Span, str]]:
    return {(_span(entry), entry.text) for entry in entries if entry.text and not entry.error}


def _span(entry: CorpusEntry) -> _Span:
    return milliseconds(entry.clip.offset), milliseconds(entry.clip.offset + (entry.clip.duration or 0.0))
