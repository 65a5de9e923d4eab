"""The choices of `transcribe --speakers`, and the turns that each of them gives."""

import logging
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import astuple
from os import PathLike
from pathlib import Path

from newaconf.audio import Clip, Samples
from newaconf.audio.vad import VoiceActivity
from newaconf.diarisation.channels import turns_from_channels
from newaconf.diarisation.listed import ListedTurns
from newaconf.diarisation.voices import MAX_SPEAKERS, turns_from_voices
from newaconf.formats import Turn
from newaconf.utils.errors import UserError, require
from newaconf.utils.files import StrPath

logger = logging.getLogger(__name__)

_CHOICES = f"--speakers takes a number from 1 to {MAX_SPEAKERS}, auto, channels, or an RTTM file"


class Speakers:
    """How to tell who speaks in `clips`, in which None stands for an array.

    `choice` is the number of speakers, "auto", "channels", or an RTTM file or a folder of them.
    """

    def __init__(self, choice: int | StrPath, clips: Iterable[Clip | None]) -> None:
        self.by_channel = choice == "channels"
        self._count: int | None = None
        self._listed: ListedTurns | None = None
        if _is_count(choice):
            self._count = int(str(choice))
            require(1 <= self._count <= MAX_SPEAKERS, f"{_CHOICES}, not {choice}.")
        elif self.are_listed(choice):
            if not isinstance(choice, str | PathLike) or not os.path.exists(choice):  # noqa: PTH110
                raise UserError(f"{_CHOICES}. There is no file '{choice}'.")
            self._listed = ListedTurns(Path(choice), {clip.recording if clip else None for clip in clips})
        self.by_voice = not (self.by_channel or self._listed)
        self.files = self._listed.files if self._listed else []

    @staticmethod
    def are_listed(choice: int | StrPath) -> bool:
        """Whether `choice` names RTTM files. Only then is `clips` read, to match its recordings to them."""
        return not _is_count(choice) and choice not in ("auto", "channels")

    def setting(self, clips: Iterable[Clip]) -> object:
        """Plain values that are equal whenever the choice for `clips` is. Ledgers store their digest."""
        if self._listed:
            paths = dict.fromkeys(clip.recording for clip in clips)
            return [list(map(astuple, self._listed.listed_for(path))) for path in paths]
        return "channels" if self.by_channel else self._count or "auto"

    def find_turns(self, tracks: Sequence[Clip | Samples], activities: Sequence[VoiceActivity]) -> list[Turn]:
        """The turns in a whole recording, in order. Samples are at the VAD's rate.

        `tracks` are its channels if `by_channel`, or else itself. `activities` are the VAD's output for each.
        """
        clip = tracks[0] if isinstance(tracks[0], Clip) else None
        if self._listed:
            return self._listed.turns(clip.recording if clip else None, activities[0])
        if self.by_channel:
            turns, expected = turns_from_channels(tracks, activities), len(activities)
        else:
            turns, expected = turns_from_voices(tracks[0], activities[0], self._count), self._count or 0
        found = len({turn.speaker for turn in turns})
        if found and found != expected:
            message = f"{found} speaker{'s were' if found > 1 else ' was'} found"
            if self.by_channel:
                message += f" on {expected} channels. If people share a microphone, give their number instead"
            elif expected:
                message += f", not {expected}"
            name = clip.name if clip else "An array"
            logger.log(logging.WARNING if expected else logging.INFO, "%s: %s.", name, message)
        return turns


def _is_count(choice: int | StrPath) -> bool:
    return not isinstance(choice, PathLike) and bool(re.fullmatch(r"-?\d{1,9}", str(choice)))
