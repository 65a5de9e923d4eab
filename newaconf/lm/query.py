"""Querying a language model during a search. Scores are natural logs.

An ARPA file becomes `NGramTables`, in which a whole batch of look-ups is one binary search on any device.
A KenLM binary is queried through the kenlm package, one unit at a time.
"""

import math
import mmap
import os
import struct
from collections.abc import Container, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from newaconf.lm.arpa import read_arpa
from newaconf.lm.ngrams import SPECIAL_UNITS, START_ID, UNKNOWN_ID, NGrams
from newaconf.text import MAX_WORD_CHARACTERS, respell_for_pieces
from newaconf.utils.errors import UserError
from newaconf.utils.files import StrPath

_KENLM_MAGIC = b"mmap lm "
_KENLM_UNIGRAM_COUNT = struct.Struct("=108xQ")  # Its place in the header.
_EMPTY_HISTORY = 0

LmState = Any  # Each kind of model keeps the history in a form of its own.


class LanguageModel(Protocol):
    """`unigrams` has each unit's score, `SPECIAL_UNITS` first. `start` is the state before a sentence."""

    unigrams: dict[str, float]
    start: LmState

    def score(self, state: LmState, unit: str) -> tuple[float, LmState]:
        """The log-probability of `unit` after `state`, and the next state. An OOV unit counts as <unk>."""


def load_language_model(path: StrPath, pieces: Container[str] = ()) -> LanguageModel:
    """Open an ARPA file or a KenLM binary.

    Given a tokenizer's `pieces`, an ARPA file's words are respelt where the tokenizer lacks a letter.
    """
    path = Path(path)
    with path.open("rb") as stream:
        is_binary = stream.read(len(_KENLM_MAGIC)) == _KENLM_MAGIC
    ngrams = None if is_binary else read_arpa(path)
    if ngrams and pieces:
        ngrams = replace(ngrams, vocabulary=_respelt(ngrams.vocabulary, pieces))
    try:
        model: LanguageModel = KenlmModel(path) if ngrams is None else TableModel(ngrams)
        if max(map(len, model.unigrams)) > MAX_WORD_CHARACTERS:  # A search lists every prefix of each word.
            raise UserError(
                f"a word has over {MAX_WORD_CHARACTERS:,} characters. Estimate it without that one."
            )
        return model
    except UserError as error:
        raise UserError(f"Cannot use {path}: {error}") from None


def _respelt(units: Sequence[str], pieces: Container[str]) -> list[str]:
    """The units as the tokenizer can spell them, except where another unit has that spelling already."""
    taken, respelt = set(units), []
    for unit in units:
        spelling = respell_for_pieces(unit, pieces)
        respelt.append(unit if spelling in taken else spelling)
        taken.add(spelling)
    return respelt


class KenlmModel:
    """A `LanguageModel` from a KenLM binary."""

    def __init__(self, path: Path) -> None:
        try:
            import kenlm
        except ImportError:
            raise UserError("it is a KenLM binary. Run `pip install kenlm`, or give its ARPA file.") from None
        try:
            self._model = kenlm.Model(os.fsencode(path))
        except (OSError, UnicodeDecodeError) as error:  # Its own message may quote bytes that are not text.
            raise UserError(f"kenlm cannot read it ({error.__cause__ or error}).") from None
        self._new_state, self.start, empty = kenlm.State, kenlm.State(), kenlm.State()
        self._model.BeginSentenceWrite(self.start)
        self._model.NullContextWrite(empty)
        units = (*SPECIAL_UNITS, *_kenlm_vocabulary(path))
        self.unigrams = {unit: self.score(empty, unit)[0] for unit in units}

    def score(self, state: LmState, unit: str) -> tuple[float, LmState]:
        after = self._new_state()
        return self._model.BaseScore(state, unit, after) * math.log(10), after


def _kenlm_vocabulary(path: Path) -> list[str]:
    """kenlm cannot list a vocabulary, but the file ends with it: <unk> first, and a zero after each unit."""
    with path.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
        first = content.find(b"<unk>\0")
        if first < 0:
            raise UserError("it was built without its vocabulary. Run build_binary again, without -v.")
        *units, _ = content[first:].decode(errors="replace").split("\0")
        if len(units) < _KENLM_UNIGRAM_COUNT.unpack_from(content)[0]:  # kenlm does not read this far.
            raise UserError("it is cut short. Copy it again.")
        return units


class TableModel:
    """A `LanguageModel` from n-grams in memory. The fast searches use its `tables` directly."""

    def __init__(self, ngrams: NGrams) -> None:
        self.tables = _build_tables(ngrams)
        self.start = self.tables.start
        self.ids = {unit: index for index, unit in enumerate(ngrams.vocabulary)}
        self.unigrams = dict(zip(self.ids, self.tables.log_probs[: len(self.ids)].tolist(), strict=True))

    def score(self, state: int, unit: str) -> tuple[float, int]:
        unit_id = self.ids.get(unit, UNKNOWN_ID)
        log_prob, after = self.tables.look_up(torch.tensor([state]), torch.tensor([unit_id]))
        return float(log_prob), int(after)


class NGramTables(NamedTuple):
    """A back-off model as an automaton.

    A state is the longest n-gram that ends the history and can be extended. State 0 is the empty history,
    and the n-gram at index i of `keys` is state i + 1, unless it is of the highest order.
    """

    units: int  # The size of the vocabulary.
    start: int  # The state at the start of a sentence.
    keys: Tensor  # [n-grams], sorted: the state of all its units but the last, times `units`, plus the last
    log_probs: Tensor  # [n-grams]
    next_states: Tensor  # [n-grams]
    suffixes: Tensor  # [states, order]: the state and each that it backs off to, padded with the empty one
    penalties: Tensor  # [states, order]: the back-off weights that are paid to reach each suffix

    def look_up(self, states: Tensor, units: Tensor) -> tuple[Tensor, Tensor]:
        """The log-probability of each unit after each state, and the next state. The shapes broadcast."""
        wanted = units.long()[..., None].add(self.suffixes[states], alpha=self.units)
        found = torch.searchsorted(self.keys[:-1], wanted)  # Never past the last key.
        # A unigram always matches.
        longest = (self.keys[found] == wanted).view(torch.uint8).argmax(-1, keepdim=True)
        ngrams, longest = found.gather(-1, longest).squeeze(-1), longest.squeeze(-1)
        return self.log_probs[ngrams] + self.penalties[states, longest], self.next_states[ngrams].long()


def _build_tables(ngrams: NGrams) -> NGramTables:
    """Add one order at a time, using the tables so far to find each n-gram's context and suffix."""
    units, order = len(ngrams.vocabulary), len(ngrams.orders)
    tables = NGramTables(
        units=units,
        start=START_ID + 1 if order > 1 else _EMPTY_HISTORY,
        keys=torch.zeros(0, dtype=torch.int64),
        log_probs=torch.zeros(0),
        next_states=torch.zeros(0, dtype=torch.int32),
        suffixes=torch.full([1, order], _EMPTY_HISTORY, dtype=torch.int32),
        penalties=torch.zeros(1, order),
    )
    for length, level in enumerate(ngrams.orders, 1):
        ids = torch.from_numpy(level.ids)
        keys, sorting = (_states_of(ids[:, :-1], tables) * units + ids[:, -1]).sort()
        if (keys[1:] == keys[:-1]).any():
            raise UserError(f"one of its {length}-grams is listed twice.")
        log_probs = torch.from_numpy(level.log_probs)[sorting] * math.log(10)
        backoffs = torch.from_numpy(level.backoffs)[sorting] * math.log(10)

        shorter = torch.full_like(keys, _EMPTY_HISTORY)  # The state that each n-gram backs off to.
        if length > 1:
            for part in torch.arange(len(keys)).split(1 << 20):  # In parts, to bound the memory.
                shorter[part] = tables.look_up(tables.suffixes[keys[part] // units, 1], keys[part] % units)[1]

        states = shorter  # An n-gram of the highest order cannot be extended, so it is no state itself.
        if length < order:
            states = len(tables.suffixes) + torch.arange(len(keys))
            suffixes = torch.cat((states[:, None].int(), tables.suffixes[shorter, :-1]), dim=1)
            penalties = torch.nn.functional.pad(backoffs[:, None] + tables.penalties[shorter, :-1], (1, 0))
            tables = tables._replace(
                suffixes=torch.cat((tables.suffixes, suffixes)),
                penalties=torch.cat((tables.penalties, penalties)),
            )
        tables = tables._replace(
            keys=torch.cat((tables.keys, keys)),
            log_probs=torch.cat((tables.log_probs, log_probs)),
            next_states=torch.cat((tables.next_states, states.int())),
        )
    return tables


def _states_of(histories: Tensor, tables: NGramTables) -> Tensor:
    """The state of each row of `histories` [count, length], all of which must be n-grams of the model."""
    count, length = histories.shape
    states = torch.full([count], _EMPTY_HISTORY)
    for units in histories.T:
        wanted = states * tables.units + units
        found = torch.searchsorted(tables.keys, wanted).clamp(max=len(tables.keys) - 1)
        if (tables.keys[found] != wanted).any():
            raise UserError(
                f"one of its {length + 1}-grams begins with a {length}-gram that it does not list."
            )
        states = found + 1
    return states
