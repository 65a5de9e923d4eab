"""NeMo manifests, such as Nwāchā Munā's on Kaggle, whose paths are from its authors' machine."""

from dataclasses import replace
from pathlib import Path

from newaconf.data.corpora.entry import Entry
from newaconf.data.corpora.finder import AudioFinder
from newaconf.data.manifest import read_manifest, read_rows


def read_nemo(path: Path, finder: AudioFinder) -> list[Entry]:
    entries = []
    for (where, row), utterance in zip(read_rows(path), read_manifest(path), strict=True):
        clip = replace(utterance.clip, path=finder.find(row["audio_filepath"], where, path.parent))
        entries.append(Entry(where, clip, utterance.text, utterance.speaker))
    return entries
