"""Querying a language model during a search. Scores are natural logs.

An ARPA file becomes `NGramTables`, in which a whole batch of look-ups is one binary search on any device.
Those of a large file are cached. A KenLM binary is queried through the kenlm package, one unit at a time.
"""

import hashlib
import logging
import math
import mmap
import os
import struct
from collections.abc import Container, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from newaconf.lm.arpa import open_arpa
from newaconf.lm.automaton import EMPTY_HISTORY, UnusableModel, build_automaton
from newaconf.lm.cache import Arrays, cached_arrays, in_memory
from newaconf.lm.ngrams import SPECIAL_UNITS, START_ID, UNKNOWN_ID, NGrams
from newaconf.text import MAX_WORD_CHARACTERS, respell_for_pieces
from newaconf.utils.errors import UserError
from newaconf.utils.files import StrPath, file_sha256, file_stamp

logger = logging.getLogger(__name__)

_KENLM_MAGIC = b"mmap lm "
_KENLM_UNIGRAM_COUNT = struct.Struct("=108xQ")  # Its place in the header.
_SMALLEST_CACHED_BYTES = 30 * 10**6  # A smaller ARPA file is read in about a second.
_GZIP_RATIO = 5

LmState = Any  # Each kind of model keeps the history in a form of its own.


class LanguageModel(Protocol):
    """`unigrams` has each unit's score, `SPECIAL_UNITS` first. `start` is the state before a sentence.

    `cache_key` stands for a model that is so large that whatever is made from it is worth caching.
    """

    unigrams: dict[str, float]
    start: LmState
    cache_key: str | None

    def score(self, state: LmState, unit: str) -> tuple[float, LmState]:
        """The log-probability of `unit` after `state`, and the next state. An OOV unit counts as <unk>."""


def load_language_model(path: StrPath, pieces: Container[str] = ()) -> LanguageModel:
    """Open an ARPA file or a KenLM binary.

    Given a tokenizer's `pieces`, an ARPA file's words are respelt where the tokenizer lacks a letter.
    """
    path = Path(path)
    try:
        return KenlmModel(path) if is_kenlm_binary(path) else _load_arpa(path, pieces)
    except UnusableModel as error:
        raise UserError(f"Cannot use {path}: {error}") from None


def is_kenlm_binary(path: Path) -> bool:
    with path.open("rb") as stream:
        return stream.read(len(_KENLM_MAGIC)) == _KENLM_MAGIC


def _load_arpa(path: Path, pieces: Container[str]) -> "TableModel":
    stamp, size = file_stamp(path), path.stat().st_size * (_GZIP_RATIO if path.suffix == ".gz" else 1)
    content = file_sha256(path) if size >= _SMALLEST_CACHED_BYTES else None

    def build() -> Arrays:
        if content:
            logger.info("Parsing %s, which is not in the cache yet.", path)
        with open_arpa(path) as arpa:
            _check_lengths(arpa.vocabulary)
            arrays = build_automaton(len(arpa.vocabulary), arpa.orders())
        if content and file_stamp(path) != stamp:  # The tables would be stored under another content's name.
            raise UnusableModel("it changed while it was being read. Try again.")
        return {**arrays, "vocabulary": np.frombuffer("\n".join(arpa.vocabulary).encode(), np.uint8)}

    arrays = cached_arrays(content, build)
    vocabulary = _respelt(arrays["vocabulary"].tobytes().decode(), pieces)
    cache_key = content and hashlib.sha256("\n".join([content, *vocabulary]).encode()).hexdigest()
    return TableModel(_Loaded(vocabulary, arrays, cache_key))


def _check_lengths(units: Iterable[str]) -> None:
    if max(map(len, units)) > MAX_WORD_CHARACTERS:  # A search lists every prefix of each word.
        raise UnusableModel(
            f"a word has over {MAX_WORD_CHARACTERS:,} characters. Estimate it without that one."
        )


def _respelt(lines: str, pieces: Container[str]) -> list[str]:
    """The unit on each line as the tokenizer can spell it, except where another has that spelling already."""
    units, spellings = lines.split("\n"), respell_for_pieces(lines, pieces)
    if spellings != lines:
        taken = set(units)
        for index, spelling in enumerate(spellings.split("\n")):
            if spelling not in taken:
                units[index] = spelling
                taken.add(spelling)
    return units


class KenlmModel:
    """A `LanguageModel` from a KenLM binary."""

    cache_key: str | None = None

    def __init__(self, path: Path) -> None:
        try:
            import kenlm
        except ImportError:
            raise UnusableModel(
                "it is a KenLM binary. Run `pip install kenlm`, or give its ARPA file."
            ) from None
        try:
            self._model = kenlm.Model(os.fsencode(path))
        except (OSError, UnicodeDecodeError) as error:  # Its own message may quote bytes that are not text.
            raise UnusableModel(f"kenlm cannot read it ({error.__cause__ or error}).") from None
        self._new_state, self.start, empty = kenlm.State, kenlm.State(), kenlm.State()
        self._model.BeginSentenceWrite(self.start)
        self._model.NullContextWrite(empty)
        units = (*SPECIAL_UNITS, *_kenlm_vocabulary(path))
        self.unigrams = {unit: self.score(empty, unit)[0] for unit in units}
        _check_lengths(units)

    def score(self, state: LmState, unit: str) -> tuple[float, LmState]:
        after = self._new_state()
        return self._model.BaseScore(state, unit, after) * math.log(10), after


def _kenlm_vocabulary(path: Path) -> list[str]:
    """kenlm cannot list a vocabulary, but the file ends with it: <unk> first, and a zero after each unit."""
    with path.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
        first = content.find(b"<unk>\0")
        if first < 0:
            raise UnusableModel("it was built without its vocabulary. Run build_binary again, without -v.")
        *units, _ = content[first:].decode(errors="replace").split("\0")
        if len(units) < _KENLM_UNIGRAM_COUNT.unpack_from(content)[0]:  # kenlm does not read this far.
            raise UnusableModel("it is cut short. Copy it again.")
        return units


class _Loaded(NamedTuple):
    vocabulary: Sequence[str]
    arrays: Mapping[str, NDArray]  # Those of `build_automaton`.
    cache_key: str | None = None


class TableModel:
    """A `LanguageModel` in tensors. The fast searches use its `tables` and `sentence_ends` directly."""

    def __init__(self, model: NGrams | _Loaded) -> None:
        if isinstance(model, NGrams):
            built = build_automaton(len(model.vocabulary), ([order] for order in model.orders))
            model = _Loaded(model.vocabulary, in_memory(built))
        self.vocabulary, arrays, self.cache_key = model
        units = len(self.vocabulary)
        self.start = START_ID + 1 if arrays["suffixes"].shape[1] > 1 else EMPTY_HISTORY
        tensors = [torch.from_numpy(arrays[name]) for name in NGramTables._fields[2:]]
        self.tables = NGramTables(units, self.start, *tensors)
        self.sentence_ends = torch.from_numpy(arrays["sentence_ends"])  # [states]: the score of </s>
        self.unigrams = dict(zip(self.vocabulary, arrays["log_probs"][:units].tolist(), strict=True))

    @cached_property
    def ids(self) -> dict[str, int]:
        return {unit: index for index, unit in enumerate(self.vocabulary)}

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
