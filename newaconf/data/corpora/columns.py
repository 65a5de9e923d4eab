"""The names that tables and parquet files give their columns."""

import re
from collections.abc import Sequence

# For each role, the best name first. Names are compared in lower case, by their letters alone.
_NAMES = {
    "audio": "audio audiofilepath audiopath audiofile audiofilename filepath filename file path "
    "wav wavpath wavfile wavfilename recording clip",
    "id": "utteranceid uttid audioid fileid id",
    "text": "text sentence rawtranscription transcription transcript utterance",
    "speaker": "speaker speakerid speakername spk spkid clientid",
    "language": "lang language",
    "split": "split subset set",
    "start": "offset start starttime begin begintime",
    "end": "end endtime",
    "duration": "duration",
}


def find_columns(header: Sequence[str]) -> dict[str, int]:
    """The position of the column for each role that `header` names."""
    keys = [column_key(name) for name in header]
    columns = {}
    for role, names in _NAMES.items():
        if present := [name for name in names.split() if name in keys]:
            columns[role] = keys.index(present[0])
    return columns


def column_key(name: str) -> str:
    return re.sub(r"\((s|secs?|seconds)\)|[\W_]", "", name.lower())
