"""Finding the fonts that a text needs among those that are installed. Matplotlib then shapes it."""

import sys
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import matplotlib
import regex
from fontTools.ttLib import TTFont, TTLibError
from fontTools.unicodedata import script, script_name
from matplotlib import patheffects
from matplotlib.font_manager import FontEntry, FontPath, FontProperties, findSystemFonts, fontManager
from matplotlib.ft2font import FT2Font
from matplotlib.textpath import text_to_path

from newaconf.utils.errors import UserError, first_few

TextStyle = dict[str, Any]  # Keyword arguments for `Axes.text`.

# Where several fonts would do, the first of these is taken: Linux's, Windows's and macOS's best.
_PREFERRED = ("DejaVu Sans", "Noto Sans", "Nirmala UI", "Kohinoor", "Lohit", "Noto Serif")
_NEEDS_NO_GLYPH = regex.compile(r"[\s\p{Default_Ignorable_Code_Point}]")
_SHARED_SCRIPTS = (
    "Zyyy",
    "Zinh",
    "Zzzz",
)  # Of punctuation, accents and the like.
_VIRAMA_CLASS = 9


def text_styles(texts: Iterable[str]) -> dict[str, TextStyle]:
    """Return, for each text, the keyword arguments with which matplotlib draws it correctly in any format.

    A script gets one font throughout: the first in `rcParams["font.family"]` that can draw it, or else an
    installed one. If there is none, a UserError says what to install.
    """
    usual: list[str] = list(matplotlib.rcParams["font.family"])
    needed = {text: _NEEDS_NO_GLYPH.sub("", text) for text in texts}
    family_of: dict[str, str] = {}
    for group in _by_script(set().union(*needed.values())):
        family_of |= dict.fromkeys(group, _find_family(group, [*usual, *dict.fromkeys(family_of.values())]))
    styles = {}
    for text, characters in needed.items():
        # The script's own font leads, so that it also shapes the joiners and dotted circles.
        own = [family for each, family in family_of.items() if each in characters and family not in usual]
        styles[text] = {"family": [*dict.fromkeys(own), *usual], "parse_math": False, "usetex": False}
        if own or any(unicodedata.category(each).startswith("M") for each in text):
            # As outlines. Written as text, a PDF misplaces marks and the letter that follows a joiner.
            styles[text]["path_effects"] = [patheffects.Normal()]
    return styles


def text_width(text: str, style: TextStyle, size: float) -> float:
    """Return the width of the shaped text, in points."""
    font = FontProperties(family=style["family"], size=size)
    return text_to_path.get_text_width_height_descent(text, font, ismath=False)[0]


def _by_script(characters: Iterable[str]) -> list[str]:
    """Return the characters of each script together, and then each of the shared ones alone."""
    groups: dict[str, str] = defaultdict(str)
    for each in sorted(characters):
        groups[script(each)] += each
    shared = "".join(groups.pop(name, "") for name in _SHARED_SCRIPTS)
    return [*groups.values(), *shared]


def _find_family(characters: str, first: Sequence[str]) -> str:
    for family in _candidates(characters, first):
        # A name may stand for several files, so ask which one matplotlib will open.
        with suppress(ValueError):
            path = fontManager.findfont(FontProperties(family=[family]), fallback_to_default=False)
            if _can_draw(path, characters):
                return family
    raise UserError(_what_to_install(characters))


def _candidates(characters: str, first: Sequence[str]) -> Iterator[str]:
    yield from first
    if unicodedata.category(characters[0]) == "Co":  # Each font has its own idea of a private-use character.
        return
    yield from _families_for(characters)
    # Matplotlib lists the fonts once and for all, and so misses any that were installed after its first use.
    for path in sorted(set(findSystemFonts()) - {entry.fname for entry in fontManager.ttflist}):
        with suppress(Exception):  # As matplotlib does, since a system has fonts that it cannot read.
            fontManager.addfont(path)
    yield from _families_for(characters)


def _families_for(characters: str) -> Iterator[str]:
    """Yield the families that matplotlib knows and that can draw the characters, the best first."""
    name = script_name(script(characters[0]))

    def rank(entry: FontEntry) -> tuple[object, ...]:
        is_regular = entry.style == "normal" and entry.weight in (400, "normal")
        is_preferred = [entry.name.startswith(each) for each in _PREFERRED]
        return not is_regular, [not each for each in is_preferred], name not in entry.name, entry.name

    for entry in sorted(fontManager.ttflist, key=rank):
        # A last-resort font has every character, as a box.
        is_boxes = "lastresort" in entry.name.lower().replace(" ", "")
        if not is_boxes and _can_draw(FontPath(entry.fname, entry.index), characters):
            yield entry.name


def _can_draw(path: FontPath, characters: str) -> bool:
    """Whether a font has the characters and, if they form conjuncts, the tables that join them."""
    try:
        font = FT2Font(path.path, face_index=path.face_index)
        if not font.scalable or not all(font.get_char_index(ord(each)) for each in characters):
            return False
        if not any(unicodedata.combining(each) == _VIRAMA_CLASS for each in characters):
            return True
        with TTFont(path.path, fontNumber=path.face_index, lazy=True) as tables:
            return "GSUB" in tables or "morx" in tables  # OpenType's, or Apple's.
    except (OSError, RuntimeError, TTLibError):  # It has been removed, or is damaged.
        return False


def _what_to_install(characters: str) -> str:
    codes = first_few([f"U+{ord(each):04X}" for each in characters], 3)
    if script(characters[0]) in _SHARED_SCRIPTS:
        return f"Found no font for the character {codes}. Install one, and add it to rcParams['font.family']."
    name = script_name(script(characters[0]))
    cure = f"Install one, such as Noto's for {name} from https://fonts.google.com/noto"
    if sys.platform == "linux":
        package = "fonts-noto-cjk" if name in ("Han", "Hangul", "Hiragana", "Katakana") else "fonts-noto-core"
        cure += f", or on Debian, Ubuntu, Kaggle or Colab with `apt-get install {package}`"
    return f"No installed font can draw this {name} text ({codes}). {cure}. Then plot again."
