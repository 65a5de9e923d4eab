"""The recordings in the files, folders and manifests that `transcribe` is given."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from newaconf.audio.read import Clip
from newaconf.data.corpora.measure import seconds_or_fault
from newaconf.data.inputs import gather_utterances
from newaconf.data.manifest import Utterance, is_manifest
from newaconf.formats.textgrid import PRAAT_OPENS

logger = logging.getLogger(__name__)

_MOST_PADDING_SECONDS = 0.25  # What an encoder may add to a recording.


@dataclass(frozen=True)
class Recording:
    """An audio file, or an .eaf to fill. `name` is its place in the folder that it came from."""

    path: Path
    name: Path
    listed: Sequence[Utterance] = ()  # Its clips, if a manifest lists them.


def find_recordings(inputs: Sequence[Path]) -> Iterator[Recording]:
    for source in dict.fromkeys(inputs):
        if source.is_dir():
            paths = _without_conversions([each.clip.path for each in gather_utterances([source], source)])
            yield from (Recording(path, path.relative_to(source)) for path in paths)
        elif is_manifest(source):
            by_file = defaultdict(list)
            for utterance in gather_utterances([source], source.parent):
                by_file[Path(os.path.abspath(utterance.clip.path))].append(utterance)  # noqa: PTH100
            top = os.path.commonpath([path.parent for path in by_file] or [Path()])
            yield from (Recording(path, path.relative_to(top), clips) for path, clips in by_file.items())
        else:
            yield Recording(source, Path(source.name))


def _without_conversions(paths: Sequence[Path]) -> list[Path]:
    """Files of one stem and one length are one recording, as a phone's M4A and the WAV made for Praat are."""
    by_stem = defaultdict(list)
    for path in sorted(paths, key=lambda path: path.suffix.lower() not in PRAAT_OPENS):
        by_stem[path.with_suffix("")].append(path)
    conversions = set()
    for first, *others in by_stem.values():
        for other in others:
            match seconds_or_fault(Clip(first)), seconds_or_fault(Clip(other)):
                case float(one), float(two) if abs(one - two) < _MOST_PADDING_SECONDS:
                    logger.warning("Not reading %s: %s has its name and its length.", other, first)
                    conversions.add(other)
    return [path for path in paths if path not in conversions]
