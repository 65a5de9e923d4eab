"""Each plot shows the figures that it was given. The words are in Latin letters, which need no font."""

import io
import math
import tracemalloc
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
from matplotlib.figure import Figure

import newaconf
from newaconf import UserError, plot
from newaconf.audio import Clip
from newaconf.decode import Transcript
from newaconf.formats import Segment, Word
from tests.helpers import write_jsonl

SILENCE = (np.zeros(16000 * 12, np.float32), 16000)


def spoken(count, start=0.0, step=0.4):
    times = [start + number * step for number in range(count + 1)]
    return [Word(f"word{n}", *span, n % 10 / 10) for n, span in enumerate(pairwise(times))]


def written(axes):
    return [each for each in axes.texts if each.get_text().startswith("word")]


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    """Four minutes at 8 kHz that are silent but for 1 kHz from 200 to 201 s and 3 kHz from 201 to 202 s."""
    path = tmp_path_factory.mktemp("plot") / "long.wav"
    samples = np.zeros((240, 8000))
    samples[200:202] = 0.5 * np.sin(2 * np.pi * np.outer([1000, 3000], np.arange(8000) / 8000))
    soundfile.write(path, samples.ravel(), 8000)
    return path


@pytest.mark.parametrize("how", ["path", "clip", "bytes", "array", "whole"])
def test_tones_stand_at_their_times_and_frequencies(recording, how):
    if how == "clip":
        figure = plot.spectrogram(Clip(recording, 199.5, 3))
    elif how == "whole":
        figure = plot.spectrogram(recording, end=1000)
    else:
        read = {"path": str, "bytes": Path.read_bytes, "array": soundfile.read}[how]
        figure = plot.spectrogram(read(recording), start=199.5, end=202.5)
    (axes,) = figure.axes
    assert axes.get_xlim() == pytest.approx((0, 240) if how == "whole" else (199.5, 202.5))
    levels, (left, right, bottom, top) = axes.images[0].get_array(), axes.images[0].get_extent()
    step = (right - left) / levels.shape[1]
    loud = np.flatnonzero(levels.max(axis=0) > -20)
    assert left + step * (loud[[0, -1]] + 0.5) == pytest.approx([200, 202], abs=step + 0.002)
    peaks = [levels[:, int((time - left) / step)].argmax() for time in (200.5, 201.5)]
    assert [bottom + (each + 0.5) * (top - bottom) / len(levels) for each in peaks] == pytest.approx([1, 3])


def test_memory_does_not_grow_with_the_stretch(recording):
    plot.spectrogram(recording, end=1)  # So that no import is counted.
    peaks = []
    for end in (80, 240):
        tracemalloc.start()
        plot.spectrogram(recording, end=end)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 2e6  # The further samples alone take 10 MB.


@pytest.mark.parametrize(
    ("count", "step", "width"), [(3, 0.4, 3.3), (30, 0.4, 3.3), (30, 0.4, 6.8), (9, 0.02, 6.8)]
)
def test_every_word_is_written_in_order_and_clear_of_the_others(count, step, width):
    words = spoken(count, step=step)
    figure = plot.spectrogram(SILENCE, words, end=max(count * step, 1), width=width)
    figure.draw_without_rendering()
    assert [each.get_text() for axes in figure.axes for each in written(axes)] == [
        each.text for each in words
    ]
    for axes in figure.axes:
        boxes = [each.get_window_extent() for each in written(axes)]
        assert all(first.x1 < second.x0 for first, second in pairwise(boxes))
        assert all(axes.bbox.contains(*corner) for box in boxes for corner in box.corners())


def test_a_stretch_shows_its_own_words_over_bars_as_high_as_their_confidence():
    words = spoken(30)
    transcript = Transcript("", segments=(Segment("", 0, 12, 0.5, tuple(words)),))
    figure = Figure()
    assert plot.spectrogram(SILENCE, transcript, start=2.1, end=3.1, ax=figure.subplots()) is figure
    (axes,) = figure.axes
    assert [each.get_text() for each in axes.texts[1:]] == ["word5", "0.50", "word6", "0.60", "word7", "0.70"]
    assert [each.get_position()[0] for each in written(axes)] == pytest.approx([2.25, 2.6, 2.95])
    full, filled = ([path.get_extents() for path in each.get_paths()] for each in axes.collections[:2])
    assert [(bar.x0, bar.x1, bar.height / full[0].height) for bar in filled] == [
        pytest.approx((each.start, each.end, each.confidence)) for each in words[5:8]
    ]


def test_segments_without_word_times_get_their_words_and_no_confidence():
    figure = plot.spectrogram(SILENCE, Transcript("", segments=(Segment("worda wordb", 1, 3),)), end=4)
    assert [(each.get_text(), each.get_position()[0]) for each in figure.axes[0].texts] == [
        ("worda", pytest.approx(1.5)),
        ("wordb", pytest.approx(2.5)),
    ]


@pytest.mark.parametrize(("count", "has_axes"), [(30, True), (200, False), (2000, False)])
def test_words_that_cannot_fit_are_left_out_with_a_warning(count, has_axes, caplog):
    ax = Figure().subplots() if has_axes else None
    (axes,) = plot.spectrogram(SILENCE, spoken(count, step=1 / count), end=1, ax=ax).axes
    assert not written(axes)
    assert len(axes.collections[1].get_paths()) == count
    assert "start= and end=" in caplog.text


@pytest.fixture
def runs(tmp_path):
    for name, losses in {"a": [900, None, 3], "_b$": [5, 4]}.items():
        (tmp_path / name / "run").mkdir(parents=True)
        rows = [
            {"epoch": epoch, "step": 7 * epoch, "loss": loss, "dev_cer": 50 / epoch, "dev_wer": 90 / epoch}
            for epoch, loss in enumerate(losses, 1)
        ]
        write_jsonl(tmp_path / name / "run/metrics.jsonl", rows)
    return tmp_path / "a/run", tmp_path / "_b$/run"


def test_runs_are_compared_under_the_names_by_which_they_differ(runs):
    figure = plot.training_curves([runs[0], SimpleNamespace(model=runs[1] / "model")], x="step")
    assert [each.get_text() for each in figure.legends[0].get_texts()] == ["a/run", "_b$/run"]
    loss, cer, _ = figure.axes
    np.testing.assert_array_equal(loss.lines[0].get_xydata(), [[7, 900], [14, math.nan], [21, 3]])
    np.testing.assert_array_equal(cer.lines[1].get_xydata(), [[7, 50], [14, 25]])
    assert (loss.get_yscale(), cer.get_yscale()) == ("log", "linear")
    assert cer.lines[0].get_linestyle() != cer.lines[1].get_linestyle()


def test_the_terms_of_a_loss_are_named_and_scaled_as_losses():
    rows = [{"epoch": epoch, "loss_ctc": 100.0**-epoch, "loss_my_own": 1.0} for epoch in (1, 2)]
    panels = plot.training_curves(rows, ["loss_ctc", "loss_my_own"]).axes
    found = [(each.get_ylabel(), each.get_yscale()) for each in panels]
    assert found == [("CTC loss", "log"), ("My own loss", "linear")]


def test_curves_go_into_given_axes(runs):
    axes = Figure().subplots()
    plot.training_curves({"Mine": runs[0] / "metrics.jsonl"}, "dev_wer", ax=axes)
    assert list(axes.lines[0].get_ydata()) == [90, 45, 30]
    assert [each.get_text() for each in axes.get_legend().get_texts()] == ["Mine"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("losses", [[], [None], [math.inf, 0.0]])
def test_a_run_with_nothing_to_show_still_has_a_picture(losses):
    rows = [{"epoch": epoch, "loss": loss} for epoch, loss in enumerate(losses, 1)]
    assert plot.training_curves(rows, "loss")._repr_png_().startswith(b"\x89PNG")


def test_confusions_are_those_of_the_analysis_with_the_commonest_on_top(tmp_path):
    pairs = 3 * [("cat", "cot")] + 2 * [("cats", "cat")] + [("dog", "dogz")]
    write_jsonl(tmp_path / "hyp.jsonl", [{"text": text, "pred_text": heard} for text, heard in pairs])
    (axes,) = plot.confusions(newaconf.analyze(tmp_path / "hyp.jsonl"), top=2).axes
    assert [bar.get_width() for bar in axes.patches] == [3, 2]
    assert "".join(each.get_text() for each in axes.texts[4:]) == "a→os→∅"
    assert axes.yaxis_inverted()
    (axes,) = plot.confusions(tmp_path / "hyp.jsonl", edits="inserted", ax=Figure().subplots()).axes
    assert "".join(each.get_text() for each in axes.texts[3:]) == "∅→z"
    plot.confusions({}).savefig(io.BytesIO(), format="svg")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda runs: plot.spectrogram(SILENCE, start=13), "no audio to plot"),
        (lambda runs: plot.spectrogram(runs[0] / "missing.wav"), "missing.wav"),
        (lambda runs: plot.spectrogram(SILENCE, "some words"), "needs timed words"),
        (lambda runs: plot.spectrogram(SILENCE, Transcript("", error="unreadable")), "unreadable"),
        (lambda runs: plot.training_curves(runs[0].parent), "metrics.jsonl"),
        (lambda runs: plot.training_curves(SimpleNamespace(model=object())), "as its folder"),
        (lambda runs: plot.training_curves(runs, "dev-cer"), "Did you mean 'dev_cer'"),
        (lambda runs: plot.training_curves(runs, ax=Figure().subplots()), "one Axes for each"),
        (lambda runs: plot.training_curves([{"epoch": 1, "loss": "1,5"}], "loss"), "not a number"),
        (lambda runs: plot.confusions({}, edits="deletion"), "Did you mean 'deleted'"),
        (lambda runs: plot.confusions([Transcript("a")]), "what `analyze` returned"),
        (lambda runs: plot.confusions({"ab": 3}), "counts by"),
        (lambda runs: plot.confusions({}, width=600), "in inches"),
    ],
)
def test_a_mistake_gets_one_message(runs, call, message):
    with pytest.raises(UserError, match=message):
        call(runs)
