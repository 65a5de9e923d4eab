"""Transliteration: from Devanagari to Newa (Prachalit) or ISO 15919, and from Newa back to Devanagari.

The letters come from indic_transliteration, and what its tables lack for Newari is added here.
"""

import unicodedata
from collections.abc import Callable, Container, Sequence
from functools import cache, lru_cache, partial
from typing import Literal, get_args

import regex

from newaconf.utils.errors import UserError, suggest

Script = Literal["newa", "iso15919"]

_NEWA_LETTERS = [chr(code) for code in range(0x11400, 0x11435)]
# Only these runs are converted, so text in any other script stays as it is.
_NEWA = regex.compile(r"\p{Newa}+")
_DEVANAGARI = regex.compile(r"[\p{Devanagari}।॥][\p{Devanagari}।॥\u200c\u200d]*")
_DEVANAGARI_LETTER = regex.compile(r"[\p{Devanagari}&&\p{L}]", regex.V1)
_LATIN, _INDIC = regex.compile(r"\p{Latin}+"), regex.compile(r"[\p{Devanagari}\p{Newa}]+")

# Newa has a letter for each murmured consonant, which Devanagari writes as a cluster with ह.
_MURMURED = {"ङ्ह": "𑐓", "ञ्ह": "𑐙", "न्ह": "𑐤", "म्ह": "𑐪", "र्ह": "𑐭", "ल्ह": "𑐯"}
_NEWA_SIGNS = {"\u093c": "\U00011446", "।": "𑑋", "॥": "𑑌", "॰": "𑑏"}
# Newa has no short or candra vowels, so the nearest are written.
_NEAREST_VOWELS = str.maketrans("ऎऍॲऒऑॆॅॊॉ", "एएएओआेेोा")
# Newa's final anusvara and its commas have no Devanagari forms of their own.
_NEAREST_SIGNS = str.maketrans({"\U00011448": "\U00011444", "𑑍": ",", "𑑚": ","})

_ISO_SIGNS = {"।": ".", "॥": "..", "॰": ".", "ऽ": "’"}
_JOINERS = regex.compile(r"[\u200c\u200d]")
# ISO 15919 puts a colon between letters that would be read as one: कइ is ka:i, since kai is कै.
_READ_AS_ONE = regex.compile(r"(?<=[अक-ह]\u093c?)(?=[इउ])|(?<=[कगचजटडतदपब]\u094d|ड\u093c\u094d)(?=ह)")


def check_script(script: str | None) -> None:
    if script is not None and script not in get_args(Script):
        raise UserError(f"There is no script '{script}'. {suggest(script, get_args(Script))}")


def transliterate(text: str, script: Script) -> str:
    """Write the Devanagari or Newa of a text in `script`, letter by letter. Words stay apart as they are."""
    if script == "newa":
        return _DEVANAGARI.sub(lambda run: _to_newa(run[0]), text)
    return _DEVANAGARI.sub(lambda run: _to_iso(run[0]), newa_to_devanagari(text))


def newa_to_devanagari(text: str) -> str:
    return _NEWA.sub(lambda run: _from_newa(run[0]), text)


def in_script_of(pieces: Container[str], text: str) -> str:
    """Turn Newa into Devanagari, unless a tokenizer's `pieces` show that its model writes Newa itself."""
    if _NEWA.search(text) and not any(letter in pieces for letter in _NEWA_LETTERS):
        return newa_to_devanagari(text)
    return text


def in_one_script(first: Sequence[str], second: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return both in Devanagari if one side has Newa and the other Devanagari, and otherwise as they are."""
    for one, other in ((first, second), (second, first)):
        if any(map(_NEWA.search, one)) and any(map(_DEVANAGARI_LETTER.search, other)):
            return list(map(newa_to_devanagari, first)), list(map(newa_to_devanagari, second))
    return list(first), list(second)


def is_romanised(first: Sequence[str], second: Sequence[str]) -> bool:
    """Whether one set of texts is mostly in Latin letters, and the other mostly in Devanagari or Newa."""

    def latin_lead(texts: Sequence[str]) -> int:
        joined = "".join(texts)
        return sum(map(len, _LATIN.findall(joined))) - sum(map(len, _INDIC.findall(joined)))

    return latin_lead(first) * latin_lead(second) < 0


@lru_cache(maxsize=1 << 16)
def _to_newa(word: str) -> str:
    return _converter("devanagari", "newa")(unicodedata.normalize("NFD", word).translate(_NEAREST_VOWELS))


@lru_cache(maxsize=1 << 16)
def _from_newa(word: str) -> str:
    return unicodedata.normalize("NFC", _converter("newa", "devanagari")(word.translate(_NEAREST_SIGNS)))


@lru_cache(maxsize=1 << 16)
def _to_iso(word: str) -> str:
    word = word.replace("र्\u200d", "ऱ्")  # Both are the eyelash ra.
    word = unicodedata.normalize("NFC", _JOINERS.sub("", word)).replace("ॲ", "ऍ")
    latin = _converter("devanagari", "iso")(_READ_AS_ONE.sub(":", word).replace("ऱ्", "र्\u0306"))
    return unicodedata.normalize("NFC", latin)


@cache
def _converter(source: str, target: str) -> Callable[[str], str]:
    from indic_transliteration import sanscript  # It reads a hundred tables, so it waits until it is needed.

    murmured = _MURMURED if "newa" in (source, target) else {}
    signs = _NEWA_SIGNS if "newa" in (source, target) else _ISO_SIGNS

    def completed(name: str) -> sanscript.Scheme:
        groups = dict(sanscript.SCHEMES[name])
        for group, added in (("consonants", murmured), ("symbols", signs)):
            groups[group] = groups[group] | {
                key: key if name == "devanagari" else added[key] for key in added
            }
        # The library would guess `is_roman` from its own path, and be wrong in /home/roman.
        return sanscript.Scheme(groups, is_roman=name == "iso", name=name)

    scheme_map = sanscript.SchemeMap(completed(source), completed(target))
    return partial(sanscript.transliterate, scheme_map=scheme_map)
