"""Loading a language model for a search."""

import os

import pytest

from newaconf import UserError
from newaconf.lm.arpa_writer import write_arpa
from newaconf.lm.estimate import estimate
from newaconf.lm.models import load_language_model

UNITS = 2787  # As its ARPA file counts them.


@pytest.fixture
def binary(shared):
    return (shared / "data/ngram/order3.binary").read_bytes()


@pytest.mark.parametrize("name", ["मेरो lm.bin", os.fsdecode(b"caf\xe9.bin")], ids=["Devanagari", "Latin-1"])
def test_any_name_will_do(binary, tmp_path, name):
    (tmp_path / name).write_bytes(binary)
    assert len(load_language_model(tmp_path / name).unigrams) == UNITS


def test_a_word_that_ends_like_the_first_hides_no_other(binary, tmp_path):
    (tmp_path / "lm.bin").write_bytes(binary[:-1] + b"<unk>\0")
    assert len(load_language_model(tmp_path / "lm.bin").unigrams) == UNITS


@pytest.mark.parametrize(("kept", "message"), [(-1, "cut short"), (-200, "cut short"), (5000, "cannot read")])
def test_a_file_cut_short_is_refused(binary, tmp_path, kept, message):
    (tmp_path / "lm.bin").write_bytes(binary[:kept])
    with pytest.raises(UserError, match=message):
        load_language_model(tmp_path / "lm.bin")


def test_words_are_respelt_for_a_tokenizer_without_the_eyelash_ra(tmp_path):
    write_arpa(estimate(["गऱ्यो पऱ्यो पर्यो"], 2), tmp_path / "lm.arpa")
    units = [set(load_language_model(tmp_path / "lm.arpa", pieces).unigrams) for pieces in ("र", "रऱ")]
    assert ["गर्यो" in each for each in units] == [True, False]
    assert len(units[0]) == len(units[1])
