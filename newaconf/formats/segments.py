"""The timed text that every format is written from, and its layout on the tiers of an ELAN or Praat draft."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

TRANSCRIPTION, WORDS = "transcription", "words"
FOUND = "found"  # In the names of the files and the tiers that `search` writes.
HIT_COLUMNS = ("word", "score", "recording", "start", "end", "hypothesis", "channel")  # Of its table.
# The names that `lay_out_tiers` gives to transcription tiers, by which a corrected draft is recognised.
DRAFT_TIER_NAME = re.compile(
    rf"{TRANSCRIPTION}(-channel(?P<channel>[1-9]\d{{0,3}}))?(-overlap\d+)?(@(?P<speaker>.+))?"
)
NOT_XML = re.compile("[\x00-\x1f\ud800-\udfff\ufffe\uffff]")


@dataclass(frozen=True)
class Word:
    """A word, with its times in seconds from the start of the recording and a confidence from 0 to 1."""

    text: str
    start: float
    end: float
    confidence: float


@dataclass(frozen=True)
class Segment:
    """A stretch of speech, in seconds. Its `words` lie within it, in order, and do not overlap.

    Whisper models give neither `words` nor `confidence`. `channel` is the speaker's own, if they have one.
    """

    text: str
    start: float
    end: float
    confidence: float | None = None
    words: tuple[Word, ...] = ()
    speaker: str | None = None
    channel: int | None = None


@dataclass(frozen=True)
class Draft:
    """The segments of a `recording`, or of one `channel` of it, in order, to be saved in `folder`.

    Audio that was not a file has no `recording`, and gives its length in `seconds` instead.
    """

    segments: Sequence[Segment]
    recording: Path | None
    folder: Path
    channel: int | None
    seconds: float = 0.0


@dataclass(frozen=True)
class Interval:
    """Text on a tier of a draft. Times are in whole milliseconds, as ELAN counts them."""

    text: str
    start: int
    end: int
    confidence: float | None = None


@dataclass(frozen=True)
class DraftTier:
    """A tier to be written. `kind` is TRANSCRIPTION or WORDS, and `suffix` makes its name unique."""

    kind: str
    suffix: str
    speaker: str
    intervals: list[Interval] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.kind + self.suffix

    @property
    def confidence_name(self) -> str:
        return ("word-confidence" if self.kind == WORDS else "confidence") + self.suffix

    @property
    def end(self) -> int:
        return self.intervals[-1].end if self.intervals else 0

    @property
    def confidences(self) -> dict[Interval, str]:
        return {each: f"{each.confidence:.2f}" for each in self.intervals if each.confidence is not None}

    def append(self, item: Segment | Word) -> None:
        """Add an interval. Both ELAN and Praat forbid one that overlaps the last or has no length."""
        start = max(milliseconds(item.start), self.end)
        end = max(milliseconds(item.end), start + 1)
        self.intervals.append(Interval(one_line(item.text), start, end, item.confidence))


def lay_out_tiers(segments: Sequence[Segment], channel: int | None) -> list[DraftTier]:
    """Return a transcription tier for each speaker, followed by the tiers of their words.

    A speaker whose segments overlap gets further tiers. The names include the `channel` that was
    transcribed, since a TextGrid has no other place for it.
    """
    by_speaker: dict[tuple[str, str], list[tuple[DraftTier, DraftTier]]] = defaultdict(list)
    for segment in segments:
        speaker = one_line(segment.speaker or "")
        channel_suffix = _channel_suffix(segment.channel or channel)
        pairs = by_speaker[speaker, channel_suffix]
        # Segments that only touch may overlap by a millisecond once they are rounded.
        pair = next((pair for pair in pairs if pair[0].end <= milliseconds(segment.start) + 1), None)
        if pair is None:
            suffix = channel_suffix + (f"-overlap{len(pairs)}" if pairs else "")
            suffix += f"@{speaker}" if speaker else ""
            pair = DraftTier(TRANSCRIPTION, suffix, speaker), DraftTier(WORDS, suffix, speaker)
            pairs.append(pair)
        transcription, words = pair
        transcription.append(segment)
        for word in segment.words:
            words.append(word)
    pairs = [pair for own in by_speaker.values() for pair in own]
    tiers = [transcription for transcription, _ in pairs] + [words for _, words in pairs if words.intervals]
    return tiers or [DraftTier(TRANSCRIPTION, _channel_suffix(channel), "")]


def _channel_suffix(channel: int | None) -> str:
    return f"-channel{channel}" if channel else ""


def milliseconds(seconds: float) -> int:
    return round(seconds * 1000)


def one_line(text: str) -> str:
    """Put one space for each run of line breaks, spaces, and characters that XML cannot hold."""
    return " ".join(NOT_XML.sub(" ", text).split())
