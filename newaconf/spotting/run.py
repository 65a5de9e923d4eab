"""What `newaconf search` does: check the request, spot the words in each recording, and write the hits."""

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from newaconf.audio import AudioError, Clip
from newaconf.formats import FOUND, read_word_list
from newaconf.inference import (
    Recognizer,
    Recording,
    as_recognizer,
    find_recordings,
    is_eaf,
    names_a_folder,
    paths_in_folder,
)
from newaconf.model import CtcModel, PrecisionSetting
from newaconf.spotting.cache import LatticeCache
from newaconf.spotting.outputs import DELIMITERS, hits_to_eaf, hits_to_table
from newaconf.spotting.spotter import Hit, Spotter
from newaconf.text import raw
from newaconf.utils.errors import first_few, require
from newaconf.utils.files import StrPath, StrPaths, as_paths, check_not_read, check_writable, write_atomically

logger = logging.getLogger(__name__)

DEFAULT_THRESHOLD = 0.3
_LOWEST_THRESHOLD = 0.05  # Below this, a short word is found in almost every syllable.


@dataclass
class Findings:
    """What one search found. The `hits` are in the order of the list, with each word's best first.

    `unspelled` are the words that were not searched for, because the model lacks their letters.
    """

    hits: list[Hit] = field(default_factory=list)
    unspelled: list[str] = field(default_factory=list)
    failed_clips: int = 0
    written: list[Path] = field(default_factory=list)

    def table(self) -> str:
        """The hits as the command prints them, with tabs between the columns."""
        return hits_to_table(self.hits)


def search(
    model: StrPath | Recognizer,
    inputs: StrPaths,
    words: StrPath | Sequence[str],
    output: StrPath | None = None,
    *,
    threshold: float = DEFAULT_THRESHOLD,
    channel: int | None = None,
    language: str | None = None,
    batch_size: int = 32,
    device: str | None = None,
    precision: PrecisionSetting = "auto",
    overwrite: bool = False,
) -> Findings:
    """Find where `words` are spoken in audio files, folders and manifests.

    `words` is a list, or the path of a word list or a lexicon. Hits that score less than `threshold` are left
    out. `output` is a .tsv, .csv or .eaf file, or a folder that gets an .eaf for each recording with a hit.
    """
    require(_LOWEST_THRESHOLD <= threshold <= 1, f"--threshold must be from {_LOWEST_THRESHOLD} to 1.")
    sources = as_paths(inputs)
    for source in sources:
        require(not is_eaf(source), f"{source} is an ELAN file. Give its recording instead.")
    if isinstance(words, str | os.PathLike):
        listed, read = read_word_list(words), [*sources, Path(words)]
    else:
        listed, read = list(dict.fromkeys(filter(None, map(raw, words)))), sources
    require(listed, "There are no words to search for.")
    recordings = list(find_recordings(sources))
    is_folder = bool(output) and names_a_folder(os.fspath(output or ""), "eaf")
    paths = _output_paths(Path(output), is_folder, recordings, channel) if output else []
    check_not_read(paths, read)
    for path in paths:
        check_writable(path, overwrite=overwrite)

    recognizer = as_recognizer(model, language=language, device=device, precision=precision)
    ctc = recognizer.model.as_a(CtcModel, "Searching for words")
    ctc.require_trained()
    require("ctc" in ctc.heads, "Searching for words needs a CTC head. Train with `--head hybrid`.")
    spotter = Spotter(ctc, listed, threshold)
    findings = Findings(unspelled=spotter.unspelled)
    _report_unspelled(spotter.unspelled, len(listed))

    clips = [_clips_of(recording, channel) for recording in recordings]
    found = list(_spot(spotter, LatticeCache(ctc, batch_size, recognizer.precision), clips, findings))
    rank = {word: number for number, word in enumerate(listed)}
    findings.hits = [hit for hits in found for hit in hits or ()]
    findings.hits.sort(key=lambda hit: (rank[hit.word], -hit.score, hit.recording, hit.start))
    found_words = len({hit.word for hit in findings.hits})
    logger.info("Found %d of %d words, in %d places.", found_words, len(listed), len(findings.hits))

    for path, content in _contents(paths, is_folder, recordings, found, findings.hits):
        write_atomically(path, content, overwrite=overwrite)
        findings.written.append(path)
    return findings


def _output_paths(
    output: Path, is_folder: bool, recordings: Sequence[Recording], channel: int | None
) -> list[Path]:
    if is_folder:  # The names differ from those of drafts, so that both can share a folder.
        return paths_in_folder(recordings, output, f".{FOUND}.eaf", channel)
    if is_eaf(output):
        count = len(recordings)
        require(count == 1, f"One .eaf file cannot hold {count} recordings. Name a folder: -o found/")
    else:
        require(
            output.suffix.lower() in DELIMITERS,
            f"Cannot write {output}. Name a .tsv, .csv or .eaf file, or a folder: -o found/",
        )
    return [output]


def _report_unspelled(unspelled: Sequence[str], listed: int) -> None:
    require(
        len(unspelled) < listed,
        f"The model lacks the letters of {first_few(unspelled)}. Spell the words as its transcripts do.",
    )
    if unspelled:
        logger.warning(
            "Not searching for %d of %d words, because the model lacks their letters: %s.",
            *(len(unspelled), listed, first_few(unspelled)),
        )


def _clips_of(recording: Recording, channel: int | None) -> list[Clip]:
    clips = [each.clip for each in recording.utterances] or [Clip(recording.path)]
    return list(dict.fromkeys(replace(clip, channel=channel or clip.channel) for clip in clips))


def _spot(
    spotter: Spotter, cache: LatticeCache, clips: Sequence[Sequence[Clip]], findings: Findings
) -> Iterator[list[Hit] | None]:
    """Yield the hits in each recording's `clips`, or None if they all failed. Failures go in `findings`."""
    lattices = cache.lattices([clip for own in clips for clip in own])
    for own in clips:
        hits, failed = [], 0
        for clip, lattice in zip(own, lattices, strict=False):
            if isinstance(lattice, AudioError):
                logger.warning("%s", lattice)
                failed += 1
            else:
                hits += spotter.find(lattice, clip)
        findings.failed_clips += failed
        yield hits if failed < len(own) else None
    next(lattices, None)  # The progress bar leaves the screen only when the iterator ends.
    if findings.failed_clips:
        logger.warning("%d of %d clips failed.", findings.failed_clips, sum(map(len, clips)))


def _contents(
    paths: Sequence[Path],
    is_folder: bool,
    recordings: Sequence[Recording],
    found: Sequence[list[Hit] | None],
    ranked: Sequence[Hit],
) -> Iterator[tuple[Path, str]]:
    """What to write to each of `paths`. An earlier result is not replaced if its audio could not be read."""
    if not paths or all(hits is None for hits in found):
        return
    if not is_eaf(paths[0]):
        yield paths[0], hits_to_table(ranked, DELIMITERS[paths[0].suffix.lower()], for_spreadsheet=True)
        return
    for path, recording, hits in zip(paths, recordings, found, strict=True):
        if hits is not None and (hits or not is_folder or path.exists()):
            yield path, hits_to_eaf(hits, recording.path, path.parent)
