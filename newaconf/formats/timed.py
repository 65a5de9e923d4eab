"""Text with its times, in seconds from the start of the recording."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Word:
    """`confidence` is from 0 to 1."""

    text: str
    start: float
    end: float
    confidence: float


@dataclass(frozen=True)
class Segment:
    """A stretch of speech. Its `words` lie within it, in order, and do not overlap.

    A Whisper gives neither `words` nor `confidence`.
    """

    text: str
    start: float
    end: float
    confidence: float | None = None
    words: tuple[Word, ...] = ()
    speaker: str | None = None
