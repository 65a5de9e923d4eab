"""Small texts and n-gram models for tests."""

import math

import kenlm
import numpy as np
import pytest

FOUR_SENTENCES = ["जि छें वने", "छ छें वा", "जि नये", "व छें वन"]

# The suffix "b c" of "a b c" is missing, as SRILM's pruning may leave it.
SMALL_ARPA = """\\data\\
ngram 1=6
ngram 2=3
ngram 3=2

\\1-grams:
-0.5\ta\t-0.25
-1\t</s>
-99\t<s>\t-0.5
-0.75\tb\t-0.125
-2\t<unk>
-1.5\tc\t-0.375

\\2-grams:
-0.25\t<s> a\t-0.0625
-0.375\ta b\t-0.75
-0.125\tc a

\\3-grams:
-0.0625\t<s> a b
-0.03125\ta b c

\\end\\
"""


def random_sentences(count, words, seed):
    """From none to eight words each, some far commoner than others."""
    random = np.random.default_rng(seed)
    return [[f"w{rank % words}" for rank in random.zipf(1.4, random.integers(9))] for _ in range(count)]


def entries(ngrams):
    """Each n-gram's log-probability and back-off, by its text."""
    return {
        " ".join(ngrams.vocabulary[unit] for unit in ids): (float(log_prob), float(backoff))
        for level in ngrams.orders
        for ids, log_prob, backoff in zip(level.ids, level.log_probs, level.backoffs, strict=True)
    }


def assert_scores_as_kenlm(model, path, sentences):
    oracle = kenlm.Model(str(path))
    for sentence in sentences:
        expected = [score * math.log(10) for score, _, _ in oracle.full_scores(" ".join(sentence))]
        state, scores = model.start, []
        for unit in (*sentence, "</s>"):
            score, state = model.score(state, unit)
            scores.append(score)
        assert scores == pytest.approx(expected, abs=1e-5)


def assert_same_model(actual, expected, tolerance):
    actual, expected = entries(actual), entries(expected)
    assert actual.keys() == expected.keys()
    np.testing.assert_allclose([actual[key] for key in expected], list(expected.values()), 0, tolerance)
