"""Hits as a table, or as the tiers of an ELAN file."""

import csv
import io
from bisect import bisect_right
from collections.abc import Sequence
from pathlib import Path

from newaconf.formats import FOUND, HIT_COLUMNS, WORDS, DraftTier, Word, tiers_to_eaf
from newaconf.spotting.spotter import Hit

DELIMITERS = {".tsv": "\t", ".txt": "\t", ".csv": ","}
_FORMULA_SIGNS = ("=", "+", "-", "@", "\t", "\r")


def hits_to_table(hits: Sequence[Hit], delimiter: str = "\t", *, for_spreadsheet: bool = False) -> str:
    """A header, and a row for each hit. There is a column of channels only if a hit has one.

    A spreadsheet needs a BOM to read UTF-8, and an apostrophe before text that it would take for a formula.
    """

    def text(value: object) -> str:
        return f"'{value}" if for_spreadsheet and str(value).startswith(_FORMULA_SIGNS) else str(value)

    width = len(HIT_COLUMNS) if any(hit.channel for hit in hits) else -1
    table = io.StringIO()
    writer = csv.writer(table, delimiter=delimiter, lineterminator="\n")
    writer.writerow(HIT_COLUMNS[:width])
    for hit in hits:
        place = text(hit.recording), f"{hit.start:.3f}", f"{hit.end:.3f}"
        writer.writerow(
            [text(hit.word), f"{hit.score:.2f}", *place, text(hit.hypothesis), hit.channel][:width]
        )
    return "\ufeff" * for_spreadsheet + table.getvalue()


def hits_to_eaf(hits: Sequence[Hit], recording: Path, folder: Path) -> str:
    """An ELAN file for `folder`. These are tiers of words, so `prepare` never takes them for transcripts.

    Where hits overlap, the best is on the first tier, and the others are on further ones.
    """
    tiers = []
    for channel in dict.fromkeys(hit.channel for hit in hits) or [None]:
        for number, layer in enumerate(_layers([hit for hit in hits if hit.channel == channel])):
            suffix = (f"-channel{channel}" if channel else "") + (f"-overlap{number}" if number else "")
            tiers.append(DraftTier(WORDS, f"-{FOUND}{suffix}", ""))
            for hit in layer:
                tiers[-1].append(Word(hit.word, hit.start, hit.end, hit.score))
    return tiers_to_eaf(tiers, recording, folder)


def _layers(hits: Sequence[Hit]) -> list[list[Hit]]:
    """From the best hit down, put each in the first layer that has room. A layer is in order of time."""
    layers: list[list[Hit]] = [[]]
    for hit in sorted(hits, key=lambda hit: -hit.score):
        for layer in layers:
            place = bisect_right(layer, hit.start, key=lambda other: other.end)
            if place == len(layer) or hit.end <= layer[place].start:
                layer.insert(place, hit)
                break
        else:
            layers.append([hit])
    return layers
