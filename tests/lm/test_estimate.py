import math

import kenlm
import pytest

from newaconf.lm import measure_perplexity, read_arpa
from newaconf.lm.arpa_writer import write_arpa
from newaconf.lm.estimate import estimate
from newaconf.utils.errors import UserError
from tests.lm.models import FOUR_SENTENCES, assert_same_model, entries, random_sentences


@pytest.mark.parametrize(("name", "order", "prune"), [("order3", 3, ()), ("order5-pruned", 5, (0, 0, 1))])
def test_equals_lmplz(shared, name, order, prune):
    folder = shared / "data/ngram"
    sentences = [line.split() for line in (folder / "corpus.txt").read_text("utf-8").splitlines()]
    assert_same_model(estimate(sentences, order, prune), read_arpa(folder / f"{name}.arpa"), 1e-6)


def test_unigrams_worked_by_hand():
    # Counts of 3, 1 and 1 give up 1.5, 0.5 and 0.5, and four units share that half of the total.
    expected = {"a": 1.5 / 5 + 1 / 8, "b": 0.5 / 5 + 1 / 8, "</s>": 0.5 / 5 + 1 / 8, "<unk>": 1 / 8, "<s>": 1}
    model = entries(estimate(["a a b a"], 1))
    assert {unit: 10**log_prob for unit, (log_prob, _) in model.items()} == pytest.approx(expected)


@pytest.mark.parametrize("prune", [(), (0, 1), (1, 2)])
@pytest.mark.parametrize("order", [2, 3, 5])
@pytest.mark.parametrize(
    "sentences",
    [[["a"]], [text.split() for text in FOUR_SENTENCES], random_sentences(300, 60, seed=0)],
    ids=["one word", "four sentences", "random"],
)
def test_kenlm_finds_that_probabilities_sum_to_one(tmp_path, sentences, order, prune):
    ngrams = estimate(sentences, order, prune)
    write_arpa(ngrams, tmp_path / "lm.arpa")
    oracle = kenlm.Model(str(tmp_path / "lm.arpa"))
    predicted = [unit for unit in ngrams.vocabulary if unit != "<s>"]
    for history in (sentence[:length] for sentence in sentences[:8] for length in range(5)):
        scores = [list(oracle.full_scores(" ".join([*history, unit]), eos=False))[-1] for unit in predicted]
        assert math.fsum(10**log_prob for log_prob, _, _ in scores) == pytest.approx(1, abs=1e-5)


def test_pruned_words_leave_the_vocabulary():
    model = estimate(["x a b", "a b"], 2, [1])
    assert list(entries(model)) == ["<unk>", "<s>", "</s>", "a", "b", "a b", "b </s>"]


def test_special_units_in_the_text_are_skipped():
    assert_same_model(estimate([["<s>", "a", "<unk>", "b", "</s>"]], 3), estimate(["a b"], 3), 0)


@pytest.mark.parametrize(
    ("sentences", "prune", "message"),
    [
        ([], (), "no text"),
        (["a"], (1, 0), "never fall"),
        (["a"], (-1,), "never fall"),
        (["a"], (0,) * 3, "fewer"),
    ],
)
def test_refusals(sentences, prune, message):
    with pytest.raises(UserError, match=message):
        estimate(sentences, 2, prune)


@pytest.mark.parametrize(("order", "prune"), [(2, ()), (4, ()), (5, (1, 1, 2))])
def test_perplexity_equals_kenlms(tmp_path, order, prune):
    ngrams, dev = estimate(random_sentences(400, 80, seed=0), order, prune), random_sentences(30, 200, seed=1)
    write_arpa(ngrams, tmp_path / "lm.arpa")
    oracle = kenlm.Model(str(tmp_path / "lm.arpa"))
    scores = [each for sentence in dev for each in oracle.full_scores(" ".join(sentence))]
    known = [score for score, _, is_oov in scores if not is_oov]

    fit = measure_perplexity(ngrams, dev)
    assert fit.perplexity == pytest.approx(10 ** -(sum(each[0] for each in scores) / len(scores)), rel=1e-5)
    assert fit.perplexity_without_oov == pytest.approx(10 ** -(sum(known) / len(known)), rel=1e-5)
    assert fit.units == sum(map(len, dev))
    assert fit.oov_units == len(scores) - len(known) > 0
