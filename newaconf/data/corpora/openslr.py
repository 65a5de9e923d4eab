"""Google's Nepali corpora on OpenSLR, 43 and 54: tables with no header, known by their names."""

import re
from dataclasses import replace
from pathlib import Path

from newaconf.data.corpora.entry import Entry
from newaconf.data.corpora.finder import AudioFinder
from newaconf.data.corpora.table import read_table

INDEX_COLUMNS = {"line_index.tsv": ("id", "text"), "utt_spk_text.tsv": ("id", "speaker", "text")}

_NAME_WITH_SPEAKER = re.compile(r"[a-z]+_(\d+)_\d+")  # nep_0258_0119737288


def read_openslr(index: Path, finder: AudioFinder) -> list[Entry]:
    entries = read_table(index, finder, INDEX_COLUMNS[index.name.lower()])
    return [replace(entry, speaker=entry.speaker or _speaker_in(entry.clip.path)) for entry in entries]


def _speaker_in(audio: Path) -> str | None:
    match = _NAME_WITH_SPEAKER.fullmatch(audio.stem)
    return match[1] if match else None
