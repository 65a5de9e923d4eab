import random

import numpy as np

from newaconf.lm.word_index import MISSING, WordIndex


def test_it_finds_what_a_dict_does_among_words_that_differ_little():
    chance = random.Random(0)
    words = list(
        {bytes(chance.choices(b"\0\x80a", [1, 1, 20], k=chance.randint(1, 40))): 0 for _ in range(40_000)}
    )
    ids = {word: index for index, word in enumerate(words[: len(words) // 2])}
    lengths = np.array([len(word) for word in words])
    found = WordIndex(list(ids)).find(b"".join(words), lengths.cumsum() - lengths, lengths)
    assert found.tolist() == [ids.get(word, MISSING) for word in words]
