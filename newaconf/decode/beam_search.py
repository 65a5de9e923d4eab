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
from newaconf.decode.ctc_beam import plain_search
from newaconf.decode.ctc_beam_batched import batched_search
from newaconf.decode.ctc_frames import CtcPath, SearchFrames, TopSymbols, top_symbols
from newaconf.decode.fusion import Fusion, Lexicon
from newaconf.decode.fusion_tables import FusionTables, build_fusion_tables
from newaconf.decode.rnnt_beam import rnnt_search
from newaconf.decode.word_list import WordList, entry_bonuses
from newaconf.lm.query import LanguageModel, TableModel
from newaconf.model import CtcModel, Encoded, Head, exact_float32, punctuate
from newaconf.utils.errors import require

Frames = TypeVar("Frames", TopSymbols, Tensor)
Found = TypeVar("Found")

# A search's batch is far larger than the encoder's, since each frame costs nearly the same for any number
# of clips. These bound its frames times its beam, and so its memory.
_MAX_CTC_ENTRIES, _MAX_RNNT_ENTRIES = 1 << 25, 1 << 20
_RNNT_STATE_IN_FRAMES = 256
# Rough costs of the CTC searches, which choose between them. The GPU's are estimated from its operations.
_CPU_SECONDS_AN_ENTRY, _GPU_SECONDS_A_FRAME, _GPU_SECONDS_TO_START = 3e-7, 2.5e-4, 0.02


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
        self.tables: FusionTables | None = None  # On the host. A KenLM binary gives none.
        self._on_devices: dict[torch.device, FusionTables] = {}  # Shared with the copies of this search.
        if isinstance(lm, TableModel):
            self.tables = build_fusion_tables(self.lexicon, lm)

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
        clips = self._prepare_rows(self._rows(encoded), encoded.lengths.tolist())
        return list(map(SearchInput, clips, final_dandas(self.model, encoded)))

    def prepare_clip(self, rows: Tensor, danda: bool = False) -> SearchInput[Frames]:
        """`rows` are a clip's CTC log-probabilities [frames, pieces + 1], or for RNN-T its encoded frames."""
        return SearchInput(self._prepare_rows(rows[None].to(self.model.device), [len(rows)])[0], danda)

    def transcripts(self, prepared: Sequence[SearchInput[Frames]], n_best: int = 0) -> list[Transcript]:
        """Each transcript has up to `n_best` hypotheses, all within the margin of the best."""
        require(n_best >= 0, "'n_best' must be at least 0.")
        with torch.no_grad(), exact_float32():
            by_clip = self._search([clip.frames for clip in prepared], max(n_best, 1)) if prepared else []
        transcripts = []
        for results, clip in zip(by_clip, prepared, strict=True):
            best = results[0]
            near = [each for each in results[:n_best] if each.score > best.score - self.settings.margin]
            transcript = to_transcript(self.model, best.tokens, clip.danda)
            if near:
                transcript = replace(transcript, n_best=self._hypotheses(near, clip.danda))
            transcripts.append(transcript)
        return transcripts

    def _hypotheses(self, results: Sequence[SearchResult], danda: bool) -> tuple[Hypothesis, ...]:
        """The n-best list. Under a model of pieces a text may come twice, and then the better one stays."""
        fusion = Fusion(self.lexicon, self.settings, self.word_list)
        by_text = {hypothesis.text: hypothesis for hypothesis in map(fusion.explain, reversed(results))}
        ranked = sorted(by_text.values(), key=lambda hypothesis: -hypothesis.score)
        return tuple(replace(each, text=punctuate(each.text, danda)) for each in ranked)

    def _device_tables(self) -> FusionTables:
        """The tables on the model's device. Those of the language model are copied once, when needed."""
        assert self.tables is not None
        device = self.model.device
        if device not in self._on_devices:
            self._on_devices[device] = self.tables.to(device)
        copied = self._on_devices[device]
        return copied._replace(word_list=self.tables.word_list, has_list=self.tables.has_list).to(device)

    @abstractmethod
    def _rows(self, encoded: Encoded) -> Tensor:
        """What `prepare_clip` takes, for a whole batch."""

    @abstractmethod
    def _prepare_rows(self, rows: Tensor, lengths: Sequence[int]) -> list[Frames]:
        """What the search needs of each clip, from a batch's `_rows`."""

    @abstractmethod
    def _search(self, clips: Sequence[Frames], n_best: int) -> list[list[SearchResult]]:
        """At least the `n_best` results of each clip, best first. The best one has its `tokens`."""


class CtcBeamSearch(BeamSearch[TopSymbols]):
    """Runs the compiled search, the batched one if that repays a GPU, or the plain one for a KenLM binary."""

    head = "ctc"

    def _rows(self, encoded: Encoded) -> Tensor:
        return self.model.log_probs(encoded.frames)

    def _prepare_rows(self, rows: Tensor, lengths: Sequence[int]) -> list[TopSymbols]:
        return top_symbols(rows, lengths, self.lexicon, self.settings.pieces_per_frame)

    def _search(self, clips: Sequence[TopSymbols], n_best: int) -> list[list[SearchResult]]:
        frames = SearchFrames(clips, self.lexicon, self.settings)
        return frames.results(self._fastest_search(frames, n_best))

    def _fastest_search(self, frames: SearchFrames, n_best: int) -> list[list[CtcPath]]:
        settings, device = self.settings, self.model.device
        if self.tables is None:
            fusion = partial(Fusion, self.lexicon, settings, self.word_list)
            return [plain_search(clip, fusion(), n_best) for clip in frames.clips("cpu")]
        if repays_a_gpu(device, frames.lengths, settings.beam):
            search = partial(batched_search, tables=self._device_tables(), settings=settings, n_best=n_best)
            return _in_batches(search, frames.clips(device), frames.lengths, _MAX_CTC_ENTRIES / settings.beam)

        from newaconf.decode.ctc_beam_compiled import compiled_search  # Loading numba takes half a second.

        return compiled_search(frames.clips("cpu"), self.tables, settings, n_best)


def repays_a_gpu(device: torch.device, lengths: Sequence[int], beam: int) -> bool:
    """Whether the batched CTC search on `device` is likely to beat the compiled one, on clips of `lengths`.

    It takes as long as its longest clip. Apple's GPUs have no graphs, so there each operation costs far more.
    """
    on_cpu = max(*lengths, sum(lengths) / torch.get_num_threads()) * beam * _CPU_SECONDS_AN_ENTRY
    on_gpu = _GPU_SECONDS_TO_START + max(lengths) * _GPU_SECONDS_A_FRAME
    return device.type not in ("cpu", "mps") and on_gpu < on_cpu


class RnntBeamSearch(BeamSearch[Tensor]):
    """Runs `rnnt_search` on any device."""

    head = "rnnt"

    def __init__(self, model: CtcModel, lm: LanguageModel, settings: SearchSettings) -> None:
        super().__init__(model, lm, settings)
        require(
            self.tables is not None,
            "a KenLM binary serves only the CTC head. For an RNN-T, give its ARPA file.",
        )

    def _rows(self, encoded: Encoded) -> Tensor:
        return encoded.frames

    def _prepare_rows(self, rows: Tensor, lengths: Sequence[int]) -> list[Tensor]:
        return [own[:length] for own, length in zip(rows, lengths, strict=True)]

    def _search(self, clips: Sequence[Tensor], n_best: int) -> list[list[SearchResult]]:
        assert self.model.transducer is not None
        tables = self._device_tables()
        search = partial(rnnt_search, self.model.transducer, tables, self.settings, self.lexicon.unknown)
        # A hypothesis has a large state of its own, so a batch of short clips must not have too many.
        lengths = [max(len(clip), _RNNT_STATE_IN_FRAMES) for clip in clips]
        max_frames = _MAX_RNNT_ENTRIES / self.settings.beam
        return _in_batches(partial(search, n_best=n_best), clips, lengths, max_frames)


def _in_batches(
    search: Callable[[list[Frames]], list[Found]],
    clips: Sequence[Frames],
    lengths: Sequence[int],
    max_frames: float,
) -> list[Found]:
    """Search clips of similar length together, and return their results in the order of `clips`."""
    results: dict[int, Found] = {}
    for batch in sorted_batches(lengths, max_frames, None):
        results.update(zip(batch, search([clips[index] for index in batch]), strict=True))
    return [results[index] for index in range(len(clips))]
