"""`Fusion` as tensors: an automaton that takes a whole batch of texts one symbol further."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from newaconf.decode.base import SearchSettings
from newaconf.decode.fusion import Lexicon
from newaconf.decode.prefix_tree import OFF_TREE, ROOT, PrefixTree
from newaconf.decode.word_list import WordList
from newaconf.lm import END_ID, SPECIAL_UNITS, UNKNOWN_ID, Arrays, cached_arrays
from newaconf.lm.query import NGramTables, TableModel
from newaconf.text import UNKNOWN

# A text is known by a polynomial hash of its characters, which wraps around at 64 bits. A space is 0.
HASH_BASE = 0x5851F42D4C957F2D


class Texts(NamedTuple):
    """Texts so far, as tensors of one shape."""

    hash: Tensor
    state: Tensor  # of the language model, after the finished units
    node: Tensor  # of the pending unit, in the prefix tree
    spelling_state: Tensor
    spelling: Tensor  # the log-probability of the pending unit's characters
    look_ahead: Tensor  # what the pending unit has been given in advance
    list_state: Tensor  # of the word list

    def take(self, index: Tensor) -> "Texts":
        return Texts._make(each[index] for each in self)

    def packed(self) -> Tensor:
        """The texts as one tensor [fields, ...], for one operation to move. The floats share a field."""
        floats = torch.stack((self.spelling, self.look_ahead), dim=-1).view(torch.int64)[..., 0]
        return torch.stack(torch.broadcast_tensors(*self[:4], floats, self.list_state))

    @staticmethod
    def unpacked(packed: Tensor) -> "Texts":
        *integers, floats, list_state = packed.unbind()
        return Texts._make([*integers, *floats[..., None].view(torch.float32).unbind(-1), list_state])


class Symbols(NamedTuple):
    """Some symbols, with what `FusionTables` has for each."""

    ids: Tensor
    closes: Tensor
    continues: Tensor  # Whether it does not close.
    hash_factors: Tensor
    hash_terms: Tensor


class FusionTables(NamedTuple):
    """The language model, prefix tree, spelling model and word list. numba can read it too, as arrays."""

    lm: NGramTables
    sentence_ends: Tensor  # [LM states]: the log-probability of ending there
    symbols: int  # Their number. The last two are the blank and the end.
    closes: Tensor  # [symbols]: see Lexicon
    hash_factors: Tensor  # [symbols]: a symbol multiplies a text's hash by this,
    hash_terms: Tensor  # [symbols]: and then adds this
    arc_keys: Tensor  # [arcs], sorted: node * symbols + symbol
    arc_targets: Tensor  # [arcs]: the node to which each arc of the tree leads
    node_units: Tensor  # [nodes]: the unit that ends there, or <unk>
    node_masses: Tensor  # [nodes]: see Lexicon.prefixes
    unknown: float  # The unigram of <unk>.
    uniform: float  # See SpellingModel.
    spelling_start: int
    spelling_next: Tensor  # [spelling states, symbols]: the next state
    spelling_steps: Tensor  # [spelling states, symbols]: the log-probability of the symbol's characters
    spelling_ends: Tensor  # [spelling states]: the log-probability of ending the word
    begins_word: Tensor  # [spelling states, symbols]
    ends_word: Tensor  # [symbols]: see Lexicon
    word_list: NGramTables  # See _list_tables.
    has_list: bool = False

    def to(self, device: torch.device | str) -> Self:
        return _map_tensors(self, lambda table: table.to(device))

    def numpy(self) -> Self:
        return _map_tensors(self, Tensor.numpy)

    def start(self, *shape: int) -> Texts:
        """Empty texts."""
        values = (0, self.lm.start, ROOT, self.spelling_start, 0.0, 0.0, ROOT)
        return Texts._make(torch.full(shape, value, device=self.closes.device) for value in values)

    def advance(self, texts: Texts, symbols: Tensor, settings: SearchSettings) -> tuple[Texts, Tensor]:
        """Each text after each symbol, and what that adds to its score. The shapes broadcast."""
        texts, gain = self.spell(texts, self.describe(symbols), settings)
        return texts, gain + self.end_gain(texts, symbols, settings)

    def describe(self, ids: Tensor) -> Symbols:
        closes = self.closes[ids]
        return Symbols(ids, closes, ~closes, self.hash_factors[ids], self.hash_terms[ids])

    def end_gain(self, texts: Texts, symbols: Tensor, settings: SearchSettings) -> Tensor:
        """The score for ending the sentence, for those of `texts` whose last symbol was the end."""
        return settings.lm_weight * (symbols == self.symbols - 1) * self.sentence_ends[texts.state]

    def spell(self, texts: Texts, symbols: Symbols, settings: SearchSettings) -> tuple[Texts, Tensor]:
        """`advance`, less `end_gain`. On a GPU each operation is a launch, so many of these do two things."""
        # What finishing the pending unit would give does not depend on the symbol, so it is looked up once.
        unit, unseen_cost = self.node_units[texts.node], settings.unseen_cost
        log_prob, finished_state = self.lm.look_up(texts.state, unit)
        spelt = texts.spelling + self.spelling_ends[texts.spelling_state] - self.uniform
        log_prob = log_prob.addcmul(unit == UNKNOWN_ID, spelt, value=unseen_cost)
        finishes = symbols.closes.logical_and(texts.node)  # ROOT is 0.
        state = torch.where(finishes, finished_state, texts.state)
        hashed = texts.hash.addcmul(finishes, texts.hash, value=HASH_BASE - 1)
        hashed = symbols.hash_terms.addcmul(hashed, symbols.hash_factors)

        arc = symbols.ids.addcmul(symbols.continues, texts.node, value=self.symbols)
        found = torch.searchsorted(self.arc_keys[:-1], arc.contiguous())
        node = self.arc_targets[found].masked_fill_(self.arc_keys[found] != arc, OFF_TREE)
        step = texts.spelling_state, symbols.ids
        spelling = self.spelling_steps[step].addcmul(symbols.continues, texts.spelling)
        unspelt = self.unknown - unseen_cost * self.uniform
        look_ahead = self.node_masses[node].maximum(torch.add(unspelt, spelling, alpha=unseen_cost))
        if unspelt > 0:  # The root has no look-ahead. Otherwise its mass, which is 0, sees to that.
            look_ahead = look_ahead * (node != ROOT)
        gain = settings.lm_weight * (look_ahead - texts.look_ahead).addcmul(finishes, log_prob)
        gain = gain.add(self.begins_word[step], alpha=settings.word_bonus)

        list_state = texts.list_state
        if self.has_list:
            ends_word = self.ends_word[symbols.ids]
            ending_gain, ended = self.word_list.look_up(list_state, torch.full_like(list_state, self.symbols))
            letters_gain, list_state = self.word_list.look_up(ended.where(ends_word, list_state), symbols.ids)
            gain = gain.addcmul(ends_word, ending_gain) + letters_gain
        return Texts(hashed, state, node, self.spelling_next[step], spelling, look_ahead, list_state), gain

    def with_word_list(self, word_list: WordList, lexicon: Lexicon) -> Self:
        tables = self._replace(word_list=_list_tables(word_list, lexicon), has_list=True)
        return tables.to(self.closes.device)


def _map_tensors(value: Any, convert: Callable[[Tensor], object]) -> Any:
    """Apply `convert` to every tensor in nested named tuples."""
    if isinstance(value, tuple):
        return type(value)(*(_map_tensors(field, convert) for field in value))
    return convert(value) if isinstance(value, Tensor) else value


def build_fusion_tables(lexicon: Lexicon, lm: TableModel) -> FusionTables:
    """The tables that are slow to build are cached, if the language model's own are."""
    key = lm.cache_key and [lm.cache_key, list(lexicon.tokenizer.pieces)]
    arrays = cached_arrays(key, lambda: {**_tree_tables(lexicon), **_spelling_tables(lexicon)})
    tensors: dict[str, Any] = {name: torch.from_numpy(array) for name, array in arrays.items()}
    return FusionTables(
        lm=lm.tables,
        sentence_ends=lm.sentence_ends,
        symbols=len(lexicon.letters),
        closes=torch.tensor(lexicon.closes),
        hash_factors=torch.tensor([_wrapped(HASH_BASE ** len(letters)) for letters in lexicon.letters]),
        hash_terms=torch.tensor([_hash(letters) for letters in lexicon.letters]),
        unknown=lm.unigrams[UNKNOWN],
        uniform=lexicon.spelling.uniform,
        spelling_start=lexicon.spelling.start,
        ends_word=torch.tensor(lexicon.ends_word),
        word_list=_list_tables(WordList({}), lexicon),  # With tables of one type, numba compiles once.
        **tensors,
    )


def _tree_tables(lexicon: Lexicon) -> Arrays:
    """The prefix tree of the known units, which follow `SPECIAL_UNITS` in the vocabulary."""
    tree, ends = PrefixTree.of_words(list(lexicon.units))
    units = np.full(len(tree.parents), UNKNOWN_ID)
    units[ends] = np.arange(len(ends)) + len(SPECIAL_UNITS)
    log_probs = np.fromiter(lexicon.units.values(), float, len(ends))
    masses = np.full(len(units), -np.inf, np.float32)
    masses[ROOT] = 0
    if lexicon.of_pieces:  # A piece never grows into a longer one.
        masses[ends] = log_probs
    else:
        masses[OFF_TREE + 1 :] = np.log(tree.totals(ends, np.exp(log_probs.clip(min=-300)))[OFF_TREE + 1 :])
    arc_keys, arc_targets = tree.arcs(lexicon.letters)
    return {"arc_keys": arc_keys, "arc_targets": arc_targets, "node_units": units, "node_masses": masses}


def _spelling_tables(lexicon: Lexicon) -> Arrays:
    """The spelling model, with a step for each symbol in place of each character."""
    spelling = lexicon.spelling
    shape = len(lexicon.characters), len(spelling.log_probs)  # [symbols, states], for speed, until the end
    next_states, steps = np.empty(shape, np.int64), np.zeros(shape, np.float32)
    begins_word = np.empty(shape, bool)
    log_probs_of, next_states_of = spelling.log_probs.T.copy(), spelling.next_states.T.copy()
    for symbol, characters in enumerate(lexicon.characters):
        states = np.array([spelling.start]) if lexicon.starts_word[symbol] else np.arange(shape[1])
        begins_word[symbol] = (states == spelling.start) & bool(characters)
        for character in spelling.character_ids(characters):
            steps[symbol] += log_probs_of[character][states]
            states = next_states_of[character][states]
        next_states[symbol] = states
    scores_spelling = not lexicon.of_pieces
    return {
        "spelling_next": next_states.T.copy(),
        "spelling_steps": steps.T.copy() * scores_spelling,
        "spelling_ends": log_probs_of[END_ID] * scores_spelling,
        "begins_word": begins_word.T.copy(),
    }


def _list_tables(word_list: WordList, lexicon: Lexicon) -> NGramTables:
    """The list as a back-off automaton, whose scores are what each step adds to a text's.

    Its units are the letters of each symbol, and then the end of a word. A state backs off to its shorter
    endings, and at last to OFF_TREE, which has every unit. Each step takes back the look-ahead of the state
    that it leaves, as a penalty, and gives that of the one that it reaches.
    """
    prefixes, symbols = list(filter(None, word_list.look_aheads)), len(lexicon.word_letters)
    nodes = {"": ROOT} | {prefix: node for node, prefix in enumerate(prefixes, OFF_TREE + 1)}
    states = ["", None, *prefixes]
    look_aheads = torch.tensor([word_list.look_aheads[state or ""] for state in states])
    endings = [
        [] if state is None else [nodes[each] for each in word_list.endings(state)] for state in states
    ]
    depth = max(map(len, endings)) + 1

    keys, targets = map(torch.from_numpy, PrefixTree.of_prefixes(prefixes, nodes).arcs(lexicon.word_letters))
    gains, ended = zip(*map(word_list.end_word, states), strict=True)
    # Rows of source, unit and target: within the tree, off it, at the end of a word, and between words.
    silent = [symbol for symbol, letters in enumerate(lexicon.word_letters) if not letters]
    others = [(node, symbols, nodes[state]) for node, state in enumerate(ended)]
    others += [(OFF_TREE, symbol, OFF_TREE) for symbol in range(symbols)]
    others += [(node, each, node) for state, node in nodes.items() if state.endswith(" ") for each in silent]
    arcs = torch.cat((torch.tensor(others), torch.stack((keys // symbols, keys % symbols, targets), dim=1)))
    scores = look_aheads[arcs[:, 2]]
    scores[: len(gains)] += torch.tensor(gains)
    keys, order = (arcs[:, 0] * (symbols + 1) + arcs[:, 1]).sort()
    return NGramTables(
        units=symbols + 1,
        start=ROOT,
        keys=keys,
        log_probs=scores[order],
        next_states=arcs[order, 2].int(),
        suffixes=torch.tensor([each + [OFF_TREE] * (depth - len(each)) for each in endings]).int(),
        penalties=-look_aheads[:, None].repeat(1, depth),
    )


def _hash(text: str) -> int:
    return _wrapped(sum(ord(character) * HASH_BASE**place for place, character in enumerate(reversed(text))))


def _wrapped(value: int) -> int:
    """What is left of `value` in a signed 64-bit integer."""
    return (value + 2**63) % 2**64 - 2**63
