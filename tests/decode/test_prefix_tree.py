import itertools
import random

import numpy as np

from newaconf.decode.prefix_tree import ROOT, PrefixTree


def test_nodes_totals_and_arcs_agree_with_strings():
    chance, alphabet = random.Random(0), "aक\0𑐀"
    words = list({"".join(chance.choices(alphabet, k=chance.randint(1, 6))): 0 for _ in range(200)})
    letters = [
        "",
        "z",
        "a",
        *("".join(each) for n in (1, 2, 3) for each in itertools.product(alphabet, repeat=n)),
    ]
    tree, ends = PrefixTree.of_words(words)
    texts = ["", None]
    for parent, character in zip(tree.parents[2:], tree.characters[2:], strict=True):
        texts.append(texts[parent] + chr(character))
    assert [texts[end] for end in ends] == words
    assert sorted(texts[2:]) == sorted({word[: stop + 1] for word in words for stop in range(len(word))})

    counts = [sum(word.startswith(text) for word in words) for text in texts[2:]]
    assert tree.totals(ends, np.ones(len(words)))[2:].tolist() == counts

    nodes = {text: node for node, text in enumerate(texts) if text is not None}
    expected = [
        (node * len(letters) + symbol, nodes[text + added])
        for text, node in nodes.items()
        for symbol, added in enumerate(letters)
        if text + added in nodes and (added or node == ROOT)
    ]
    assert list(zip(*tree.arcs(letters), strict=True)) == expected
