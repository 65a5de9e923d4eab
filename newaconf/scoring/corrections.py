"""How much of a draft had to be corrected: ELAN and Praat files, scored against their corrected copies."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from operator import attrgetter
from pathlib import Path
from typing import Any

from newaconf.data import choose_tiers, is_annotated, parse_seconds, without_search_results
from newaconf.formats import (
    Eaf,
    Segment,
    Tier,
    files_under,
    fill_phrases_from_words,
    fold_name,
    list_tiers,
    match_tiers,
    milliseconds,
    read_textgrid,
)
from newaconf.scoring.rates import Scores, pool_scores, score, warn_if_romanised
from newaconf.scoring.speaker_texts import speaker_texts
from newaconf.text import in_one_script, raw
from newaconf.utils.errors import UserError, first_few, require
from newaconf.utils.progress import track

logger = logging.getLogger(__name__)

# A draft is seldom right for this many segments in a row, so probably nobody has checked them.
_UNCHECKED_SEGMENTS = 10


@dataclass(frozen=True, kw_only=True)
class RecordingScores(Scores):
    """The error rates of one draft. `utterances` counts the segments of its `reference`.

    `moved_words` were right, but on another speaker's tier. They are not errors.
    """

    draft: Path
    reference: Path
    moved_words: int

    def as_dict(self) -> dict[str, Any]:
        files = {"draft": str(self.draft), "reference": str(self.reference)}
        return files | super().as_dict() | {"moved_words": self.moved_words}


@dataclass(frozen=True, kw_only=True)
class CorrectionScores(Scores):
    """The error rates of drafts, pooled over the `recordings`.

    Files that are `unpaired`, and the drafts of pairs that are `unreadable`, are not in them.
    """

    recordings: Mapping[str, RecordingScores]
    unpaired: Sequence[Path]
    unreadable: Mapping[Path, str]

    @property
    def moved_words(self) -> int:
        return sum(each.moved_words for each in self.recordings.values())

    def as_dict(self) -> dict[str, Any]:
        return super().as_dict() | {
            "moved_words": self.moved_words,
            "recordings": {name: each.as_dict() for name, each in self.recordings.items()},
            "unpaired": list(map(str, self.unpaired)),
            "unreadable": {str(path): reason for path, reason in self.unreadable.items()},
        }

    def table(self) -> str:
        # Names come last, since no padding lines Devanagari up.
        lines = [f"{'CER':>7}{'WER':>8}{'Words':>9}{'Changed':>9}{'Added':>9}{'Removed':>9}  Recording"]
        for name, each in (*self.recordings.items(), ("Total", self)):
            words = each.words["raw"]
            counts = words.length, words.substitutions, words.deletions, words.insertions
            lines.append(f"{each.cer:7.2f}{each.wer:8.2f}{''.join(f'{n:9,}' for n in counts)}  {name}")
        characters, words = self.characters["normalised"], self.words["normalised"]
        lines.append(
            f"{characters.percent:7.2f}{words.percent:8.2f}{words.length:9,}{'':27}  Total, normalised"
        )
        if self.moved_words:
            lines.append(f"Right words that were moved to another tier, at no cost: {self.moved_words:,}")
        lines += [f"Not paired: {path}" for path in self.unpaired]
        lines += [f"Not scored: {path}" for path in self.unreadable]
        return "".join(f"{line}\n" for line in lines)


def score_corrections(
    draft: Path, reference: Path, patterns: Sequence[str], until: float | str | None
) -> CorrectionScores:
    """Score a draft, or a folder of them. `newaconf.score` explains the arguments."""
    end = math.inf if until is None else parse_seconds(until, "--until")
    pairs, unpaired = _pair_files(draft, reference)
    recordings, unreadable = {}, {}
    read: dict[str, None] = {}  # The names of the tiers, in order.
    for name, (own, corrected) in track(pairs.items(), "Scoring"):
        try:
            drafted, correct = _read_pair(own, corrected, patterns)
        except UserError as error:
            if len(pairs) == 1:
                raise
            logger.warning("%s", error)
            unreadable[own] = str(error)
            continue
        read |= dict.fromkeys(tier.name for tier in (*drafted, *correct))
        recordings[name] = _score_pair(own, corrected, _segments(drafted, end), _segments(correct, end))
    require(recordings, f"No draft in {draft} could be scored. The warnings above say why.")
    logger.info("Tiers read: %s.", first_few(list(read), 30) or "none")
    for pattern in patterns:
        if not match_tiers([Tier(name, []) for name in read], [pattern]):
            raise UserError(f"No file has a tier '{pattern}'. Check its name, or leave it out.")

    scores = recordings.values()
    require(
        any(each.utterances or each.words["raw"].total for each in scores),
        f"Neither {draft} nor {reference} has any text"
        + ("." if until is None else f" before {end:g} s. Give --until a time such as 750 or 0:12:30."),
    )
    total = pool_scores(scores)
    return CorrectionScores(
        total.words,
        total.characters,
        total.utterances,
        recordings=recordings,
        unpaired=unpaired,
        unreadable=unreadable,
    )


def _score_pair(
    draft: Path, reference: Path, drafted: list[Segment], correct: list[Segment]
) -> RecordingScores:
    spelt = in_one_script([each.text for each in drafted], [each.text for each in correct])
    drafted, correct = (
        [replace(each, text=text) for each, text in zip(segments, texts, strict=True)]
        for segments, texts in zip((drafted, correct), spelt, strict=True)
    )
    warn_if_romanised(*spelt, draft)
    _warn_if_unfinished(reference, drafted, correct)
    texts = speaker_texts(drafted, correct)
    scores = score(texts.references, texts.hypotheses)
    return RecordingScores(
        scores.words,
        scores.characters,
        len(correct),
        draft=draft,
        reference=reference,
        moved_words=texts.moved_words,
    )


def _warn_if_unfinished(reference: Path, drafted: list[Segment], correct: list[Segment]) -> None:
    """No file says how far it was checked, but an end that is all unchanged, or all deleted, is a sign."""

    def content(segment: Segment) -> tuple[int, int, str]:
        return milliseconds(segment.start), milliseconds(segment.end), raw(segment.text)

    kept, last_end = set(map(content, correct)), max((each.end for each in correct), default=0)
    unchanged = list(takewhile(lambda each: content(each) in kept, reversed(drafted)))
    deleted = [each for each in reversed(drafted) if each.start >= last_end]
    if drafted and len(unchanged) == len(drafted) == len(correct):
        logger.warning(
            "%s is the same as its draft. Unless it was checked, it flatters the score.", reference
        )
        return
    for tail, state in ((unchanged, "unchanged, and count as right"), (deleted, "gone, and count as wrong")):
        if len(tail) >= _UNCHECKED_SEGMENTS:
            message = "%s: the draft's last %d segments are %s. If correcting stopped there, give --until %s."
            logger.warning(message, reference, len(tail), state, round(tail[-1].start, 3))


# Reading


def _read_pair(draft: Path, reference: Path, patterns: Sequence[str]) -> tuple[list[Tier], list[Tier]]:
    """Return the tiers to compare. They may have been renamed, so `patterns` need not fit the draft."""
    drafted, correct = _read_tiers(draft), _read_tiers(reference)
    chosen = choose_tiers(reference, correct, patterns)
    if patterns and not chosen:
        raise UserError(f"{reference} has no tier that --tier names. Choose among:{list_tiers(correct)}")
    return match_tiers(drafted, patterns) or choose_tiers(draft, drafted, ()), chosen


def _read_tiers(file: Path) -> list[Tier]:
    is_eaf = file.suffix.lower() == ".eaf"
    return fill_phrases_from_words(Eaf(file).tiers) if is_eaf else read_textgrid(file)


def _segments(tiers: Iterable[Tier], until: float) -> list[Segment]:
    """Return the text that is centred before `until`, in order. Each tier counts as a speaker."""
    segments = []
    for tier in map(Tier.join_untimed_words, tiers):
        span = 0.0, 0.0
        for annotation in tier.annotations:
            span = annotation.span or span  # Text with no times stays after the text before it.
            if annotation.text and sum(span) / 2 < until:
                segments.append(Segment(annotation.text, *span, speaker=tier.name))
    return sorted(segments, key=attrgetter("start"))


# Pairing files


def _pair_files(draft: Path, reference: Path) -> tuple[dict[str, tuple[Path, Path]], list[Path]]:
    """Return each draft and its reference, by the draft's name, and the files that have no partner."""
    drafts, references = _annotated_files(draft, reference), _annotated_files(reference, draft)
    if not draft.is_dir() and not reference.is_dir():
        return {draft.name: (draft, reference)}, []
    partners: dict[Path, Path] = {}
    # A corrected file may have been saved in the other format, or moved to another folder.
    for key in (str, lambda name: str(name.with_suffix("")), attrgetter("stem")):
        own, theirs = _unambiguous(drafts, key), _unambiguous(references, key)
        for name in own.keys() & theirs.keys():
            partners.setdefault(own[name], theirs[name])
    require(
        partners,
        f"No file of {reference} pairs with one of {draft}. Give each corrected file the name of its draft.",
    )
    paired = {*partners, *partners.values()}
    # Whoever names one file does not expect the rest of the folder to be scored.
    expected = [*drafts, *references] if draft.is_dir() == reference.is_dir() else []
    pairs = {name.as_posix(): (file, partners[file]) for file, name in drafts.items() if file in partners}
    return pairs, [file for file in expected if file not in paired]


def _annotated_files(source: Path, other: Path) -> dict[Path, Path]:
    """Return each ELAN or Praat file with its path within `source`, except those of an `other` inside it."""
    require(source.exists(), f"{source} does not exist.")
    if not source.is_dir():
        require(
            is_annotated(source),
            f"{source} is not an .eaf or a .TextGrid file. --reference compares those, or folders of them.",
        )
        return {source: Path(source.name)}
    files = without_search_results(list(filter(is_annotated, files_under(source))))
    if source.resolve() in other.resolve().parents:
        files = [file for file in files if not file.resolve().is_relative_to(other.resolve())]
    require(files, f"{source} holds no .eaf or .TextGrid files.")
    return {file: file.relative_to(source) for file in files}


def _unambiguous(files: Mapping[Path, Path], key: Callable[[Path], str]) -> dict[str, Path]:
    """Return the files by the `key` of their names, except those that share it."""
    groups = defaultdict(list)
    for file, name in files.items():
        groups[fold_name(key(name))].append(file)
    return {name: group[0] for name, group in groups.items() if len(group) == 1}
