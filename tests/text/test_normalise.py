import random
import unicodedata

import pytest

from newaconf.text.normalise import foreign_characters, normalise, punctuation_insensitive, raw


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("नेपाल  \t भाषा\u00a0\n", "नेपाल भाषा"),
        ("\u0958", "क\u093c"),
        ("न\u093c", "\u0929"),
        ("न\u200d\u093c", "\u0929"),
        ("छन्\u200cकि", "छन्कि"),
        ("गर्\u200dयो", "गर्यो"),
        ("छेँय्\u200c वन", "छेँय् वन"),
        ("अ\u0951ग्नि\u0952म्", "अग्निम्"),
        ("जित: मा:गु", "जितः माःगु"),
        ("जित\u200c:", "जितः"),
        ("जितः:", "जितः"),
        ("जित :", "जित"),
        ("१२:३० a:b", "१२ ३० a b"),
        ("वन।वल, “छु?”॥", "वन वल छु"),
        ("\ufeffOSCAR २०२०", "OSCAR २०२०"),
        ("कँ कं कः क् कृ ॐ ऽ", "कँ कं कः क् कृ ॐ ऽ"),
    ],
)
def test_targets(source, target):
    assert normalise(source) == target


def test_punctuation_is_kept_by_option_and_a_colon_is_still_visarga():
    assert normalise("जित: छु\u200c, धाल।", keep_punctuation=True) == "जितः छु, धाल।"


def test_scoring_forms_keep_joiners():
    assert raw(" छन्\u200cकि।  OK ") == "छन्\u200cकि। OK"
    assert punctuation_insensitive("छन्\u200cकि।जित: OK +१") == "छन्\u200cकि जित ok +१"


@pytest.mark.parametrize("keep", [False, True])
def test_normalising_is_idempotent_and_loses_no_devanagari(keep):
    chance = random.Random(0)
    signs = "कनरािुँं्\u093c"
    for _ in range(2000):
        text = "".join(chance.choices(signs + "ः :।,\u200c\u200d\u0951a१▁", k=12))
        once = normalise(text, keep_punctuation=keep)
        assert normalise(once, keep_punctuation=keep) == once
        decomposed = unicodedata.normalize("NFD", once)
        assert [decomposed.count(sign) for sign in signs] == [text.count(sign) for sign in signs]


def test_digits_and_other_scripts_are_counted():
    assert foreign_characters(["कः १२ aa।", "ॐ छेँय् १"]) == {"१": 2, "२": 1, "a": 2}
