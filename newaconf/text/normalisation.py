"""The three forms in which text is trained on and scored: raw, punctuation-insensitive and normalised."""

import unicodedata
from collections import Counter
from collections.abc import Container, Iterable
from functools import lru_cache
from typing import Literal

import regex

from newaconf.text.scripts import in_script_of
from newaconf.utils.settings import section

VISARGA = "\u0903"
APOSTROPHE = "\u02bc"  # Unicode counts this one as a letter, unlike the two that keyboards give.
EYELASH_RA = "\u0931"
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
_FOREIGN = regex.compile(rf"[\p{{N}}[^\p{{Devanagari}}\p{{P}}\s{APOSTROPHE}]]", regex.V1)

# Bracketed text that is longer than this, or has IPA letters, is a phonetician's record of speech, not a tag.
_TAG_TEXT = r"[^\[\]<>{}ŋ\u0250-\u02ff]{1,50}"
_TAG = regex.compile(rf"\[{_TAG_TEXT}\]|\{{{_TAG_TEXT}\}}|<(?!\s){_TAG_TEXT}(?<!\s)>|%[A-Za-z_]+%")
_JOINED_RA = regex.compile(r"र(?:\u094d+\u200d+|\u200d+\u094d+)(?=[क-ह])")
_DOUBLED_MARK = regex.compile(r"([\p{Devanagari}&&\p{M}])\1+", regex.V1)
_NASAL_BEFORE_ITS_VOWEL = regex.compile(r"(?<=[क-ह]\u093c?)([\u0901\u0902])([\u093e-\u094c])(?!\p{M})")
# Each sequence looks like the one character that it stands for.
_SPLIT_SIGNS = {"ाे": "ो", "ाै": "ौ", "ाॅ": "ॉ", "ाॆ": "ॊ", "ेा": "ो", "ैा": "ौ"}
_SPLIT_LETTERS = {
    **{"अा": "आ", "अो": "ओ", "अौ": "औ", "अॉ": "ऑ", "अॊ": "ऒ", "अॅ": "ॲ", "अॆ": "ऄ"},
    **{"आे": "ओ", "आै": "औ", "आॅ": "ऑ", "आॆ": "ऒ", "एे": "ऐ", "एॅ": "ऍ", "एॆ": "ऎ"},
    **{"उु": "ऊ", "ऋृ": "ॠ", "र्इ": "ई"},
}
_ANY_SPLIT = regex.compile("|".join(_SPLIT_SIGNS | _SPLIT_LETTERS))

_KEYBOARD_APOSTROPHES = "'’"
_LETTER = r"[\p{L}\p{M}]"
_INSIDE_A_WORD = regex.compile(rf"(?<={_LETTER})['’](?={_LETTER})")
_AFTER_A_WORD = regex.compile(rf"(?<=\S)['’](?!{_LETTER})")
_BEFORE_A_QUOTATION = regex.compile(r"(?=‘|(?<![\w'’])'\w)")
# In Latin text, a straight mark that begins a word and is never closed is an elision: 'cause I don't.
_OPENING = regex.compile(r"‘|'(?!\p{Latin})")
_LAST_IN_ITS_WORD = regex.compile(r"(?<=\w)['’](?=\w)(?![^\s'’]*+['’])")


@section
class TextConfig:
    """How transcripts become training targets.

    `normalisation` is the version of the rules, and a model keeps the one that it was trained with.
    Version 1 has no rules for tags, apostrophes, typed dandas or two spellings of one sign.
    Versions 1 and 2 leave Newa as it is, and version 3 turns it into Devanagari.
    """

    keep_punctuation: bool = False
    normalisation: Literal[1, 2, 3] = 3

    def normalise(self, text: str, pieces: Container[str] = ()) -> str:
        """Return the training target, with the script and the apostrophe of the tokenizer's `pieces`."""
        if self.normalisation > 2:
            text = in_script_of(pieces, text)
        unifies_spellings = self.normalisation > 1
        if unifies_spellings:
            text = _JOINED_RA.sub(f"{EYELASH_RA}\u094d", without_tags(text))
        # Joiners go first: one may hide a colon from its letter, or keep a nukta from composing.
        text = raw(_UNSPOKEN.sub("", _RESERVED.sub(" ", text)))
        text = _COLON_FOR_VISARGA.sub(VISARGA, text)
        if unifies_spellings:
            text = _mark_apostrophes(_unify_signs(text).replace("||", "॥").replace("|", "।"))
        text = raw(text if self.keep_punctuation else _PUNCTUATION.sub(" ", text))
        return text.replace(APOSTROPHE, _apostrophe_of(pieces)) if unifies_spellings else text


# These are built once, since checking the settings would take longer than normalising a sentence.
_DEFAULT_CONFIG, _KEEPING_PUNCTUATION = TextConfig(), TextConfig(keep_punctuation=True)
# What a model from another toolkit records. It stays, so that converting one again gives the same files.
IMPORTED_TEXT = TextConfig(normalisation=2)


def raw(text: str) -> str:
    """Return the text in NFC with single spaces, which is the form that the paper scores."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def punctuation_insensitive(text: str) -> str:
    """Return Kriti's form: case folded, with a space for each punctuation mark.

    `APOSTROPHE` counts as one, or a model that rightly wrote it for a keyboard's would be marked wrong.
    """
    return " ".join(_PUNCTUATION.sub(" ", raw(text).casefold().replace(APOSTROPHE, " ")).split())


@lru_cache(maxsize=1 << 16)  # Words recur, and a sentence is looked at in several steps of a command.
def normalise(text: str, *, keep_punctuation: bool = False) -> str:
    """Return the form of training targets: only what is spoken, with one spelling for each sound."""
    return (_KEEPING_PUNCTUATION if keep_punctuation else _DEFAULT_CONFIG).normalise(text)


def without_tags(text: str) -> str:
    """Remove a transcriber's notes, such as [noise], since they are not spoken."""
    return _TAG.sub(" ", text)


def respell_for_pieces(text: str, pieces: Container[str]) -> str:
    """Replace the eyelash ra and `APOSTROPHE` in normalised text, if a tokenizer's `pieces` lack them."""
    if "र" in pieces and EYELASH_RA not in pieces:
        text = text.replace(EYELASH_RA, "र")
    return text.replace(APOSTROPHE, _apostrophe_of(pieces))


def has_punctuation(text: str) -> bool:
    return _PUNCTUATION.search(text) is not None


def foreign_characters(texts: Iterable[str]) -> Counter[str]:
    """Count the digits, symbols and letters of other scripts in normalised texts."""
    return Counter(character for text in texts for character in _FOREIGN.findall(text))


def _apostrophe_of(pieces: Container[str]) -> str:
    return next((each for each in APOSTROPHE + _KEYBOARD_APOSTROPHES if each in pieces), APOSTROPHE)


def _unify_signs(text: str) -> str:
    """Mend vowels that were typed in two parts, signs typed twice, and nasal signs typed too early."""
    for table in (_SPLIT_SIGNS, _SPLIT_LETTERS):
        text = _DOUBLED_MARK.sub(lambda doubled: doubled[1], text)
        if not _ANY_SPLIT.search(text):
            break
        for split, whole in table.items():
            text = text.replace(split, whole)
    return _NASAL_BEFORE_ITS_VOWEL.sub(lambda signs: signs[2] + signs[1], text)


def _mark_apostrophes(text: str) -> str:
    """Make apostrophes inside words letters, except one that closes a quotation, as in ‘नेपाल’मा."""
    if not _INSIDE_A_WORD.search(text):
        return text
    marked = []
    for part in _BEFORE_A_QUOTATION.split(text):
        is_unclosed = _OPENING.match(part) and not _AFTER_A_WORD.search(part)
        closing = _LAST_IN_ITS_WORD.search(part) if is_unclosed else None
        cut = closing.end() if closing else 0  # At the end of a piece, the mark is no longer inside a word.
        marked += [_INSIDE_A_WORD.sub(APOSTROPHE, each) for each in (part[:cut], part[cut:])]
    return "".join(marked)
