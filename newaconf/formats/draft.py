"""How a draft is laid out on tiers, for ELAN and Praat alike.

Both forbid annotations that overlap on one tier or have no length, and ELAN counts whole milliseconds.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from newaconf.formats.timed import Segment

TRANSCRIPTION, WORDS = "transcription", "words"
TRANSCRIPTION_TIER = re.compile(
    rf"{TRANSCRIPTION}(-channel(?P<channel>[1-9]\d{{0,3}}))?(-overlap\d+)?(@(?P<speaker>.+))?"
)

NOT_XML = re.compile("[\x00-\x1f\ud800-\udfff\ufffe\uffff]")


@dataclass(frozen=True)
class Label:
    """`start` and `end` are in milliseconds."""

    text: str
    start: int
    end: int
    confidence: float | None


@dataclass(frozen=True)
class DraftTier:
    """`kind` is TRANSCRIPTION or WORDS. `suffix` tells the tier from the others of its kind."""

    kind: str
    suffix: str
    speaker: str
    labels: list[Label] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.kind + self.suffix

    @property
    def confidence_name(self) -> str:
        return ("word-confidence" if self.kind == WORDS else "confidence") + self.suffix

    @property
    def end(self) -> int:
        return self.labels[-1].end if self.labels else 0

    @property
    def confidences(self) -> dict[Label, str]:
        return {label: f"{label.confidence:.2f}" for label in self.labels if label.confidence is not None}

    def add(self, text: str, start: float, end: float, confidence: float | None) -> None:
        first = max(milliseconds(start), self.end)
        self.labels.append(Label(one_line(text), first, max(milliseconds(end), first + 1), confidence))


def lay_out(segments: Sequence[Segment], channel: int | None) -> list[DraftTier]:
    """A transcription tier for each speaker, and more where one's segments overlap; then their words.

    The names say which `channel` was heard, since a TextGrid has no other place for it.
    """
    heard = f"-channel{channel}" if channel else ""
    lanes: dict[str, list[tuple[DraftTier, DraftTier]]] = defaultdict(list)
    for segment in segments:
        speaker = one_line(segment.speaker or "")
        own = lanes[speaker]
        # Segments that only touch may overlap by a millisecond once they are rounded.
        lane = next((lane for lane in own if lane[0].end <= milliseconds(segment.start) + 1), None)
        if lane is None:
            suffix = heard + (f"-overlap{len(own)}" if own else "") + (f"@{speaker}" if speaker else "")
            lane = DraftTier(TRANSCRIPTION, suffix, speaker), DraftTier(WORDS, suffix, speaker)
            own.append(lane)
        transcription, words = lane
        transcription.add(segment.text, segment.start, segment.end, segment.confidence)
        for word in segment.words:
            words.add(word.text, word.start, word.end, word.confidence)
    pairs = [lane for own in lanes.values() for lane in own]
    tiers = [transcription for transcription, _ in pairs] + [words for _, words in pairs if words.labels]
    return tiers or [DraftTier(TRANSCRIPTION, heard, "")]


def milliseconds(seconds: float) -> int:
    return round(seconds * 1000)


def one_line(text: str) -> str:
    """The text with one space for each run of line breaks, spaces, and characters that XML cannot hold."""
    return " ".join(NOT_XML.sub(" ", text).split())
