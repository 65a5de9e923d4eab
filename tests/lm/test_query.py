"""Loading a language model for a search, and its scores."""

import itertools
import os

import pytest
import torch

from newaconf import UserError
from newaconf.lm import END_ID, NGrams
from newaconf.lm.arpa_writer import write_arpa
from newaconf.lm.estimate import estimate
from newaconf.lm.ngrams import Order
from newaconf.lm.query import TableModel, load_language_model
from tests.lm.models import SMALL_ARPA, assert_scores_as_kenlm, random_sentences

UNITS = 2787  # Of order3.binary, as its ARPA file counts them.


@pytest.mark.parametrize("prune", [(), (1,), (0, 0, 1)])
@pytest.mark.parametrize("order", [1, 2, 3, 4, 5])
def test_scores_equal_kenlms(tmp_path, order, prune):
    learnt = random_sentences(400, 40, seed=order)
    ngrams = estimate(learnt, order, prune[:order])
    # KenLM needs a section of bigrams, even if it is empty.
    padding = estimate([[]], 2, [1]).orders[1:] if order == 1 else []
    write_arpa(NGrams(ngrams.vocabulary, [*ngrams.orders, *padding]), tmp_path / "lm.arpa")
    assert_scores_as_kenlm(
        TableModel(ngrams), tmp_path / "lm.arpa", learnt[:20] + random_sentences(40, 60, seed=9)
    )


def test_lines_in_any_order_score_as_kenlm_and_so_do_sentence_ends(tmp_path):
    path, learnt = tmp_path / "lm.arpa", random_sentences(300, 40, seed=0)
    ngrams = estimate(learnt, 4, (0, 0, 1))
    orders = [Order(each.ids[::-1], each.log_probs[::-1], each.backoffs[::-1]) for each in ngrams.orders]
    write_arpa(NGrams(ngrams.vocabulary, orders), path)
    model = load_language_model(path)
    assert_scores_as_kenlm(model, path, learnt[:10] + random_sentences(10, 60, seed=9))
    looked_up, _ = model.tables.look_up(torch.arange(len(model.sentence_ends)), torch.tensor(END_ID))
    torch.testing.assert_close(model.sentence_ends, looked_up)


def test_orders_with_no_ngrams(tmp_path):
    ngrams = estimate(["a", "b"], 5)
    write_arpa(ngrams, tmp_path / "lm.arpa")
    assert_scores_as_kenlm(TableModel(ngrams), tmp_path / "lm.arpa", ["", "a", "abzab"])


def test_an_ngram_whose_suffix_is_missing(tmp_path):
    path = tmp_path / "lm.arpa"
    # KenLM fills the gap in from the spare room in its table of bigrams, which these two enlarge.
    path.write_text(SMALL_ARPA.replace("2=3", "2=5").replace("\tc a\n", "\tc a\n-1\tb b\n-1\tc c\n"))
    assert_scores_as_kenlm(load_language_model(path), path, list(itertools.product("abcz", repeat=4)))


@pytest.mark.parametrize(
    ("ngram", "message"), [("<s> a b", "listed twice"), ("b a c", "begins with a 2-gram")]
)
def test_an_inconsistent_model_is_refused(tmp_path, ngram, message):
    (tmp_path / "lm.arpa").write_text(SMALL_ARPA.replace("a b c", ngram))
    with pytest.raises(UserError, match=message):
        load_language_model(tmp_path / "lm.arpa")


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
