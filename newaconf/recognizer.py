"""Audio in, transcripts out: the one inference path."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar, overload

import numpy as np
import torch
from torch import Tensor

from newaconf.audio.read import AudioError, Clip, read_audio, to_samples
from newaconf.data.batching import sorted_batches
from newaconf.decode.ctc_greedy import ctc_greedy
from newaconf.decode.rnnt_greedy import rnnt_greedy
from newaconf.errors import UserError
from newaconf.model.config import Head
from newaconf.model.conformer import Encoded
from newaconf.model.device import choose_device, exact_float32
from newaconf.model.network import Model
from newaconf.model.padding import pad
from newaconf.progress import track
from newaconf.settings import require

logger = logging.getLogger(__name__)

Result = TypeVar("Result")
Array = np.ndarray | Tensor
Audio = str | PathLike[str] | Clip | Array | tuple[Array, int]

# The memory that attention takes grows with the square of a clip's length.
MAX_CLIP_SECONDS = 120.0
# This much audio is held and sorted by length at a time, however long the list of clips.
_POOL_SECONDS = 1800.0
_OVERFLOW = "the model's output is not finite; the samples may be far out of range"


@dataclass(frozen=True)
class Transcript:
    """What was heard in a clip. A clip that failed has no text, and an `error` that says why."""

    text: str
    error: str | None = None

    def added_to(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """A manifest row with this result, in place of any earlier one."""
        result = {**row, "pred_text": self.text, "error": self.error}
        if self.error is None:
            del result["error"]
        return result


class Recognizer:
    """Transcribes clips. A clip's result does not depend on the others in its batch."""

    def __init__(self, model: Model, device: str | torch.device | None = None) -> None:
        self.model = model.to(choose_device(device)).eval()
        self.sample_rate = model.config.frontend.sample_rate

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
        batch_size: int = 32,
    ) -> Transcript | list[Transcript]:
        """Transcribe a path, an array with its `sample_rate`, an `(array, rate)` pair, or a list of these.

        One clip that cannot be used raises `AudioError`. In a list it gets a transcript with an `error`,
        and the rest go on. `head` is "ctc" or "rnnt", and defaults to the model's choice.
        """
        decode = partial(self.decode, head=self._choose_head(head))
        if isinstance(audio, list) or (isinstance(audio, tuple) and not _is_pair(audio)):
            results = self.map_encoded(audio, decode, sample_rate, batch_size)
            return [Transcript("", str(each)) if isinstance(each, AudioError) else each for each in results]
        return self._apply_to_one(audio, decode, sample_rate)

    def log_probs(self, audio: Audio, sample_rate: int | None = None) -> Tensor:
        """The CTC head's output for one clip: a CPU tensor [frames, pieces + 1], blank last."""
        return self._apply_to_one(audio, self.clip_log_probs, sample_rate)

    def decode(self, encoded: Encoded, head: Head) -> list[Transcript]:
        model = self.model
        if head == "rnnt" and model.transducer:
            pieces = rnnt_greedy(model.transducer, encoded.frames, encoded.lengths)
        else:
            pieces = ctc_greedy(model.ctc_log_probs(encoded.frames), encoded.lengths)
        texts = [model.tokenizer.decode(ids) for ids in pieces]
        if model.danda_head:
            texts = model.danda_head.punctuate(texts, encoded)
        return [Transcript(text) for text in texts]

    def clip_log_probs(self, encoded: Encoded) -> list[Tensor]:
        log_probs = self.model.ctc_log_probs(encoded.frames).cpu()
        return [clip[:length] for clip, length in zip(log_probs, encoded.lengths.tolist(), strict=True)]

    def map_encoded(
        self,
        clips: Sequence[Any],
        use: Callable[[Encoded], Sequence[Result]],
        sample_rate: int | None = None,
        batch_size: int = 32,
    ) -> list[Result | AudioError]:
        """For each clip, in order: what `use` makes of it in an encoded batch, or why it failed."""
        require(batch_size >= 1, "'batch_size' must be at least 1.")

        def finished() -> Iterator[tuple[int, Result | AudioError]]:
            for pool in self._pools(clips, sample_rate):
                yield from (
                    (position, each) for position, each in pool.items() if isinstance(each, AudioError)
                )
                readable = {position: each for position, each in pool.items() if isinstance(each, Tensor)}
                positions, samples = list(readable), list(readable.values())
                seconds = [len(each) / self.sample_rate for each in samples]
                for batch in sorted_batches(seconds, MAX_CLIP_SECONDS, batch_size):
                    results = self._apply([samples[index] for index in batch], use)
                    yield from zip((positions[index] for index in batch), results, strict=True)

        by_position = dict(track(finished(), "Transcribing", len(clips)))
        ordered = [by_position[position] for position in range(len(clips))]
        for failure in (each for each in ordered if isinstance(each, AudioError)):
            logger.warning("%s", failure)
        return ordered

    def _choose_head(self, head: Head | None) -> Head:
        heads = self.model.config.heads
        require(head in (None, *heads), f"This model has no '{head}' head, only {' and '.join(heads)}.")
        return head or self.model.config.default_head

    def _pools(
        self, clips: Sequence[Any], sample_rate: int | None
    ) -> Iterator[dict[int, Tensor | AudioError]]:
        pool: dict[int, Tensor | AudioError] = {}
        pooled_samples = 0
        for position, audio in enumerate(clips):
            try:
                pool[position] = samples = self._samples(audio, sample_rate)
                pooled_samples += len(samples)
            except AudioError as error:
                pool[position] = AudioError(str(error))  # Afresh: a traceback would hold on to the samples.
            if pooled_samples >= _POOL_SECONDS * self.sample_rate:
                yield pool
                pool, pooled_samples = {}, 0
        yield pool

    def _apply_to_one(
        self, audio: Any, use: Callable[[Encoded], Sequence[Result]], sample_rate: int | None
    ) -> Result:
        (result,) = self._apply([self._samples(audio, sample_rate)], use)
        if isinstance(result, AudioError):
            raise result
        return result

    def _apply(
        self, clips: Sequence[Tensor], use: Callable[[Encoded], Sequence[Result]]
    ) -> list[Result | AudioError]:
        with torch.no_grad(), exact_float32():
            encoded = self.model(*pad(clips, self.model.device))
            finite = encoded.frames.sum((1, 2)).isfinite()
            results = use(encoded._replace(lengths=encoded.lengths * finite))
        return [
            result if sound else AudioError(_OVERFLOW)
            for result, sound in zip(results, finite.tolist(), strict=True)
        ]

    def _samples(self, audio: Any, sample_rate: int | None) -> Tensor:
        if isinstance(audio, str | PathLike):
            audio = Clip(Path(audio))
        if isinstance(audio, Clip):
            return torch.from_numpy(read_audio(audio, self.sample_rate, MAX_CLIP_SECONDS))
        if _is_pair(audio):
            audio, sample_rate = audio
        if not isinstance(audio, Array):
            raise UserError(
                f"Cannot transcribe a {type(audio).__name__}. Give a path, or an array with its rate."
            )
        if sample_rate is None:
            raise UserError(
                "An array needs its rate: transcribe(array, sample_rate=16000), or (array, 16000)."
            )
        if isinstance(audio, Tensor):
            audio = (audio.float() if audio.is_floating_point() else audio).numpy(force=True)
        return torch.from_numpy(to_samples(audio, sample_rate, self.sample_rate, MAX_CLIP_SECONDS))


def _is_pair(audio: object) -> bool:
    return isinstance(audio, tuple) and len(audio) == 2 and isinstance(audio[1], Real)
