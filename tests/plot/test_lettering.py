"""The plots' words are shaped as Pango shapes them, in a font that has them, or else refused."""

import io
import os
import shutil
import subprocess
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from fontTools.ttLib import TTFont
from matplotlib import font_manager
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from newaconf import UserError, plot
from newaconf.formats import Word
from newaconf.train.curves import plot_curves

DPI = 400
# The short i, conjuncts, reph, stacked signs, both joiners, Newa, and Bengali's vowel in two parts.
WORDS = ["किताब", "क्षत्रिय", "धर्म", "कीर्ति", "ट्रुं", "छ्येँ", "क्\u200cष", "गर्\u200dयो", "𑐎𑐶𑐎𑑂𑐲", "কোর্ট"]
BUNDLED = [each for each in font_manager.fontManager.ttflist if matplotlib.get_data_path() in each.fname]


@pytest.fixture(scope="module", autouse=True)
def noto():
    """The file of Noto Sans Devanagari. CI must have it, and the programs that draw."""
    paths = [each for each in font_manager.findSystemFonts() if "NotoSansDevanagari-Regular" in each]
    if not (paths and shutil.which("pdftoppm") and shutil.which("rsvg-convert")):
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop("install fonts-noto-core, librsvg2-bin and poppler-utils")
    return paths[0]


@pytest.fixture
def installed(monkeypatch):
    """The font files of a machine that had none when matplotlib first ran."""
    paths = []
    monkeypatch.setattr(font_manager.fontManager, "ttflist", list(BUNDLED))
    monkeypatch.setattr("newaconf.plot.fonts.findSystemFonts", lambda: paths)
    font_manager.fontManager._findfont_cached.cache_clear()
    yield paths
    font_manager.fontManager._findfont_cached.cache_clear()


def run(command, content):
    return subprocess.run(command.split(), input=content, capture_output=True, check=True).stdout


def ink(picture):
    dark = picture.convert("L").point(lambda value: 255 * (value < 150))
    return dark.crop(dark.getbbox())


def look_alike(first, second):
    """Whether all of the ink in each is within two pixels of ink in the other. A letter is 50 pixels high."""
    pair = [ink(first), ink(second)]
    pair = [each.crop((0, 0, *np.max([each.size for each in pair], axis=0))) for each in pair]
    thick = [np.asarray(each.filter(ImageFilter.MaxFilter(5))) for each in pair]
    return not any((np.asarray(each) > other).any() for each, other in zip(pair, thick[::-1], strict=True))


@pytest.fixture(scope="module")
def words():
    """A spectrogram with all but its words hidden, and for each word its place and Pango's picture of it."""
    timed = [Word(text, number / 10, (number + 1) / 10, 0.5) for number, text in enumerate(WORDS)]
    figure = plot.spectrogram(np.zeros(16000, np.float32), timed, sample_rate=16000)
    figure.set_layout_engine("none")
    figure.set_dpi(DPI)
    (axes,) = figure.axes
    texts = [each for each in axes.texts if each.get_text() in WORDS]
    for artist in axes.get_children():
        artist.set_visible(artist in texts)
    lines = "".join(
        f'<text x="50" y="{100 + 150 * row}" font-family="{text.get_family()[0]}" '
        f'font-size="{text.get_size() * DPI / 72}">{text.get_text()}</text>'
        for row, text in enumerate(texts)
    )
    page = f'<svg xmlns="http://www.w3.org/2000/svg" width="400" height="{150 * len(texts)}">{lines}</svg>'
    pango = Image.open(io.BytesIO(run("rsvg-convert -b white", page.encode())))
    found = {}
    for row, text in enumerate(texts):
        box = text.get_window_extent().padded(15)
        place = (box.x0, figure.bbox.height - box.y1, box.x1, figure.bbox.height - box.y0)
        found[text.get_text()] = place, pango.crop((0, 150 * row, 400, 150 * (row + 1)))
    assert list(found) == WORDS
    return figure, found


@pytest.mark.parametrize(
    ("format", "renderer"),
    [
        ("png", "cat"),
        ("pdf", f"pdftoppm -r {DPI} -gray"),
        ("svg", f"rsvg-convert -b white -d {DPI} -p {DPI}"),
    ],
)
def test_words_look_as_pango_draws_them(words, format, renderer):
    figure, found = words
    saved = io.BytesIO()
    figure.savefig(saved, format=format, dpi=DPI)
    picture = Image.open(io.BytesIO(run(renderer, saved.getvalue())))
    assert [
        word for word, (place, pango) in found.items() if not look_alike(picture.crop(place), pango)
    ] == []


@pytest.mark.parametrize("word", WORDS[:4])
def test_the_comparison_notices_letters_that_are_not_shaped(words, noto, word):
    picture = Image.new("L", (400, 150), "white")
    font = ImageFont.truetype(noto, 9.5 * DPI / 72, layout_engine=ImageFont.Layout.BASIC)
    ImageDraw.Draw(picture).text((50, 30), word, font=font)
    assert not look_alike(picture, words[1][word][1])


def test_a_pdf_has_no_type_3_font():
    saved = io.BytesIO()
    plot.confusions({("क", "a"): 1}).savefig(saved, format="pdf")
    assert b"TrueType" in (fonts := run("pdffonts -", saved.getvalue()))
    assert b"Type 3" not in fonts


def test_without_a_font_the_message_names_one_and_installing_it_is_enough(installed, noto):
    with pytest.raises(UserError, match="Noto's for Devanagari"):
        plot.confusions({("क", ""): 1})
    assert plot_curves([{"epoch": 1, "loss": 2.0, "dev_cer": 3.0, "dev_wer": 4.0}]).startswith(b"\x89PNG")
    installed.append(noto)
    assert plot.text_styles(["क"])["क"]["family"][0] == "Noto Sans Devanagari"
    with pytest.raises(UserError, match=r"Newa text \(U\+1140E\)"):
        plot.text_styles(["𑐎"])
    with pytest.raises(UserError, match=r"U\+E000"):  # One of matplotlib's fonts has a symbol there.
        plot.text_styles(["\ue000"])


def test_a_font_is_found_by_its_letters_unless_it_cannot_join_them(installed, noto, tmp_path):
    def install(name, *without):
        with TTFont(noto) as font:
            for record in font["name"].names:
                if record.nameID in (1, 4, 16):
                    record.string = name
            for table in without:
                del font[table]
            font.save(tmp_path / f"{name}.ttf")
        installed.append(str(tmp_path / f"{name}.ttf"))

    (tmp_path / "damaged.ttf").write_bytes(Path(noto).read_bytes()[:100])
    installed.append(str(tmp_path / "damaged.ttf"))
    install("Apart", "GSUB")
    with pytest.raises(UserError, match="Devanagari"):
        plot.text_styles(["धर्म"])
    install("Joined")
    assert plot.text_styles(["धर्म"])["धर्म"]["family"][0] == "Joined"


def test_the_users_own_fonts_come_first(installed, noto):
    installed.append(noto)
    font_manager.fontManager.addfont(noto.replace("NotoSans", "NotoSerif"))
    with matplotlib.rc_context({"font.family": ["DejaVu Serif", "Noto Serif Devanagari"]}):
        assert plot.text_styles(["धर्म a"])["धर्म a"]["family"] == ["DejaVu Serif", "Noto Serif Devanagari"]


@pytest.mark.filterwarnings("error")
def test_signs_spaces_and_joiners_can_be_told_apart_in_confusions():
    pairs = [("ं", ""), ("", "्"), (" ", "\u200c"), ("क्\u200d", "क्"), ("कं", "कंं"), ("$a$", "b\ue000")]
    figure = plot.confusions({pair: 9 - number for number, pair in enumerate(pairs)})
    texts = [each.get_text() for each in figure.axes[0].texts]
    assert texts[:2] == ["9  (anusvara)", "8  (halant)"]
    assert " | ".join(texts[texts.index("Hyp.") + 1 :]).replace(" | → | ", " → ").split(" | ") == [
        "◌ं → ∅",
        "∅ → ◌्",
        "space → ZWNJ",
        "क्\u200d +ZWJ → क्",
        "कं → कं◌ं",
        "$a$ → b‹U+E000›",
    ]
    plot.to_png(figure)  # Matplotlib warns of any glyph that it lacks.
