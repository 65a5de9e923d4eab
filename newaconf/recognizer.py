"""Audio in, transcripts out: the one inference path."""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Any, Generic, TypeVar, overload

import numpy as np
import torch
from torch import Tensor

from newaconf.audio.read import AudioError, Clip, read_audio, to_samples
from newaconf.data.batching import sorted_batches
from newaconf.decode.beam_search import BeamSearch, open_search
from newaconf.decode.greedy import decode_greedily
from newaconf.decode.transcript import Transcript
from newaconf.decode.whisper import decode_whisper
from newaconf.model.config import Head
from newaconf.model.conformer import Encoded
from newaconf.model.device import choose_device, exact_float32
from newaconf.model.network import Model
from newaconf.model.padding import pad
from newaconf.model.whisper import Whisper, require_conformer
from newaconf.progress import progress_bar
from newaconf.settings import require

logger = logging.getLogger(__name__)

Array = np.ndarray | Tensor
Audio = str | PathLike[str] | Clip | Array | tuple[Array, int]
PerBatch = Callable[[Encoded], Sequence[Any]]
PerPool = Callable[[list[Any]], list[Any]]
Kind = TypeVar("Kind", bound=Model | Whisper)

# The memory that attention takes grows with the square of a clip's length.
MAX_CLIP_SECONDS = 120.0
# This much audio is held, sorted by length and searched at a time, however long the list of clips.
_POOL_SECONDS = 1800.0
_OVERFLOW = "the model's output is not finite; the samples may be far out of range"


class Recognizer(Generic[Kind]):
    """Transcribes clips. A clip's result does not depend on the others in its batch."""

    def __init__(self, model: Kind, device: str | torch.device | None = None) -> None:
        self.model = model
        model.to(choose_device(device)).eval()
        self.sample_rate = model.sample_rate
        self.max_seconds = model.window_seconds if isinstance(model, Whisper) else MAX_CLIP_SECONDS

    @overload
    def transcribe(self, audio: Audio, sample_rate: int | None = ..., **options: Any) -> Transcript: ...
    @overload
    def transcribe(
        self, audio: list[Any], sample_rate: int | None = ..., **options: Any
    ) -> list[Transcript]: ...
    def transcribe(  # type: ignore[misc]
        self,
        audio: Audio | list[Any],
        sample_rate: int | None = None,
        *,
        head: Head | None = None,
        search: BeamSearch | None = None,
        n_best: int = 0,
        batch_size: int = 32,
    ) -> Transcript | list[Transcript]:
        """Transcribe a path, an array with its `sample_rate`, an `(array, rate)` pair, or a list of these.

        One clip that cannot be used raises `AudioError`. In a list it gets a transcript with an `error`,
        and the rest go on. `head` is "ctc" or "rnnt", and defaults to the model's choice. Decoding is
        greedy unless `search` is given, as `beam_search` makes it.
        """
        use, finish = self._decoding(head, search, n_best)
        if isinstance(audio, list) or (isinstance(audio, tuple) and not _is_pair(audio)):
            results = self.map_encoded(audio, use, sample_rate, batch_size, finish)
            for number, (clip, result) in enumerate(zip(audio, results, strict=True), 1):
                _warn_if_cut_short(result, clip, f"clip {number}")
            return [Transcript("", str(each)) if isinstance(each, AudioError) else each for each in results]
        (transcript,) = finish([self._apply_to_one(audio, use, sample_rate)])
        _warn_if_cut_short(transcript, audio, "the clip")
        return transcript

    def beam_search(
        self,
        lm: str | PathLike[str] | None = None,
        *,
        head: Head | None = None,
        beam: int | None = None,
        lm_weight: float | None = None,
        word_bonus: float | None = None,
        unseen_cost: float | None = None,
    ) -> BeamSearch:
        """A search for `transcribe`, fused with an ARPA file or a KenLM binary if `lm` is given.

        A setting that is left out is what `newaconf tune` chose, or else the default.
        """
        model = require_conformer(self.model, "A beam search, with or without a language model,")
        self._check_head(head)
        weights = {"lm_weight": lm_weight, "word_bonus": word_bonus, "unseen_cost": unseen_cost}
        return open_search(model, None if lm is None else Path(lm), head, beam=beam, **weights)

    def log_probs(self, audio: Audio, sample_rate: int | None = None) -> Tensor:
        """The CTC head's output for one clip: a CPU tensor [frames, pieces + 1], blank last."""
        model = require_conformer(self.model, "log_probs")

        def use(encoded: Encoded) -> list[Tensor]:
            return [model.ctc_log_probs(encoded.frames[0, : int(encoded.lengths[0])]).cpu()]

        return self._apply_to_one(audio, use, sample_rate)

    def map_encoded(
        self,
        clips: Sequence[Any],
        use: PerBatch,
        sample_rate: int | None = None,
        batch_size: int = 32,
        finish: PerPool = list,
    ) -> list[Any]:
        """For each clip, in order: what `use` makes of it in an encoded batch, or an `AudioError`.

        `finish` may then rework what came of many batches at once.
        """
        require(batch_size >= 1, "'batch_size' must be at least 1.")
        results = []
        with progress_bar("Transcribing", len(clips)) as advance:
            for pool in self._pools(clips, sample_rate):
                readable = _usable(pool)
                seconds = [len(pool[position]) / self.sample_rate for position in readable]
                for batch in sorted_batches(seconds, MAX_CLIP_SECONDS, batch_size):
                    _rework(pool, [readable[index] for index in batch], partial(self._apply, use=use))
                    advance(len(batch))
                _rework(pool, _usable(pool), finish)
                results += pool
        for failure in (each for each in results if isinstance(each, AudioError)):
            logger.warning("%s", failure)
        return results

    def _decoding(
        self, head: Head | None, search: BeamSearch | None, n_best: int
    ) -> tuple[PerBatch, PerPool]:
        self._check_head(head)
        if search is None:
            require(not n_best, "An n-best list needs a beam search. Give --beam or --lm.")
            model: Model | Whisper = self.model
            if isinstance(model, Whisper):
                return partial(decode_whisper, model), list
            return partial(decode_greedily, model, head or model.config.default_head), list
        require(search.model is self.model, "That search was made for another model.")
        require(head in (None, search.head), f"That search was made for the {search.head} head.")
        return search.prepare, partial(search.transcripts, n_best=n_best)

    def _check_head(self, head: Head | None) -> None:
        if head is not None:
            heads = require_conformer(self.model, "Choosing a head").config.heads
            require(head in heads, f"This model has no '{head}' head, only {' and '.join(heads)}.")

    def _pools(self, clips: Sequence[Any], sample_rate: int | None) -> Iterator[list[Any]]:
        """Runs of clips, each as its samples or an `AudioError`."""
        pool: list[Any] = []
        pooled_samples = 0
        for audio in clips:
            try:
                pool.append(self._samples(audio, sample_rate))
                pooled_samples += len(pool[-1])
            except AudioError as error:
                pool.append(AudioError(str(error)))  # Afresh: a traceback would hold on to the samples.
            if pooled_samples >= _POOL_SECONDS * self.sample_rate:
                yield pool
                pool, pooled_samples = [], 0
        yield pool

    def _apply_to_one(self, audio: Any, use: PerBatch, sample_rate: int | None) -> Any:
        (result,) = self._apply([self._samples(audio, sample_rate)], use)
        if isinstance(result, AudioError):
            raise result
        return result

    def _apply(self, clips: Sequence[Tensor], use: PerBatch) -> list[Any]:
        with torch.no_grad(), exact_float32():
            encoded = self.model(*pad(clips, self.model.device))
            finite = encoded.frames.sum((1, 2)).isfinite()
            results = use(encoded._replace(lengths=encoded.lengths * finite))
        return [
            each if sound else AudioError(_OVERFLOW)
            for each, sound in zip(results, finite.tolist(), strict=True)
        ]

    def _samples(self, audio: Any, sample_rate: Any) -> Tensor:
        if isinstance(audio, str | PathLike):
            audio = Clip(Path(audio))
        if isinstance(audio, Clip):
            return torch.from_numpy(read_audio(audio, self.sample_rate, self.max_seconds))
        if _is_pair(audio):
            audio, sample_rate = audio
        require(
            isinstance(audio, Array), f"Cannot transcribe a {type(audio).__name__}. Give a path or an array."
        )
        require(
            sample_rate is not None, "An array needs its rate: give sample_rate=16000, or (array, 16000)."
        )
        if isinstance(audio, Tensor):
            audio = (audio.float() if audio.is_floating_point() else audio).numpy(force=True)
        return torch.from_numpy(to_samples(audio, sample_rate, self.sample_rate, self.max_seconds))


def _warn_if_cut_short(result: Transcript | AudioError, audio: object, nameless: str) -> None:
    if isinstance(result, Transcript) and result.cut_short:
        logger.warning(
            "%s: cut short at Whisper's limit of tokens; unless the text repeats itself, split the clip",
            audio if isinstance(audio, str | PathLike | Clip) else nameless,
        )


def _is_pair(audio: object) -> bool:
    return isinstance(audio, tuple) and len(audio) == 2 and isinstance(audio[1], Real)


def _usable(pool: list[Any]) -> list[int]:
    return [position for position, each in enumerate(pool) if not isinstance(each, AudioError)]


def _rework(pool: list[Any], positions: list[int], work: PerPool) -> None:
    for position, result in zip(positions, work([pool[position] for position in positions]), strict=True):
        pool[position] = result
