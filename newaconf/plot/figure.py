"""What the plots share: a journal's widths, type sizes and colours, and a Figure that is saved for print."""

import io
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from newaconf.utils.errors import require

COLUMN_INCHES, PAGE_INCHES = 3.3, 6.8
# In points. Devanagari has more strokes to a letter than Latin, and needs a larger size.
SPEECH_SIZE, LABEL_SIZE, SMALL_SIZE = 9.5, 8, 7
# Okabe and Ito's colours, which colour-blind readers can tell apart. Their yellow is too faint on white.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
GREY, LIGHT_GREY = "0.3", "0.88"

GivenAxes = Axes | Sequence[Axes] | np.ndarray


class PaperFigure(Figure):
    """A Figure that pyplot does not hold on to, and that a notebook shows all the same."""

    def savefig(self, fname: Any, **options: Any) -> None:
        """Save at 300 dpi unless `dpi` is given, and without the Type 3 fonts that publishers refuse."""
        with matplotlib.rc_context({"pdf.fonttype": 42, "ps.fonttype": 42}):
            super().savefig(fname, **{"dpi": 300, **options})

    def _repr_png_(self) -> bytes:
        return to_png(self)


def to_png(figure: Figure) -> bytes:
    """Return a picture for the screen."""
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=figure.dpi)
    return picture.getvalue()


def new_axes(width: float, height: float, rows: int = 1, columns: int = 1) -> list[Axes]:
    """Return the panels of a new figure of this size in inches, with type that needs no scaling in print."""
    require(2 <= width <= 50, f"A plot's width is in inches, from 2 to 50, and not {width}.")
    figure = PaperFigure(figsize=(width, height), dpi=150, layout=ConstrainedLayoutEngine(wspace=0.06))
    panels = list(figure.subplots(rows, columns, squeeze=False).flat)
    for axes in panels:
        axes.tick_params(which="both", labelsize=SMALL_SIZE, length=2.5, width=0.6, pad=2)
        axes.spines[:].set_linewidth(0.6)
        axes.spines[["top", "right"]].set_visible(False)
        for axis in (axes.xaxis, axes.yaxis):
            axis.label.set_fontsize(LABEL_SIZE)
            axis.get_offset_text().set_fontsize(SMALL_SIZE)
    return panels


def as_panels(given: GivenAxes) -> list[Axes]:
    """Return one Axes, or the array of them that `subplots` gives, as a list."""
    panels = list(np.asarray(given, dtype=object).flat)
    require(panels and all(isinstance(each, Axes) for each in panels), "`ax` must be a matplotlib Axes.")
    return panels


def figure_of(axes: Axes) -> Figure:
    figure = axes.get_figure(root=True)
    assert figure is not None
    return figure
