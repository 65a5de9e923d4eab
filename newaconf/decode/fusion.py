"""Shallow fusion: the language model's part of a text's score, worked out on strings.

`Fusion` scores a text as it grows, `Lexicon` says how pieces spell the language model's units, and
`SpellingModel` scores the OOV words. `fusion_tables` computes the same scores in tensors.
"""

import math
import re
from collections.abc import Collection
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
import torch

from newaconf.decode.base import Hypothesis, SearchResult, SearchSettings
from newaconf.decode.word_list import ListState, WordList, bare_words
from newaconf.lm import END_ID, SPECIAL_UNITS, UNKNOWN_ID, Arrays, cached_arrays
from newaconf.lm.estimate import estimate_spelling
from newaconf.lm.query import LanguageModel, LmState, TableModel
from newaconf.text import UNKNOWN, WORD_START, Tokenizer
from newaconf.utils.errors import UserError, first_few

_FEWEST_UNITS_OF_A_CHARACTER_MODEL = 20
_SPELLING_ORDER, _SPELLING_PRUNE = 4, (0, 0, 1)


class Prefix(NamedTuple):
    """A text so far, and the terms of its score."""

    finished: str  # Its finished units, each with a space after it.
    pending: str  # The unit that is still being spelt.
    state: LmState  # After the finished units.
    lm: float = 0.0
    spelling: float = 0.0
    words: int = 0
    in_word: bool = False
    listed: float = 0.0  # What the entries of a word list have earned.
    list_state: ListState = ""


class Fusion:
    """Extends texts one symbol at a time, and scores them by the weights of `settings`."""

    def __init__(
        self, lexicon: "Lexicon", settings: SearchSettings, word_list: WordList | None = None
    ) -> None:
        self.lexicon, self.settings, self.word_list = lexicon, settings, word_list
        self.start = Prefix("", "", lexicon.lm.start)
        self._cached_look_ahead = cache(self._look_ahead)

    def advance(self, prefix: Prefix, symbol: int) -> Prefix:
        lexicon = self.lexicon
        finished, pending, state, lm, spelling, words, in_word, listed, list_state = prefix
        if pending and lexicon.closes[symbol]:
            is_known = pending in lexicon.units
            log_prob, state = lexicon.lm.score(state, pending if is_known else UNKNOWN)
            spelling += 0 if is_known else self._spelling(pending, finished=True)
            finished, pending, lm = f"{finished}{pending} ", "", lm + log_prob
        if symbol == lexicon.end:
            lm += lexicon.lm.score(state, SPECIAL_UNITS[END_ID])[0]
        in_word = in_word and not lexicon.starts_word[symbol]
        if lexicon.characters[symbol] and not in_word:
            words, in_word = words + 1, True
        if self.word_list:
            if lexicon.ends_word[symbol]:
                gain, list_state = self.word_list.end_word(list_state)
                listed += gain
            list_state = self.word_list.spell(list_state, lexicon.word_letters[symbol])
        pending += lexicon.letters[symbol]
        return Prefix(finished, pending, state, lm, spelling, words, in_word, listed, list_state)

    def score(self, prefix: Prefix) -> float:
        """All of the text's score but the acoustic term."""
        settings = self.settings
        lm = prefix.lm + settings.unseen_cost * prefix.spelling + self._cached_look_ahead(prefix.pending)
        score = settings.lm_weight * lm + settings.word_bonus * prefix.words + prefix.listed
        if self.word_list and prefix.list_state:
            score += self.word_list.look_aheads[prefix.list_state]
        return score

    def explain(self, result: SearchResult) -> Hypothesis:
        """Split the score of a search's result into its terms."""
        prefix = self.start
        for symbol in (*result.pieces, self.lexicon.end):
            prefix = self.advance(prefix, symbol)
        text, acoustic = self.lexicon.tokenizer.decode(result.pieces), result.score - self.score(prefix)
        listed = prefix.listed if self.word_list else None
        return Hypothesis(text, result.score, acoustic, prefix.lm, prefix.spelling, prefix.words, listed)

    def _look_ahead(self, pending: str) -> float:
        """What an unfinished unit may come to score, as a known unit or as an OOV one.

        Its true score replaces this once it is finished.
        """
        if not pending:
            return 0.0
        spelling = self.settings.unseen_cost * self._spelling(pending, finished=False)
        as_oov = self.lexicon.lm.unigrams[UNKNOWN] + spelling
        return max(self.lexicon.prefixes.get(pending, -math.inf), as_oov)

    def _spelling(self, unit: str, *, finished: bool) -> float:
        return 0.0 if self.lexicon.of_pieces else self.lexicon.spelling.score(unit, finished=finished)


class Lexicon:
    """How a tokenizer's pieces spell a language model's units, which are words or the pieces themselves.

    The search's symbols are the pieces, then `blank`, then `end`, which closes the sentence. For each
    symbol, `closes` says whether it finishes the unit before it, and `letters` what it adds to the next.
    In a model of pieces every piece does both, so a piece is scored in full when the next one comes.

    `ends_word` and `word_letters` say the same for a word list, in which punctuation also ends a word.
    """

    def __init__(self, tokenizer: Tokenizer, lm: LanguageModel) -> None:
        self.tokenizer, self.lm = tokenizer, lm
        self.units = lm.unigrams.copy()
        for unit in SPECIAL_UNITS:
            del self.units[unit]
        self.of_pieces = WORD_START in "".join(self.units)
        self._check_fit()

        pieces = tokenizer.pieces
        self.blank, self.end = len(pieces), len(pieces) + 1
        self.unknown = pieces.index(UNKNOWN) if UNKNOWN in pieces else None
        self.starts_word = [*(piece.startswith(WORD_START) for piece in pieces), False, True]
        self.characters = [*(piece.removeprefix(WORD_START) for piece in pieces), "", ""]
        self.closes = [*[True] * len(pieces), False, True] if self.of_pieces else self.starts_word
        self.letters = [*pieces, "", ""] if self.of_pieces else self.characters
        self.word_letters = [each if bare_words(each) else "" for each in self.characters]
        symbols = zip(self.starts_word, self.characters, self.word_letters, strict=True)
        self.ends_word = [starts or characters != letters for starts, characters, letters in symbols]
        self.word_letters[self.end] = "\n"  # No entry has this, so an unfinished phrase loses its advance.

    @cached_property
    def spelling(self) -> "SpellingModel":
        words = () if self.of_pieces else self.units
        return SpellingModel(words, self.lm.unigrams[UNKNOWN], self.lm.cache_key)

    @cached_property
    def prefixes(self) -> dict[str, float]:
        """For each beginning of a unit, the log of the unigram probability of all the units that have it."""
        if self.of_pieces:  # A piece never grows into a longer one.
            return dict(self.units)
        mass: dict[str, float] = {}
        for unit, log_prob in self.units.items():
            probability = math.exp(max(log_prob, -300))
            for length in range(1, len(unit) + 1):
                mass[unit[:length]] = mass.get(unit[:length], 0) + probability
        return {prefix: math.log(probability) for prefix, probability in mass.items()}

    def _check_fit(self) -> None:
        """Refuse a language model that was plainly made for another tokenizer."""
        pieces = set(self.tokenizer.pieces)
        advice = "Build one for this model with `newaconf lm --model`."
        if spanning := [piece for piece in pieces if WORD_START in piece[1:]]:
            raise UserError(f"the tokenizer has pieces that span words: {first_few(sorted(spanning))}.")
        if self.of_pieces:
            if foreign := [unit for unit in self.units if unit not in pieces]:
                raise UserError(f"its units are another tokenizer's pieces: {first_few(foreign)}. {advice}")
            return
        if len(self.units) >= _FEWEST_UNITS_OF_A_CHARACTER_MODEL and max(map(len, self.units)) == 1:
            raise UserError(f"its units are single characters, as NeMo's encoded token ids are. {advice}")
        alphabet = "".join({" ", *"".join(pieces - {UNKNOWN})})  # A pattern's class cannot be empty.
        foreign = list(filter(re.compile(f"[^{re.escape(alphabet)}]").search, self.units))
        if 2 * sum(math.exp(self.units[unit]) for unit in foreign) > sum(map(math.exp, self.units.values())):
            raise UserError(f"the tokenizer cannot spell most of its words: {first_few(foreign)}. {advice}")


class SpellingModel:
    """A character n-gram of the vocabulary's `words`, which says how likely the spelling of an OOV word is.

    Kneser-Ney leaves a share of each context's probability to OOV words. KenLM's <unk> gives each of them
    the same part of it, `uniform`: one over the size of the vocabulary. That is too little for a short,
    well-formed word and far too much for a long jumble, so this model takes that part's place.

    SRILM's and IRSTLM's <unk> holds the whole share, so there is no such part to replace. They are known
    by an `unknown` unigram that is larger than that part.
    """

    def __init__(self, words: Collection[str], unknown: float, cache_key: str | None = None) -> None:
        part = -math.log(len(words) + 1)
        self.uniform = part if unknown <= part else 0.0
        arrays = cached_arrays(cache_key and [cache_key, "spelling"], lambda: _spelling_automaton(words))
        self.start = int(arrays["start"][0])
        characters = map(chr, arrays["characters"].tolist())
        self._ids = {character: index for index, character in enumerate(characters, len(SPECIAL_UNITS))}
        # The model as an automaton: both are [states, characters].
        self.log_probs, self.next_states = arrays["log_probs"], arrays["next_states"]

    def character_ids(self, text: str) -> list[int]:
        return [self._ids.get(character, UNKNOWN_ID) for character in text]

    def score(self, text: str, *, finished: bool) -> float:
        """The log-probability of a word, or of its beginning, relative to the part that it replaces."""
        state, total = self.start, -self.uniform
        for character in self.character_ids(text) + [END_ID] * finished:
            total, state = total + float(self.log_probs[state, character]), self.next_states[state, character]
        return total


def _spelling_automaton(words: Collection[str]) -> Arrays:
    model = TableModel(estimate_spelling(words or [" "], _SPELLING_ORDER, _SPELLING_PRUNE))
    all_states = torch.arange(len(model.tables.suffixes))
    columns = [model.tables.look_up(all_states, torch.tensor(index)) for index in model.ids.values()]
    return {
        "start": np.array([model.start]),
        "characters": np.array([ord(character) for character in model.vocabulary[len(SPECIAL_UNITS) :]]),
        "log_probs": torch.stack([log_probs for log_probs, _ in columns], dim=1).numpy(),
        "next_states": torch.stack([next_states for _, next_states in columns], dim=1).numpy(),
    }
