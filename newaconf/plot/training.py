"""The curves of one training run, or of several compared."""

import math
import os
from collections.abc import Mapping, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from newaconf.data import read_rows
from newaconf.plot.figure import (
    COLOURS,
    COLUMN_INCHES,
    LABEL_SIZE,
    LIGHT_GREY,
    PAGE_INCHES,
    GivenAxes,
    as_panels,
    figure_of,
    new_axes,
)
from newaconf.plot.fonts import text_styles, text_width
from newaconf.utils.errors import UserError, require, suggest
from newaconf.utils.files import StrPath


@runtime_checkable
class _Trained(Protocol):
    """What `finetune` returns."""

    @property
    def model(self) -> Path: ...


_Rows = Sequence[Mapping[str, Any]]
Run = StrPath | _Trained | _Rows

_LABELS = {
    "loss": "Training loss",
    "loss_ctc": "CTC loss",
    "loss_rnnt": "RNN-T loss",
    "dev_cer": "Dev CER (%)",
    "dev_wer": "Dev WER (%)",
    "dev_ctc_cer": "Dev CER of CTC (%)",
    "dev_rnnt_cer": "Dev CER of RNN-T (%)",
    "minutes": "Minutes of training",
}
_DASHES = ("-", "--", "-.", ":")  # They tell runs apart in black and white too.
_PANEL_HEIGHT, _MIN_PANEL_WIDTH, _LEGEND_ROW = 1.8, 1.6, 0.17  # In inches.
_LEGEND_KEY = 42  # The points that an entry takes besides its name.
_MAX_MARKERS = 25


def training_curves(
    runs: Run | Sequence[Run] | Mapping[str, Run],
    metrics: str | Sequence[str] = ("loss", "dev_cer", "dev_wer"),
    *,
    x: str = "epoch",
    width: float | None = None,
    ax: GivenAxes | None = None,
) -> Figure:
    """Plot a panel for each metric, with a line for each run.

    Args:
        runs: A run's folder, its `metrics.jsonl`, or what `finetune` returned. To compare runs, give a list
            of them, or a dict from the names that the legend is to show.
        metrics: Keys of `metrics.jsonl`.
        x: The key along the bottom, such as "epoch", "step" or "minutes".
        width: In inches. It is a column's for one metric, and a page's for several.
        ax: The Axes to draw into, one for each metric.
    """
    metrics = [metrics] if isinstance(metrics, str) else list(metrics)
    require(metrics, "Name at least one metric, such as 'dev_cer'.")
    named = {name: _read_run(run) for name, run in _by_name(runs).items()}
    known = {key for rows in named.values() for row in rows for key in row}
    for key in (x, *metrics):
        require(key in known or not known, f"No run has the metric '{key}'. {suggest(key, known)}")
    values = {key: [_column(rows, key, name) for name, rows in named.items()] for key in (x, *metrics)}
    names = [name for name in named if name]
    labels = {key: _label(key) for key in values}
    styles = text_styles([*names, *labels.values()])

    width = width or (COLUMN_INCHES if len(metrics) == 1 else PAGE_INCHES)
    widest = max((text_width(name, styles[name], LABEL_SIZE) for name in names), default=0)
    legend_columns = max(int(72 * width / (widest + _LEGEND_KEY)), 1)
    if ax is None:
        shape = (1, len(metrics)) if width >= _MIN_PANEL_WIDTH * len(metrics) else (len(metrics), 1)
        height = shape[0] * _PANEL_HEIGHT + math.ceil(len(names) / legend_columns) * _LEGEND_ROW
        panels = new_axes(width, height, *shape)
    else:
        panels = as_panels(ax)
        require(len(panels) == len(metrics), f"Give one Axes for each of the metrics: {', '.join(metrics)}.")

    for axes, key in zip(panels, metrics, strict=True):
        _draw_panel(axes, values[x], values[key], may_be_log="loss" in key.split("_"))
        axes.set_xlabel(labels[x], **styles[labels[x]])
        axes.set_ylabel(labels[key], **styles[labels[key]])
    figure = figure_of(panels[0])
    if names:
        lines = panels[0].lines[-len(names) :]
        if ax is None:
            place: dict[str, Any] = {"loc": "outside upper center", "ncols": legend_columns}
            legend = figure.legend(lines, names, frameon=False, fontsize=LABEL_SIZE, borderpad=0, **place)
        else:
            legend = panels[0].legend(lines, names, frameon=False)
        for text, name in zip(legend.get_texts(), names, strict=True):
            text.set(**styles[name])
    return figure


def _label(key: str) -> str:
    """Training records each term of the loss as `loss_<name>`."""
    words = f"{key.removeprefix('loss_')} loss" if key.startswith("loss_") else key
    return _LABELS.get(key) or words.replace("_", " ").capitalize()


def _draw_panel(axes: Axes, xs: list[list[float]], ys: list[list[float]], *, may_be_log: bool) -> None:
    for x, y, colour, dashes in zip(xs, ys, cycle(COLOURS), cycle(_DASHES)):
        marker = "o" if len(x) <= _MAX_MARKERS else ""
        axes.plot(x, y, color=colour, linestyle=dashes, linewidth=1.1, marker=marker, markersize=2.2)
    shown = [value for y in ys for value in y if math.isfinite(value)] or [0]
    # A loss that falls tenfold would otherwise lie flat for most of the run.
    if may_be_log and 0 < 10 * min(shown) < max(shown):
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if max(shown) < 300 * min(shown) else (1,)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
    elif len(ys) == 1 and min(shown) >= 0:  # With several runs, the height goes to their differences.
        axes.update_datalim([(0, 0)], updatex=False)  # So that the margin above is of the whole height.
        axes.autoscale(axis="y")
        axes.set_ylim(bottom=0)
    if all(value % 1 == 0 for x in xs for value in x):
        axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    axes.grid(color=LIGHT_GREY, linewidth=0.5)


def _by_name(runs: Any) -> dict[str, Run]:
    """Name runs after the part in which their paths differ. A run that stands alone needs no name."""
    require(runs is not None and runs != {}, "Give at least one run.")
    if isinstance(runs, Mapping):
        return {str(name) or " ": run for name, run in runs.items()}
    if isinstance(runs, str | os.PathLike | _Trained):
        return {"": runs}
    runs = list(runs)
    if all(isinstance(each, Mapping) for each in runs):
        return {"": runs}
    if len(runs) == 1:
        return {"": runs[0]}
    files = [_metrics_file(run).absolute() for run in runs]
    paths = [file.parent if file.name == "metrics.jsonl" else file for file in files]
    common = Path(os.path.commonpath([path.parent for path in paths]))
    return {path.relative_to(common).as_posix(): file for path, file in zip(paths, files, strict=True)}


def _metrics_file(run: Any) -> Path:
    is_result = isinstance(run, _Trained) and isinstance(run.model, Path)
    require(is_result or isinstance(run, str | os.PathLike), "Give each run as its folder.")
    path = run.model.parent if is_result else Path(run)
    path = path / "metrics.jsonl" if path.is_dir() else path
    require(path.exists(), f"There is no {path}. Give the folder that training wrote, which is its --out.")
    return path


def _read_run(run: Run) -> _Rows:
    if isinstance(run, Sequence) and not isinstance(run, str):
        return run
    return [row for _, row in read_rows(_metrics_file(run))]


def _column(rows: _Rows, key: str, name: str) -> list[float]:
    """Return a metric's values, with NaN for a gap: an epoch whose steps were all skipped has no loss."""
    values = [row.get(key) for row in rows]
    for number, value in enumerate(values, 1):
        if not isinstance(value, int | float | None):
            raise UserError(f"In row {number} of {name or 'the run'}, '{key}' is {value!r} and not a number.")
    return [math.nan if value is None else value for value in values]
