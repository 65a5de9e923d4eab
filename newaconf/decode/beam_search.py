"""The beam search of each head, as a `Decoder`: which of the searches runs, and on what."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import ClassVar, Generic, NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from newaconf.data import sorted_batches
from newaconf.decode.base import (
    Decoder,
    Hypothesis,
    SearchResult,
    SearchSettings,
    Transcript,
    final_dandas,
    to_transcript,
)
from newaconf.decode.ctc_beam import TopSymbols, align_pieces, penalise_blank, plain_search, top_symbols
from newaconf.decode.ctc_beam_batched import batched_search
from newaconf.decode.fusion import Fusion, Lexicon
from newaconf.decode.fusion_tables import FusionTables, build_fusion_tables
from newaconf.decode.rnnt_beam import rnnt_search
from newaconf.decode.word_list import WordList, entry_bonuses
from newaconf.lm.query import LanguageModel, TableModel
from newaconf.model import CtcModel, Encoded, Head, exact_float32, punctuate
from newaconf.utils.errors import require

Frames = TypeVar("Frames", TopSymbols, Tensor)

# A search's batch is far larger than the encoder's, since each frame costs nearly the same for any number
# of clips. These bound its frames times its beam, and so its memory.
_MAX_CTC_ENTRIES, _MAX_RNNT_ENTRIES = 1 << 24, 1 << 20
_RNNT_STATE_IN_FRAMES = 256


class SearchInput(NamedTuple, Generic[Frames]):
    """All that a beam search needs of one clip. It can be searched again with other settings."""

    frames: Frames
    danda: bool


class BeamSearch(Decoder[SearchInput[Frames]]):
    """A beam search with one head of a model, fused with a language model and any word list."""

    head: ClassVar[Head]

    def __init__(self, model: CtcModel, lm: LanguageModel, settings: SearchSettings) -> None:
        self.model, self.settings = model, settings
        self.lexicon = Lexicon(model.tokenizer, lm)
        self.entries: tuple[str, ...] = ()
        self.word_list: WordList | None = None
        self.tables: FusionTables | None = None  # A KenLM binary gives none.
        if isinstance(lm, TableModel):
            self.tables = build_fusion_tables(self.lexicon, lm).to(model.device)

    def with_settings(self, settings: SearchSettings) -> Self:
        """The same search with other settings. It shares the tables, which are slow to build."""
        other = copy(self)
        other.settings = settings
        return other.with_entries(self.entries) if self.entries else other  # Bonuses follow the weight.

    def with_entries(self, entries: Iterable[str]) -> Self:
        """The same search, favouring these words and phrases. They must be spelt as the model writes them."""
        other = copy(self)
        other.entries = tuple(sorted(set(entries)))
        unigrams = {} if self.lexicon.of_pieces else self.lexicon.units
        other.word_list = WordList(entry_bonuses(other.entries, unigrams, self.settings.lm_weight))
        other.tables = self.tables and self.tables.with_word_list(other.word_list, self.lexicon)
        return other

    def prepare(self, encoded: Encoded) -> list[SearchInput[Frames]]:
        dandas = final_dandas(self.model, encoded)
        clips = zip(self._rows(encoded), encoded.lengths.tolist(), dandas, strict=True)
        return [self.prepare_clip(rows[:length], danda) for rows, length, danda in clips]

    def transcripts(self, prepared: Sequence[SearchInput[Frames]], n_best: int = 0) -> list[Transcript]:
        """Each transcript has up to `n_best` hypotheses, all within the margin of the best."""
        require(n_best >= 0, "'n_best' must be at least 0.")
        with torch.no_grad(), exact_float32():
            by_clip = self._search([clip.frames for clip in prepared], max(n_best, 1))
        transcripts = []
        for results, clip in zip(by_clip, prepared, strict=True):
            best = results[0]
            near = [each for each in results[:n_best] if each.score > best.score - self.settings.margin]
            transcript = to_transcript(self.model, best.tokens, clip.danda)
            transcripts.append(replace(transcript, n_best=self._hypotheses(near, clip.danda)))
        return transcripts

    def _hypotheses(self, results: Sequence[SearchResult], danda: bool) -> tuple[Hypothesis, ...]:
        """The n-best list. Under a model of pieces a text may come twice, and then the better one stays."""
        fusion = Fusion(self.lexicon, self.settings, self.word_list)
        by_text = {hypothesis.text: hypothesis for hypothesis in map(fusion.explain, reversed(results))}
        ranked = sorted(by_text.values(), key=lambda hypothesis: -hypothesis.score)
        return tuple(replace(each, text=punctuate(each.text, danda)) for each in ranked)

    @abstractmethod
    def prepare_clip(self, rows: Tensor, danda: bool = False) -> SearchInput[Frames]:
        """`rows` are a clip's CTC log-probabilities [frames, pieces + 1], or for RNN-T its encoded frames."""

    @abstractmethod
    def _rows(self, encoded: Encoded) -> Tensor:
        """What `prepare_clip` takes, for a whole batch."""

    @abstractmethod
    def _search(self, clips: Sequence[Frames], n_best: int) -> list[list[SearchResult]]:
        """At least the `n_best` results of each clip, best first. The best one has its `tokens`."""


class CtcBeamSearch(BeamSearch[TopSymbols]):
    """Runs the compiled search on a CPU, the batched one on a GPU, and the plain one for a KenLM binary."""

    head = "ctc"

    def prepare_clip(self, rows: Tensor, danda: bool = False) -> SearchInput[TopSymbols]:
        frames = top_symbols(rows.to(self.model.device), self.lexicon, self.settings.pieces_per_frame)
        return SearchInput(frames, danda)

    def _rows(self, encoded: Encoded) -> Tensor:
        return self.model.log_probs(encoded.frames)

    def _search(self, clips: Sequence[TopSymbols], n_best: int) -> list[list[SearchResult]]:
        penalised = [penalise_blank(clip, self.lexicon.blank, self.settings.blank_penalty) for clip in clips]
        by_clip = self._fastest_search(penalised, n_best)
        for results, clip in zip(by_clip, clips, strict=True):
            results[0] = results[0]._replace(tokens=align_pieces(clip, results[0].pieces, self.lexicon.blank))
        return by_clip

    def _fastest_search(self, clips: Sequence[TopSymbols], n_best: int) -> list[list[SearchResult]]:
        tables, settings = self.tables, self.settings
        if tables is None:
            return [plain_search(clip, Fusion(self.lexicon, settings, self.word_list)) for clip in clips]
        if self.model.device.type != "cpu":
            search = partial(batched_search, tables=tables, settings=settings, n_best=n_best)
            lengths = [len(clip.symbols) for clip in clips]
            return _in_batches(search, clips, lengths, _MAX_CTC_ENTRIES / settings.beam)

        from newaconf.decode.ctc_beam_compiled import compiled_search  # Loading numba takes half a second.

        return compiled_search(clips, tables, settings, n_best)


class RnntBeamSearch(BeamSearch[Tensor]):
    """Runs `rnnt_search` on any device."""

    head = "rnnt"

    def __init__(self, model: CtcModel, lm: LanguageModel, settings: SearchSettings) -> None:
        super().__init__(model, lm, settings)
        require(
            self.tables is not None,
            "a KenLM binary serves only the CTC head. For an RNN-T, give its ARPA file.",
        )

    def prepare_clip(self, rows: Tensor, danda: bool = False) -> SearchInput[Tensor]:
        return SearchInput(rows.to(self.model.device), danda)

    def _rows(self, encoded: Encoded) -> Tensor:
        return encoded.frames

    def _search(self, clips: Sequence[Tensor], n_best: int) -> list[list[SearchResult]]:
        assert self.model.transducer is not None
        assert self.tables is not None
        search = partial(rnnt_search, self.model.transducer, self.tables, self.settings, self.lexicon.unknown)
        # A hypothesis has a large state of its own, so a batch of short clips must not have too many.
        lengths = [max(len(clip), _RNNT_STATE_IN_FRAMES) for clip in clips]
        max_frames = _MAX_RNNT_ENTRIES / self.settings.beam
        return _in_batches(partial(search, n_best=n_best), clips, lengths, max_frames)


def _in_batches(
    search: Callable[[list[Frames]], list[list[SearchResult]]],
    clips: Sequence[Frames],
    lengths: Sequence[int],
    max_frames: float,
) -> list[list[SearchResult]]:
    """Search clips of similar length together, and return their results in the order of `clips`."""
    results: dict[int, list[SearchResult]] = {}
    for batch in sorted_batches(lengths, max_frames, None):
        results.update(zip(batch, search([clips[index] for index in batch]), strict=True))
    return [results[index] for index in range(len(clips))]
