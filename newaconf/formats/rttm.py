"""RTTM, NIST's format for who speaks when, which every diarisation tool writes and every scorer reads."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from newaconf.formats.segments import Segment, one_line
from newaconf.utils.errors import UserError
from newaconf.utils.files import numbered_lines

# The format's other kinds of line, which say nothing about turns.
_OTHER_TYPES = frozenset(
    {"A/P", "CB", "EDIT", "FILLER", "IP", "LEXEME", "NON-LEX", "NON-SPEECH", "NO_RT_METADATA", "NOSCORE"}
    | {"SEGMENT", "SPKR-INFO", "SU"}
)
_SECONDS = r"\d{1,9}(?:[.,]\d*)?(?:e-\d+)?|\.\d+"
# The format allows no spaces in the names of recordings and speakers, but people's files have them.
_TURN = re.compile(
    rf"SPEAKER (?P<recording>[^<>]+?|<NA>) (?:\d+|[A-Z]|<NA>) (?P<start>{_SECONDS}) (?P<duration>{_SECONDS}) "
    r"<?NA>? <?NA>? (?P<speaker>[^<>]+?)(?: (?:<?NA>?|[\d.]+) <?NA>?| <NA>| \d\.\d+)?",
    re.IGNORECASE,
)
_EXAMPLE = "SPEAKER tape1 1 12.5 3.25 <NA> <NA> Ram <NA> <NA>"
_MAX_LINE_CHARACTERS = 1000
_UNKNOWN_SPEAKER, _UNKNOWN_RECORDING = "unknown", "audio"


@dataclass(frozen=True)
class Turn:
    """A `speaker` has the floor from `start` to `end`, in seconds, on their own `channel` if any."""

    start: float
    end: float
    speaker: str
    channel: int | None = None


def rttm_name(name: str) -> str:
    """The name of a recording or a speaker as one field."""
    return unicodedata.normalize("NFC", one_line(name)).replace(" ", "_")


def to_rttm(segments: Sequence[Segment], recording: Path | None, channel: int | None = None) -> str:
    """Return a line for each segment."""
    name = (rttm_name(recording.stem) or "_") if recording else _UNKNOWN_RECORDING
    return "".join(
        f"SPEAKER {name} {each.channel or channel or 1} "
        f"{each.start:.3f} {each.end - each.start:.3f} <NA> <NA> "
        f"{rttm_name(each.speaker or '') or _UNKNOWN_SPEAKER} <NA> <NA>\n"
        for each in segments
    )


def read_rttm(path: Path) -> dict[str, list[Turn]]:
    """Return the turns of each recording, by its `rttm_name`. Channels are not read: tools fill in 0 or 1."""
    turns = defaultdict(list)
    for number, written in numbered_lines(path):
        line = unicodedata.normalize("NFC", one_line(written.replace("\ufeff", "")))  # Files get joined.
        if not line or line.startswith((";", "#")) or line.partition(" ")[0].upper() in _OTHER_TYPES:
            continue
        turn = _TURN.fullmatch(line) if len(line) <= _MAX_LINE_CHARACTERS else None
        if turn is None:
            raise UserError(
                f"{path}:{number}: this is not a turn in RTTM. A line gives the recording, its channel, "
                f"the start and the duration in seconds, and the speaker, as in: {_EXAMPLE}"
            )
        start, duration = (float(turn[name].replace(",", ".")) for name in ("start", "duration"))
        turns[rttm_name(turn["recording"])].append(Turn(start, start + duration, turn["speaker"]))
    return dict(turns)
