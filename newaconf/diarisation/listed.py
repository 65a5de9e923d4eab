"""Turns that another tool, or a person, has listed in RTTM files."""

import logging
import os
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from newaconf.audio import AudioError
from newaconf.audio.segmentation import speech_frames
from newaconf.audio.vad import FRAME_SECONDS, VoiceActivity
from newaconf.formats import BARE_LABEL, Turn, files_under, read_rttm, rttm_name
from newaconf.utils.errors import UserError, first_few, require

logger = logging.getLogger(__name__)

_PAUSE_SECONDS = 0.2  # A shorter gap between two turns of one speaker is no place to cut.
_MARGIN_SECONDS = 0.25  # Tools differ by this much on where speech begins and ends.
_NOTABLE_SECONDS = 1.0


class ListedTurns:
    """The turns that an RTTM file, or a folder of them, gives to `recordings`. None is audio with no file."""

    def __init__(self, source: Path, recordings: Collection[Path | None]) -> None:
        self._source = source
        found = sorted(files_under(source)) if source.is_dir() else [source]
        self.files = [path for path in found if path == source or path.suffix.lower() == ".rttm"]
        self._by_name = self._read()
        require(self._by_name, f"{source} has no turns in RTTM. Give --speakers another file, or a number.")
        self._names = self._match(recordings)

    def listed_for(self, recording: Path | None) -> list[Turn]:
        """A recording's turns as the files have them, if it has any."""
        return self._by_name[self._names[recording]] if recording in self._names else []

    def turns(self, recording: Path | None, activity: VoiceActivity) -> list[Turn]:
        """A recording's turns, in order, with a warning if they do not suit its `activity`."""
        if not (listed := self.listed_for(recording)):
            raise AudioError(self._no_turns(recording))
        turns = sorted(_joined(map(_named, listed)), key=lambda turn: turn.start)
        name, left_out = recording or "The audio", speech_frames(activity)
        for turn in turns:
            start, end = max(turn.start - _MARGIN_SECONDS, 0), turn.end + _MARGIN_SECONDS
            left_out[round(start / FRAME_SECONDS) : round(end / FRAME_SECONDS)] = False
        if (seconds := left_out.sum() * FRAME_SECONDS) > _NOTABLE_SECONDS:
            message = "%s: %.0f s of speech lie outside the turns of %s, and are not transcribed."
            logger.warning(message, name, seconds, self._source)
        if (end := max(turn.end for turn in turns)) > activity.seconds + _NOTABLE_SECONDS:
            message = "%s ends at %.0f s, but its turns in %s go on until %.0f s."
            logger.warning(message, name, activity.seconds, self._source, end)
        return turns

    def _read(self) -> dict[str, list[Turn]]:
        turns: dict[str, list[Turn]] = {}
        files: dict[str, Path] = {}
        for path in self.files:
            for name, own in read_rttm(path).items():
                other = files.setdefault(name, path)
                require(other == path, f"{other} and {path} both have turns for '{name}'. Move one away.")
                turns[name] = own
        return turns

    def _match(self, recordings: Collection[Path | None]) -> dict[Path | None, str]:
        """Each recording's name in the files. One recording takes one set of turns, whatever its name."""
        names: dict[Path | None, str] = {}
        owners: dict[str, Path] = {}
        for path in sorted(filter(None, recordings)):
            for name in filter(self._by_name.__contains__, map(rttm_name, (path.stem, path.name))):
                names[path], other = name, owners.setdefault(name, path)
                require(
                    os.path.realpath(other) == os.path.realpath(path),
                    f"'{name}' in {self._source} may be {other} or {path}. Transcribe each by itself.",
                )
        if names or not recordings:
            return names
        recording, name = min(recordings, key=str), min(self._by_name)
        if len(recordings) > 1 or len(self._by_name) > 1:
            raise UserError(self._no_turns(recording))
        if recording:
            logger.warning(
                "The turns in %s are for '%s', and are used for %s.", self._source, name, recording
            )
        return {recording: name}

    def _no_turns(self, recording: Path | None) -> str:
        known = first_few([f"'{name}'" for name in self._by_name])
        if recording is None:
            cure = "For an array or a stream, give a file with only its turns"
            return f"{self._source} has turns for {known}. {cure}."
        return (
            f"{self._source} has no turns for {recording}, only for {known}. "
            f"The second field of its lines should be '{rttm_name(recording.stem)}'."
        )


def _named(turn: Turn) -> Turn:
    """Tools reuse labels such as `0` and `A` in every recording. In a draft, those would pass for names."""
    return replace(turn, speaker=f"speaker {turn.speaker}") if BARE_LABEL.fullmatch(turn.speaker) else turn


def _joined(turns: Iterable[Turn]) -> Iterator[Turn]:
    """One turn for all those of a speaker that overlap or nearly touch."""
    current, *rest = sorted(turns, key=lambda turn: (turn.speaker, turn.start))
    for turn in rest:
        if turn.speaker == current.speaker and turn.start < current.end + _PAUSE_SECONDS:
            current = replace(current, end=max(current.end, turn.end))
        else:
            yield current
            current = turn
    yield current
