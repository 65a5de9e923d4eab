"""The names that tables, parquet files and manifests give their columns."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any


def _in_seconds(names: str) -> str:
    units = ("", "s", "sec", "secs", "seconds")
    return " ".join(name + time + unit for name in names.split() for time in ("", "time") for unit in units)


# For each role, the best name first. Names are compared in lower case, by their letters alone.
_NAMES = {
    "audio": "audio audiofilepath audiopath audiofile audiofilename filepath filename file path "
    "wav wavpath wavfile wavfilename recording clip",
    "id": "utteranceid uttid audioid fileid id",
    "text": "text sentence rawtranscription transcription transcript utterance",
    "speaker": "speaker speakerid speakername speakercode speakerlabel spk spkid spkr clientid "
    "participant participantid participantname participantcode talker talkerid consultant informant narrator",
    "language": "lang language",
    "split": "split subset set",
    "start": _in_seconds("start begin onset tmin xmin"),
    "offset": _in_seconds("offset"),  # A start to NeMo, and an end to a phonetician.
    "end": _in_seconds("end stop tmax xmax"),
    "duration": _in_seconds("duration dur"),
    "channel": "audiochannel",
}


def find_columns(header: Sequence[str]) -> dict[str, int]:
    """The position of the column for each role that `header` names."""
    return {role: positions[0] for role, positions in _positions(tuple(header)).items()}


def find_cells(row: Mapping[str, Any]) -> dict[str, str]:
    """The name of the cell for each role that `row` has. A filled cell comes before an empty one."""
    names = tuple(row)
    return {
        role: next(
            (names[each] for each in positions if row[names[each]] not in (None, "")), names[positions[0]]
        )
        for role, positions in _positions(names).items()
    }


@lru_cache(maxsize=1024)
def column_key(name: str) -> str:
    return re.sub(r"\((s|secs?|seconds)\)|[\W_]", "", name.lower())


@lru_cache(maxsize=64)  # The rows of a listing mostly have the same names.
def _positions(header: tuple[str, ...]) -> dict[str, list[int]]:
    keys = [column_key(name) for name in header]
    found = {
        role: [keys.index(name) for name in names.split() if name in keys] for role, names in _NAMES.items()
    }
    return {role: positions for role, positions in found.items() if positions}
