"""The three forms in which text is trained on and scored."""

import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import regex

VISARGA = "\u0903"
# Searching for a word and comparing two both cost the square of its length.
MAX_WORD_CHARACTERS = 1000

# Format characters (ZWJ, ZWNJ, a stray BOM), controls other than white space, and Vedic accents.
_UNSPOKEN = regex.compile(
    r"[\p{Cf}[\p{Cc}--\s]\u0951\u0952\ua8e0-\ua8f1[\p{Block=Vedic_Extensions}&&\p{M}]]", regex.V1
)
_COLON_FOR_VISARGA = regex.compile(rf"(?<=[\p{{Devanagari}}&&[\p{{L}}\p{{M}}]--{VISARGA}]):", regex.V1)
_PUNCTUATION = regex.compile(r"\p{P}")
# SentencePiece reserves these for the word boundary and the unknown piece, so neither could be decoded.
_RESERVED = regex.compile(r"[\u2581\u2585]")
_FOREIGN = regex.compile(r"[\p{N}[^\p{Devanagari}\p{P}\s]]", regex.V1)


@dataclass(frozen=True)
class TextConfig:
    """How transcripts become training targets."""

    keep_punctuation: bool = False


def raw(text: str) -> str:
    """NFC with single spaces: the form that the paper scores."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def punctuation_insensitive(text: str) -> str:
    """Kriti's form: case folded, with a space for each punctuation mark."""
    return " ".join(_PUNCTUATION.sub(" ", raw(text).casefold()).split())


def normalise(text: str, *, keep_punctuation: bool = False) -> str:
    """The form of training targets: what can be heard, in one spelling."""
    # Joiners go first: one may hide a colon from its letter, or keep a nukta from composing.
    text = raw(_UNSPOKEN.sub("", _RESERVED.sub(" ", text)))
    text = _COLON_FOR_VISARGA.sub(VISARGA, text)
    return raw(text if keep_punctuation else _PUNCTUATION.sub(" ", text))


def has_punctuation(text: str) -> bool:
    return _PUNCTUATION.search(text) is not None


def foreign_characters(texts: Iterable[str]) -> Counter[str]:
    """Count the digits, symbols and letters of other scripts in normalised texts."""
    return Counter(character for text in texts for character in _FOREIGN.findall(text))
