"""Prefix trees of words, as arrays, and the arcs by which a tokenizer's symbols walk them."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

# At the root no unit is pending, and off the tree the pending unit is none of its words.
ROOT, OFF_TREE = 0, 1
_NO_CHARACTER, _CODE_POINTS = -1, 1 << 21


class PrefixTree(NamedTuple):
    """A node for each prefix, after `ROOT` and `OFF_TREE`. It comes later than its parent."""

    parents: NDArray[np.int64]  # [nodes]
    characters: NDArray[np.int32]  # [nodes]: the code point that leads there from the parent

    @classmethod
    def of_prefixes(cls, prefixes: Sequence[str], nodes: Mapping[str, int]) -> Self:
        """The tree of `prefixes` that have their `nodes` already, in this order."""
        parents = [ROOT, ROOT, *(nodes[prefix[:-1]] for prefix in prefixes)]
        characters = [_NO_CHARACTER, _NO_CHARACTER, *(ord(prefix[-1]) for prefix in prefixes)]
        return cls(np.array(parents), np.array(characters, np.int32))

    @classmethod
    def of_words(cls, words: Sequence[str]) -> tuple[Self, NDArray[np.int64]]:
        """The tree, grown one character deeper at a time, and the node at which each word ends."""
        text = np.frombuffer("".join(words).encode("utf-32-le"), "<i4")
        lengths = np.fromiter(map(len, words), np.int64, len(words))
        starts, nodes, growing = lengths.cumsum() - lengths, np.full(len(words), ROOT), np.arange(len(words))
        levels = [np.zeros(OFF_TREE + 1, np.int64)]
        for depth in range(lengths.max(initial=0)):
            growing = growing[lengths[growing] > depth]
            edges = nodes[growing] * _CODE_POINTS + text[starts[growing] + depth]
            edges, found = np.unique(edges, return_inverse=True)
            nodes[growing] = sum(map(len, levels)) + found
            levels.append(edges)
        parents, characters = np.divmod(np.concatenate(levels), _CODE_POINTS)
        characters[[ROOT, OFF_TREE]] = _NO_CHARACTER
        return cls(parents, characters.astype(np.int32)), nodes

    def totals(self, nodes: NDArray[np.int64], weights: NDArray[np.float64]) -> NDArray[np.float64]:
        """For each node but the root, the sum of the `weights` of those `nodes` that are at or below it."""
        totals = np.zeros(len(self.parents))
        while len(nodes):
            np.add.at(totals, nodes, weights)
            nodes = self.parents[nodes]
            nodes, weights = nodes[nodes != ROOT], weights[nodes != ROOT]
        return totals

    def arcs(self, letters: Sequence[str]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Every way for a symbol to lead from one node to another, so that a word may be cut in any way.

        Returns the sorted keys, node * symbols + symbol, and their targets. Each symbol adds its `letters`.
        """

        @cache
        def paths(text: str) -> tuple[NDArray[np.int64], NDArray[np.int32], NDArray[np.int64]]:
            """The first node of each path that spells `text`, that node's character, and the last node."""
            if not text:
                return np.arange(len(self.parents)), self.characters, np.arange(len(self.parents))
            sources, characters, targets = paths(text[1:])
            matches = np.flatnonzero(characters == ord(text[0]))
            sources = self.parents[sources[matches]]
            return sources, self.characters[sources], targets[matches]

        stays = (np.array([ROOT]),) * 3
        by_symbol = [paths(text) if text else stays for text in letters]
        keys = np.concatenate([each[0] * len(letters) + symbol for symbol, each in enumerate(by_symbol)])
        targets = np.concatenate([each[-1] for each in by_symbol])
        paths.cache_clear()  # It refers to itself, so it would outlive this call.
        sorting = keys.argsort()
        return keys[sorting], targets[sorting]
