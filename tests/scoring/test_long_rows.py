import random

import jiwer
import pytest

from newaconf.scoring import alignment
from newaconf.scoring.kinds import compare


def misheard(words, seed, error_share):
    chance = random.Random(seed)
    said = ["".join(chance.choices("कखगघचछ", k=3)) for _ in range(words)]
    errors = ([[], [f"{word}ा"], [word, "र"], [word[:1], word[1:]]] for word in said)
    kept = (
        chance.choice(each) if chance.random() < error_share else [word]
        for word, each in zip(said, errors, strict=True)
    )
    return said, [word for part in kept for word in part]


@pytest.mark.parametrize("error_share", [0.2, 1])
def test_a_long_row_is_aligned_in_stretches_with_as_few_edits_as_jiwer_counts(monkeypatch, error_share):
    cells, whole = [], alignment._align_whole
    monkeypatch.setattr(
        alignment, "_align_whole", lambda *both: cells.append(len(both[0]) * len(both[1])) or whole(*both)
    )
    said, heard = (" ".join(words) for words in misheard(600, 0, error_share))
    segments, counted = compare(said, heard, ()), jiwer.process_words(said, heard)
    assert (
        sum(each.errors for each in segments)
        == counted.substitutions + counted.deletions + counted.insertions
    )
    assert " ".join(each.said for each in segments if each.said) == said
    assert " ".join(each.heard for each in segments if each.heard) == heard
    assert max(cells) <= 100 * 100
