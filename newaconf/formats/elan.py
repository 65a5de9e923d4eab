"""ELAN's .eaf files: writing a draft, reading the tiers, and filling in empty annotations."""

import logging
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import TypeVar
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from newaconf.audio import Clip
from newaconf.formats.located_xml import LocatedXml
from newaconf.formats.media import LinkedRecordings, MediaLink, absolute_link, mime_type, relative_link
from newaconf.formats.paths import is_file, recording_beside
from newaconf.formats.segments import (
    TRANSCRIPTION,
    WORDS,
    DraftTier,
    Interval,
    Segment,
    lay_out_tiers,
    one_line,
)
from newaconf.formats.tiers import (
    MAX_FILE_BYTES,
    MAX_TIERS,
    Annotation,
    Tier,
    TierRole,
    list_tiers,
    match_tiers,
)
from newaconf.utils.errors import UserError, first_few
from newaconf.utils.files import StrPath

logger = logging.getLogger(__name__)

_ASSOCIATION = "Symbolic_Association"
_CONFIDENCE = "confidence"
_SCHEMA = {
    "xmlns:xsi": "http://www.w3.org/2001/XMLSchema-instance",
    "xsi:noNamespaceSchemaLocation": "http://www.mpi.nl/tools/elan/EAFv3.0.xsd",
}
# A draft declares all four, so that the linguist can add dependent tiers of any kind.
_CONSTRAINTS = {
    "Time_Subdivision": "Parts of the parent's time, with no gaps",
    "Included_In": "Parts of the parent's time, with gaps allowed",
    "Symbolic_Subdivision": "Ordered parts of the parent, with no times",
    _ASSOCIATION: "One annotation for each of the parent's",
}
_MILLISECONDS = re.compile(r"\s*[-+]?[0-9]{1,12}(\.[0-9]*)?\s*")

# The attributes that refer to an annotation's two time slots, by the tier's name and the interval.
_Slots = dict[tuple[str, Interval], dict[str, str]]
_Target = TypeVar("_Target")


# Writing


def to_eaf(
    segments: Sequence[Segment], recording: StrPath | None, folder: StrPath, channel: int | None = None
) -> str:
    """Return a draft of `recording` in EAF 3.0, whose link to it works once it is saved in `folder`.

    Words are on an independent tier, so that moving or splitting a segment never involves them.
    """
    return tiers_to_eaf(
        lay_out_tiers(segments, channel), Path(recording) if recording else None, Path(folder)
    )


def tiers_to_eaf(tiers: list[DraftTier], recording: Path | None, folder: Path) -> str:
    """As `to_eaf`, for tiers that are laid out already."""
    date = datetime.now(UTC).isoformat(timespec="seconds")
    document = Element("ANNOTATION_DOCUMENT", _SCHEMA, AUTHOR="", DATE=date, FORMAT="3.0", VERSION="3.0")
    header = SubElement(document, "HEADER", MEDIA_FILE="", TIME_UNITS="milliseconds")
    if recording:
        SubElement(
            header,
            "MEDIA_DESCRIPTOR",
            MEDIA_URL=absolute_link(recording),
            MIME_TYPE=mime_type(recording),
            RELATIVE_MEDIA_URL=relative_link(recording, folder),
        )
    slots = _add_time_order(document, tiers)
    numbers = count(1)
    for tier in tiers:
        _add_tier(document, tier, slots, numbers)
    # ELAN numbers new annotations from here on.
    SubElement(header, "PROPERTY", NAME="lastUsedAnnotationId").text = str(next(numbers) - 1)
    _add_types(document)
    indent(document, "    ")
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{tostring(document, encoding="unicode")}\n'


def _add_time_order(document: Element, tiers: list[DraftTier]) -> _Slots:
    """Add the time slots in order. None is shared, so that dragging one boundary moves no other."""
    slots: _Slots = {(tier.name, interval): {} for tier in tiers for interval in tier.intervals}
    edges = [
        (time, attribute, references)
        for (_, interval), references in slots.items()
        for time, attribute in ((interval.start, "TIME_SLOT_REF1"), (interval.end, "TIME_SLOT_REF2"))
    ]
    order = SubElement(document, "TIME_ORDER")
    for number, (time, attribute, references) in enumerate(sorted(edges, key=lambda edge: edge[0]), 1):
        SubElement(order, "TIME_SLOT", TIME_SLOT_ID=f"ts{number}", TIME_VALUE=str(time))
        references[attribute] = f"ts{number}"
    return slots


def _add_tier(document: Element, tier: DraftTier, slots: _Slots, numbers: Iterator[int]) -> None:
    """Add the tier, and a dependent one for its confidences."""

    def annotate(element: Element, tag: str, links: dict[str, str], text: str) -> str:
        name = f"a{next(numbers)}"
        annotation = SubElement(SubElement(element, "ANNOTATION"), tag, {"ANNOTATION_ID": name, **links})
        SubElement(annotation, "ANNOTATION_VALUE").text = text
        return name

    participant = {"PARTICIPANT": tier.speaker} if tier.speaker else {}
    parent = SubElement(document, "TIER", participant, LINGUISTIC_TYPE_REF=tier.kind, TIER_ID=tier.name)
    ids = {
        interval: annotate(parent, "ALIGNABLE_ANNOTATION", slots[tier.name, interval], interval.text)
        for interval in tier.intervals
    }
    if confidences := tier.confidences:
        settings = {"LINGUISTIC_TYPE_REF": _CONFIDENCE, "PARENT_REF": tier.name, **participant}
        child = SubElement(document, "TIER", settings, TIER_ID=tier.confidence_name)
        for interval, text in confidences.items():
            annotate(child, "REF_ANNOTATION", {"ANNOTATION_REF": ids[interval]}, text)


def _add_types(document: Element) -> None:
    aligned, associated = {"TIME_ALIGNABLE": "true"}, {"CONSTRAINTS": _ASSOCIATION, "TIME_ALIGNABLE": "false"}
    for kind, settings in ((TRANSCRIPTION, aligned), (WORDS, aligned), (_CONFIDENCE, associated)):
        SubElement(document, "LINGUISTIC_TYPE", settings, GRAPHIC_REFERENCES="false", LINGUISTIC_TYPE_ID=kind)
    for stereotype, description in _CONSTRAINTS.items():
        SubElement(document, "CONSTRAINT", DESCRIPTION=description, STEREOTYPE=stereotype)


# Reading


class Eaf:
    """A parsed ELAN file. `tiers` has each parent before its children, and `links` has sound before video."""

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path)
        self.xml = LocatedXml(self.path, MAX_FILE_BYTES)
        root = self.xml.root
        if root.tag != "ANNOTATION_DOCUMENT":
            raise UserError(f"{path} is XML, but not an ELAN file. Save it from ELAN as .eaf.")
        for header in root.iterfind("HEADER[@TIME_UNITS]"):
            if header.get("TIME_UNITS") != "milliseconds":
                raise self._error(header, "times are not in milliseconds")
        links = {element: self._read_link(element) for element in root.iterfind("HEADER/MEDIA_DESCRIPTOR")}
        self.links = dict(sorted(links.items(), key=lambda item: item[1].is_video))

        self.text_elements: dict[Annotation, Element] = {}
        self.parents: dict[Annotation, Annotation] = {}  # What each dependent annotation refers to.
        self._by_id: dict[str, Annotation] = {}
        self._types = {kind.get("LINGUISTIC_TYPE_ID", ""): kind for kind in root.iterfind("LINGUISTIC_TYPE")}
        self._slots = {
            slot.get("TIME_SLOT_ID", ""): self._seconds(slot, "TIME_VALUE")
            for slot in root.iterfind("TIME_ORDER/TIME_SLOT")
        }
        self.tiers = self._read_tiers()

    def _read_link(self, element: Element) -> MediaLink:
        absolute, relative = element.get("MEDIA_URL", ""), element.get("RELATIVE_MEDIA_URL", "")
        kinds = element.get("MIME_TYPE", ""), mime_type(Path(relative or absolute))
        is_video = any(kind.startswith("video") for kind in kinds)
        return MediaLink(absolute, relative, is_video, origin=self._seconds(element, "TIME_ORIGIN") or 0.0)

    def _read_tiers(self) -> list[Tier]:
        children = defaultdict(list)
        for number, element in enumerate(self.xml.root.iterfind("TIER"), 1):
            if number > MAX_TIERS:
                raise self._error(element, f"there are over {MAX_TIERS:,} tiers")
            children[element.get("PARENT_REF") or None].append(element)
        tiers = [self._read_tier(element, None) for element in children.pop(None, [])]
        for parent in tiers:  # A breadth-first walk: the list grows as it is read.
            tiers.extend([self._read_tier(element, parent) for element in children.pop(parent.name, [])])
        for name, orphans in children.items():
            raise self._error(orphans[0], f"the parent tier '{name}' is missing, or depends on this one")
        return tiers

    def _read_tier(self, element: Element, parent: Tier | None) -> Tier:
        kind = self._look_up(element, "LINGUISTIC_TYPE_REF", self._types)
        is_associated = kind.get("CONSTRAINTS") == _ASSOCIATION
        parts = {each: self._read_annotation(each, is_associated) for each in element.findall("ANNOTATION/*")}
        return Tier(
            name=element.get("TIER_ID", ""),
            annotations=list(parts.values()),
            participant=element.get("PARTICIPANT", "").strip() or (parent.participant if parent else ""),
            root=(parent.root or parent.name) if parent else None,
            linguistic_type=kind.get("LINGUISTIC_TYPE_ID", ""),
            is_subdivision=parent is not None and (parent.is_subdivision or not is_associated),
            has_vocabulary=bool(kind.get("CONTROLLED_VOCABULARY_REF")),
            phrases=self._join_phrases(parts, parent) if parent and not is_associated else {},
        )

    def _read_annotation(self, element: Element, is_associated: bool) -> Annotation:
        value, name = element.find("ANNOTATION_VALUE"), element.get("ANNOTATION_ID", "")
        if value is None:
            raise self._error(element, "the annotation has no ANNOTATION_VALUE")
        if name in self._by_id:
            raise self._error(element, f"the id '{name}' is also used at line {self._by_id[name].line}")
        if element.tag == "REF_ANNOTATION":
            parent = self._look_up(element, "ANNOTATION_REF", self._by_id)
            span = parent.span if is_associated else None
        else:
            parent = None
            start, end = (self._look_up(element, f"TIME_SLOT_REF{side}", self._slots) for side in (1, 2))
            span = None if start is None or end is None else (start, end)
        annotation = Annotation(self.xml.line(value), "".join(value.itertext()).strip(), span)
        self._by_id[name], self.text_elements[annotation] = annotation, value
        if parent:
            self.parents[annotation] = parent
        return annotation

    def _join_phrases(self, parts: dict[Element, Annotation], parent: Tier) -> dict[Annotation, Annotation]:
        """Return `Tier.phrases` for the `parts` of `parent`. It is empty if any part has no timed phrase."""
        timed = sorted((each for each in parent.annotations if each.span), key=lambda each: each.span or ())
        starts = sorted(start for start, _ in parent.spans)
        words: dict[Annotation, list[Annotation]] = defaultdict(list)
        for start, chain in sorted(self._chains(parts), key=lambda each: each[0] or 0.0):
            if start is None:
                phrase = self.parents.get(chain[0])
            else:
                position = bisect_right(starts, start)
                phrase = timed[position - 1] if position else None
            if phrase and phrase.span:
                words[phrase] += chain
        if sum(map(len, words.values())) < len(parts):
            return {}
        return {
            phrase: Annotation(own[0].line, " ".join(word.text for word in own if word.text), phrase.span)
            for phrase, own in words.items()
        }

    def _chains(self, parts: dict[Element, Annotation]) -> Iterator[tuple[float | None, list[Annotation]]]:
        """Yield the start and the members of each chain of parts.

        A part is chained to the one before it by a reference, or by a shared slot that has no time.
        """
        firsts, following = [], {}
        for element in parts:
            previous, slot = element.get("PREVIOUS_ANNOTATION"), element.get("TIME_SLOT_REF1", "")
            if previous or (slot and self._slots.get(slot) is None):
                following[previous or slot] = element
            else:
                firsts.append(element)
        for first in firsts:
            chain = [first]
            while (key := chain[-1].get("TIME_SLOT_REF2") or chain[-1].get("ANNOTATION_ID", "")) in following:
                chain.append(following.pop(key))
            yield self._slots.get(first.get("TIME_SLOT_REF1", "")), [parts[each] for each in chain]

    def _look_up(self, element: Element, attribute: str, targets: Mapping[str, _Target]) -> _Target:
        name = element.get(attribute, "")
        if name not in targets:
            raise self._error(element, f"{attribute} is '{name}', which names nothing")
        return targets[name]

    def _seconds(self, element: Element, attribute: str) -> float | None:
        value = element.get(attribute)
        if value is not None and not _MILLISECONDS.fullmatch(value):
            raise self._error(element, f"{attribute} is '{value}', not a number of milliseconds")
        return None if value is None else float(value) / 1000

    def _error(self, element: Element, reason: str) -> UserError:
        where = f"{self.path}:{self.xml.line(element)}"
        return UserError(f"{where}: {reason}. Mend the file, or save it again from ELAN.")


# Filling in empty annotations


@dataclass(frozen=True)
class Blanks:
    """The empty annotations to fill, in the order of time, and the audio of each."""

    eaf: Eaf
    annotations: list[Annotation]
    clips: list[Clip]

    def filled(self, texts: Sequence[str], folder: StrPath) -> str:
        """Return the file with a text for each clip, to be saved in `folder`.

        No other byte changes, except that links are made to work from another folder.
        """
        xml, folder, own_folder = self.eaf.xml, Path(folder), self.eaf.path.parent
        pairs = zip(self.annotations, map(one_line, texts), strict=True)
        edits = [xml.set_text(self.eaf.text_elements[annotation], text) for annotation, text in pairs if text]
        if folder.resolve() != own_folder.resolve():
            for element, link in self.eaf.links.items():
                if path := link.follow(own_folder):
                    edits.append(
                        xml.set_attribute(element, "RELATIVE_MEDIA_URL", relative_link(path, folder))
                    )
        return xml.edited(edits)


def open_blanks(path: StrPath, tiers: Sequence[str] = ()) -> Blanks:
    """Find the empty annotations of the named `tiers`, or else of the independent tiers that hold speech."""
    eaf = Eaf(path)
    chosen = _choose_blanks(eaf, tiers)
    recordings = LinkedRecordings(eaf.path, eaf.links.values(), recording_beside)
    clips: dict[Annotation, Clip] = {}
    for tier in eaf.tiers:
        if chosen.isdisjoint(tier.annotations):
            continue
        recording = recordings.for_tier(tier)
        if not is_file(recording.path):
            raise _missing_recording(eaf)
        for annotation in tier.annotations:
            if annotation in chosen and (clip := annotation.clip(*recording)):
                clips[annotation] = clip
    ordered = sorted(clips, key=lambda annotation: clips[annotation].offset)
    return Blanks(eaf, ordered, [clips[annotation] for annotation in ordered])


def _choose_blanks(eaf: Eaf, patterns: Sequence[str]) -> set[Annotation]:
    for pattern in patterns:
        if not match_tiers(eaf.tiers, [pattern]):
            raise UserError(f"{eaf.path} has no tier '{pattern}'. Its tiers are:{list_tiers(eaf.tiers)}")
    if patterns:
        blanks = [each for tier in match_tiers(eaf.tiers, patterns) for each in tier.blanks]
    else:
        blanks = [each for tier in eaf.tiers for each in _default_blanks(eaf, tier)]
    chosen = {annotation for annotation in blanks if annotation.clip(eaf.path)}

    left = [tier for tier in eaf.tiers if not chosen.issuperset(tier.blanks)]
    if not chosen:
        advice = (
            "Segment it in ELAN, so that they have a start and an end, or transcribe the recording itself."
        )
        if timed := [tier for tier in left if any(each.clip(eaf.path) for each in tier.blanks)]:
            advice = f"These tiers have some, and are filled if --tier names them:{list_tiers(timed)}"
        raise UserError(f"{eaf.path} has no empty annotations to fill. {advice}")
    if left:
        names = first_few([f"'{tier.name}'" for tier in left])
        logger.info("%s: leaving empty annotations on %s. --tier chooses what is filled.", eaf.path, names)
    return chosen


def _default_blanks(eaf: Eaf, tier: Tier) -> list[Annotation]:
    """Return the blanks of an independent tier, except those whose transcript belongs on a dependent one."""
    if tier.root is not None or tier.role is TierRole.OTHER:
        return []
    if tier.role is TierRole.TRANSCRIPTION:
        return tier.blanks
    children = [each for each in eaf.tiers if each.root == tier.name and each.role is not TierRole.OTHER]
    if any(child.role is TierRole.TRANSCRIPTION for child in children):
        return []
    transcribed = {eaf.parents.get(each) for child in children for each in child.annotations if each.text}
    if transcribed and not tier.has_text:  # The tier holds only times.
        return []
    return [annotation for annotation in tier.blanks if annotation not in transcribed]


def _missing_recording(eaf: Eaf) -> UserError:
    names = first_few([link.path.name for link in eaf.links.values()])
    if not names:
        return UserError(f"{eaf.path} names no recording. Add it in ELAN, under Edit > Linked Files.")
    return UserError(
        f"{eaf.path}: its recording, {names}, is not where the file says. "
        "Put it beside the file, or link it again in ELAN, under Edit > Linked Files."
    )
