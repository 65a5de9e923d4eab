"""The commonest confusions, as a bar chart whose labels show even a lone sign or a joiner."""

import os
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import regex
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from newaconf.plot.figure import (
    COLOURS,
    COLUMN_INCHES,
    GREY,
    SMALL_SIZE,
    SPEECH_SIZE,
    as_panels,
    figure_of,
    new_axes,
)
from newaconf.plot.fonts import text_styles, text_width
from newaconf.scoring import Analysis, TokenPair
from newaconf.scoring.report import analyze
from newaconf.utils.errors import require, suggest
from newaconf.utils.files import StrPath

_EDIT_COLOURS = {"substituted": COLOURS[0], "deleted": COLOURS[4], "inserted": COLOURS[2]}
_NOTHING, _ARROW, _CIRCLE = "∅", "→", "◌"
_NAMES = {" ": "space", "\u00a0": "NBSP", "\u200b": "ZWSP", "\u200c": "ZWNJ", "\u200d": "ZWJ"}
_SIGN_NAMES = {"virama": "halant", "candrabindu": "chandrabindu"}  # Where Unicode's are not the report's.
_INVISIBLE = regex.compile(r"[\p{C}\p{Z}\p{Default_Ignorable_Code_Point}]")
_JOINERS = "\u200c\u200d"
# A sign with no letter before it, or a repeated one, which would print on top of the first.
_LOOSE_SIGN = regex.compile(r"^(?=\p{M})|(?<=(\p{M}))(?=\1)")
_MAX_BARS = 100
_TOP = -0.6  # Of the axes, in rows.
_ROW_HEIGHT, _MARGINS = 0.2, 0.75  # In inches.
_GAP, _ARROW_WIDTH = 5, 16  # In points.


def confusions(
    analysis: Analysis | StrPath | Mapping[tuple[str, str], int],
    top: int = 15,
    *,
    edits: str | Sequence[str] = tuple(_EDIT_COLOURS),
    width: float = COLUMN_INCHES,
    ax: Axes | None = None,
) -> Figure:
    """Plot the aksharas that were most often replaced, deleted or inserted.

    Args:
        analysis: What `analyze` returned, a file of transcripts for it, or counts of your own by
            (reference, hypothesis), with "" for nothing.
        top: How many bars to show.
        edits: Which of "substituted", "deleted" and "inserted" to show.
        width: In inches.
        ax: The Axes to draw into.
    """
    edits = [edits] if isinstance(edits, str) else edits
    for edit in edits:
        require(edit in _EDIT_COLOURS, f"There is no edit '{edit}'. {suggest(edit, _EDIT_COLOURS)}")
    require(1 <= top <= _MAX_BARS, f"`top` must be from 1 to {_MAX_BARS}, and not {top}.")
    if isinstance(analysis, str | os.PathLike):
        analysis = analyze(analysis)
    given = analysis.confusions if isinstance(analysis, Analysis) else analysis
    require(
        isinstance(given, Mapping) and all(isinstance(pair, tuple) and len(pair) == 2 for pair in given),
        "Give what `analyze` returned, a file of transcripts, or counts by (reference, hypothesis).",
    )
    counts = Counter({TokenPair(*pair): count for pair, count in given.items()})
    shown = [(pair, count) for pair, count in counts.most_common() if pair.edit in edits][:top]
    rows = [(_legible(pair.reference), _legible(pair.hypothesis)) for pair, _ in shown]
    styles = text_styles([_ARROW, *(text for row in rows for text in row)])

    axes = (new_axes(width, max(len(rows), 3) * _ROW_HEIGHT + _MARGINS) if ax is None else as_panels(ax))[0]
    colours = [_EDIT_COLOURS[pair.edit] for pair, _ in shown]
    bars = axes.barh(range(len(shown)), [count for _, count in shown], height=0.62, color=colours)
    notes = [f"{count}{_sign_names(pair)}" for pair, count in shown]
    axes.bar_label(bars, notes, padding=2, fontsize=SMALL_SIZE, color=GREY)
    axes.margins(x=0.12)
    axes.set(xlabel="Count", yticks=[], ylim=(max(len(rows), 1) - 0.4, _TOP))
    axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
    if not rows:
        axes.text(0.5, 0.5, "No confusions", transform=axes.transAxes, ha="center", fontsize=SPEECH_SIZE)
        axes.set_xlim(0, 1)
        return figure_of(axes)

    # The labels are a table to the left of the bars, in which the arrows line up.
    def write(text: str, points: float, row: float, rise: float = -3, **options: Any) -> None:
        place = axes.get_yaxis_transform()
        axes.annotate(
            text, (0, row), (points, rise), place, "offset points", annotation_clip=False, **options
        )

    hypotheses = -_GAP - max(_ARROW_WIDTH, *(text_width(text, styles[text], SPEECH_SIZE) for _, text in rows))
    references = hypotheses - _ARROW_WIDTH
    write("Ref.", references, _TOP, 1, ha="right", fontsize=SMALL_SIZE, color=GREY)
    write("Hyp.", hypotheses, _TOP, 1, fontsize=SMALL_SIZE, color=GREY)
    for row, (reference, hypothesis) in enumerate(rows):
        write(reference, references, row, ha="right", fontsize=SPEECH_SIZE, **styles[reference])
        write(
            _ARROW, (references + hypotheses) / 2, row, ha="center", fontsize=8, color=GREY, **styles[_ARROW]
        )
        write(hypothesis, hypotheses, row, fontsize=SPEECH_SIZE, **styles[hypothesis])
    keys = [Patch(color=each, label=edit.title()) for edit, each in _EDIT_COLOURS.items() if each in colours]
    options: dict[str, Any] = {"handles": keys, "frameon": False, "fontsize": SMALL_SIZE, "handlelength": 0.8}
    if ax is None:
        figure_of(axes).legend(loc="outside upper center", ncols=len(keys), borderpad=0, **options)
    else:
        axes.legend(**options)
    return figure_of(axes)


def _legible(token: str) -> str:
    """Return a token with a dotted circle under each loose sign, and a name for whatever has no shape."""
    if not token:
        return _NOTHING
    if _INVISIBLE.fullmatch(token):
        return _name(token)
    # A joiner stays in place, because it changes the letters' shapes.
    text = _INVISIBLE.sub(lambda found: found[0] if found[0] in _JOINERS else f"‹{_name(found[0])}›", token)
    joiners = [f" +{_name(each)}" for each in token if each in _JOINERS]
    return _LOOSE_SIGN.sub(_CIRCLE, text) + "".join(joiners)


def _name(invisible: str) -> str:
    return _NAMES.get(invisible, f"U+{ord(invisible):04X}")


def _sign_names(pair: TokenPair) -> str:
    """Name the lone signs of a pair, since in print one may be no more than a dot."""
    signs = [unicodedata.name(each, "").lower() for each in pair if regex.fullmatch(r"\p{Mn}", each)]
    names = [each.rpartition("sign ")[2].removeprefix("combining ") for each in signs if each]
    return f"  ({', '.join(_SIGN_NAMES.get(each, each) for each in names)})" if names else ""
