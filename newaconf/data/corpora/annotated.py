"""ELAN and Praat files: an entry for each annotation of the tiers that hold transcripts."""

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

from newaconf.audio.read import Clip
from newaconf.data.corpora.entry import Entry
from newaconf.data.corpora.finder import AudioFinder
from newaconf.data.corpora.tier_choice import obvious_tiers
from newaconf.data.corpora.versions import without_versions
from newaconf.errors import UserError, first_few
from newaconf.formats.elan_reader import Eaf
from newaconf.formats.roles import is_placeholder, speaker_in_name, stated_channel, stated_speaker
from newaconf.formats.textgrid import PRAAT_OPENS, read_textgrid
from newaconf.formats.tiers import Tier, clip_of, list_tiers, matching

logger = logging.getLogger(__name__)

_TIERS_SHOWN = 30
_CHANNEL = re.compile(r"\.channel\d+$")  # As `transcribe --channel` names a draft.


def is_annotated(file: Path) -> bool:
    return file.suffix.lower() in (".eaf", ".textgrid")


def read_annotated(files: Sequence[Path], root: Path, patterns: Sequence[str]) -> dict[Path, list[Entry]]:
    """The entries of each file that is read. `patterns` name the tiers; without any, they must be obvious."""
    finder = AudioFinder(root)
    entries: dict[Path, list[Entry]] = {}
    read: dict[str, Tier] = {}
    unread: dict[str, Tier] = {}
    for file in files:
        tiers, recording, origin = _open(file, finder)
        chosen = matching(tiers, patterns) if patterns else obvious_tiers(tiers)
        if chosen is None:
            raise UserError(
                f"{file}: cannot tell which tiers hold the transcripts. "
                f"Name each with --tier, or with a pattern such as --tier 'tx@*':{list_tiers(tiers)}"
            )
        read |= {tier.name: tier for tier in chosen}
        unread |= {tier.name: tier for tier in tiers if tier not in chosen}
        scope = f"{Path(os.path.relpath(recording, root)).as_posix()}:" if len(files) > 1 else ""
        fault = "no tier is named by --tier" if patterns and not chosen else None
        entries[file] = [
            entry
            for tier in chosen
            for entry in _entries(file, tier, recording, origin, _speaker(tier, scope))
        ] or [Entry(str(file), Clip(recording), "", fault=fault)]
    _report(patterns, read, unread, files[0] if len(files) == 1 else root)
    return without_versions(entries)


def _open(file: Path, finder: AudioFinder) -> tuple[list[Tier], Path, float]:
    """The tiers, the recording and its time origin. A missing recording gets the path where it should be."""
    if file.suffix.lower() == ".textgrid":
        found = _by_name(file, file.stem, finder) or _by_name(file, _CHANNEL.sub("", file.stem), finder)
        return read_textgrid(file), found or file.with_suffix(""), 0.0
    eaf = Eaf(file)
    if linked := eaf.find_recording():
        return eaf.tiers, *linked
    # Only the linked names, if there are any: another file may not start at the same moment.
    names = [(link.name, link.origin) for link in eaf.links.values()] or [(file.stem, 0.0)]
    for name, origin in names:
        if recording := _by_name(file, name, finder) or _by_name(file, unquote(name), finder):
            return eaf.tiers, recording, origin
    return eaf.tiers, file.parent / names[0][0], names[0][1]


def _by_name(file: Path, name: str, finder: AudioFinder) -> Path | None:
    """The recording beside `file`, or else anywhere in the corpus."""
    matches = finder.named(name)
    matches = [match for match in matches if match.parent == file.parent] or matches
    # Praat cannot open a phone's M4A, so the WAV that was made from it is the one that was annotated.
    if len({match.parent for match in matches}) == 1:
        matches = [match for match in matches if match.suffix.lower() in PRAAT_OPENS] or matches
    if len(matches) > 1:
        raise UserError(
            f"{file}: its recording could be {first_few([str(match) for match in matches])}. "
            f"Put it beside the right one, under a name such as {matches[0].name}{file.suffix}."
        )
    return matches[0] if matches else None


def _speaker(tier: Tier, scope: str) -> str | None:
    """`scope` goes before a name that stands for someone else in the next recording."""
    if stated := stated_speaker(tier):
        return stated
    name = speaker_in_name(tier)
    return (scope + name if is_placeholder(name) else name) if name else None


def _entries(file: Path, tier: Tier, recording: Path, origin: float, speaker: str | None) -> list[Entry]:
    entries = []
    missing = None if os.path.isfile(recording) else f"No such file; put the recording beside {file.name}"  # noqa: PTH113
    for annotation in tier.annotations:
        clip = clip_of(annotation, recording, origin)
        fault = (
            missing if clip else f"the annotation on '{tier.name}' has no stretch of the recording to itself"
        )
        clip = replace(clip or Clip(recording), channel=stated_channel(tier))
        entries.append(Entry(f"{file}:{annotation.line}", clip, annotation.text, speaker, fault=fault))
    return entries


def _report(patterns: Sequence[str], read: dict[str, Tier], unread: dict[str, Tier], source: Path) -> None:
    for pattern in patterns:
        if not matching(read.values(), [pattern]):
            tiers = list((read | unread).values())[:_TIERS_SHOWN]
            raise UserError(f"{source} has no tier '{pattern}'. Choose among:{list_tiers(tiers)}")
    logger.info("Tiers read: %s.", first_few(list(read), _TIERS_SHOWN) or "none")
    if others := [name for name, tier in unread.items() if tier.has_text]:
        logger.info("Tiers not read: %s.", first_few(others, _TIERS_SHOWN))
