"""Writing a draft as an ELAN file, in EAF 3.0."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from newaconf.formats.draft import TRANSCRIPTION, WORDS, DraftTier, Label, lay_out
from newaconf.formats.media import absolute_link, mime_type, relative_link
from newaconf.formats.timed import Segment

ASSOCIATION = "Symbolic_Association"

_CONFIDENCE = "confidence"
_SCHEMA = {
    "xmlns:xsi": "http://www.w3.org/2001/XMLSchema-instance",
    "xsi:noNamespaceSchemaLocation": "http://www.mpi.nl/tools/elan/EAFv3.0.xsd",
}
# All four, so that the linguist can add dependent tiers of any kind.
_CONSTRAINTS = {
    "Time_Subdivision": "Parts of the parent's time, with no gaps",
    "Included_In": "Parts of the parent's time, with gaps allowed",
    "Symbolic_Subdivision": "Ordered parts of the parent, with no times",
    ASSOCIATION: "One annotation for each of the parent's",
}

# The time slot of each start and end, by the tier's name and the annotation.
_Slots = dict[tuple[str, Label], dict[str, str]]


def to_eaf(segments: Sequence[Segment], recording: Path, folder: Path, channel: int | None = None) -> str:
    """A draft of `recording`, to be saved in `folder`.

    Words are on an independent tier, so that moving or splitting a segment never involves them.
    """
    date = datetime.now(UTC).isoformat(timespec="seconds")
    document = Element("ANNOTATION_DOCUMENT", _SCHEMA, AUTHOR="", DATE=date, FORMAT="3.0", VERSION="3.0")
    header = SubElement(document, "HEADER", MEDIA_FILE="", TIME_UNITS="milliseconds")
    SubElement(
        header,
        "MEDIA_DESCRIPTOR",
        MEDIA_URL=absolute_link(recording),
        MIME_TYPE=mime_type(recording),
        RELATIVE_MEDIA_URL=relative_link(recording, folder),
    )
    tiers = lay_out(segments, channel)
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
    """Slots in the order of time, and none shared, so that dragging one boundary moves no other."""
    slots: _Slots = {(tier.name, label): {} for tier in tiers for label in tier.labels}
    edges = [
        (time, attribute, references)
        for (_, label), references in slots.items()
        for time, attribute in ((label.start, "TIME_SLOT_REF1"), (label.end, "TIME_SLOT_REF2"))
    ]
    order = SubElement(document, "TIME_ORDER")
    for number, (time, attribute, references) in enumerate(sorted(edges, key=lambda edge: edge[0]), 1):
        SubElement(order, "TIME_SLOT", TIME_SLOT_ID=f"ts{number}", TIME_VALUE=str(time))
        references[attribute] = f"ts{number}"
    return slots


def _add_tier(document: Element, tier: DraftTier, slots: _Slots, numbers: Iterator[int]) -> None:
    """The tier, and one that depends on it for its confidences."""

    def annotate(element: Element, tag: str, links: dict[str, str], text: str) -> str:
        name = f"a{next(numbers)}"
        annotation = SubElement(SubElement(element, "ANNOTATION"), tag, {"ANNOTATION_ID": name, **links})
        SubElement(annotation, "ANNOTATION_VALUE").text = text
        return name

    participant = {"PARTICIPANT": tier.speaker} if tier.speaker else {}
    parent = SubElement(document, "TIER", participant, LINGUISTIC_TYPE_REF=tier.kind, TIER_ID=tier.name)
    names = {
        label: annotate(parent, "ALIGNABLE_ANNOTATION", slots[tier.name, label], label.text)
        for label in tier.labels
    }
    if confidences := tier.confidences:
        settings = {"LINGUISTIC_TYPE_REF": _CONFIDENCE, "PARENT_REF": tier.name, **participant}
        child = SubElement(document, "TIER", settings, TIER_ID=tier.confidence_name)
        for label, text in confidences.items():
            annotate(child, "REF_ANNOTATION", {"ANNOTATION_REF": names[label]}, text)


def _add_types(document: Element) -> None:
    aligned, associated = {"TIME_ALIGNABLE": "true"}, {"CONSTRAINTS": ASSOCIATION, "TIME_ALIGNABLE": "false"}
    for kind, settings in ((TRANSCRIPTION, aligned), (WORDS, aligned), (_CONFIDENCE, associated)):
        SubElement(document, "LINGUISTIC_TYPE", settings, GRAPHIC_REFERENCES="false", LINGUISTIC_TYPE_ID=kind)
    for stereotype, description in _CONSTRAINTS.items():
        SubElement(document, "CONSTRAINT", DESCRIPTION=description, STEREOTYPE=stereotype)
