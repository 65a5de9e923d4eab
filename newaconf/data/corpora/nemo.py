"""NeMo manifests, such as Nwāchā Munā's and IndicVoices', whose paths are from their authors' machines."""

from dataclasses import replace
from pathlib import Path

from newaconf.data.corpora.entry import Entry, parse_label
from newaconf.data.corpora.finder import AudioFinder
from newaconf.data.manifest import read_manifest, read_rows


def read_nemo(path: Path, finder: AudioFinder) -> list[Entry]:
    entries = []
    for (where, row), utterance in zip(read_rows(path), read_manifest(path), strict=True):
        clip = replace(utterance.clip, path=finder.find(row["audio_filepath"], where, path.parent))
        language = parse_label(row.get("lang") or row.get("language"))
        entries.append(Entry(where, clip, utterance.text, utterance.speaker, language=language))
    return entries
