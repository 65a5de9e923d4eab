"""What a user points a command at: audio files, folders of them, and manifests."""

from collections.abc import Iterable
from pathlib import Path

from newaconf.audio.read import AUDIO_SUFFIXES, Clip
from newaconf.data.manifest import Utterance, audio_filepath, is_manifest, read_manifest
from newaconf.data.paths import files_under
from newaconf.errors import UserError


def gather_utterances(inputs: Iterable[Path], output_folder: Path) -> list[Utterance]:
    """The clips of all `inputs`, in order.

    A manifest's rows stay as they are. An audio file gets a row that finds it from `output_folder`.
    """
    utterances = []
    for source in inputs:
        if is_manifest(source) and not source.is_dir():
            utterances += read_manifest(source, require_text=False)
            continue
        for path in _audio_files(source) if source.is_dir() else [source]:
            written = path if path.is_absolute() else audio_filepath(path, output_folder)
            utterances.append(Utterance(Clip(path), row={"audio_filepath": str(written)}))
    return utterances


def _audio_files(folder: Path) -> list[Path]:
    paths = sorted(path for path in files_under(folder) if path.suffix.lower() in AUDIO_SUFFIXES)
    if not paths:
        raise UserError(f"{folder} holds no audio files ({', '.join(sorted(AUDIO_SUFFIXES))}).")
    return paths
