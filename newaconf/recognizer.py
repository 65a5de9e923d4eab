"""Audio in, transcripts out: the one inference path."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Any, overload

import numpy as np
import torch
from torch import Tensor

from newaconf.audio.read import AudioError, Clip, read_audio, to_samples
from newaconf.data.batching import sorted_batches
from newaconf.decode.ctc_greedy import ctc_greedy
from newaconf.errors import UserError
from newaconf.model.conformer import Encoded
from newaconf.model.device import choose_device, exact_convolutions
from newaconf.model.network import Model
from newaconf.model.padding import pad
from newaconf.progress import track
from newaconf.settings import require

logger = logging.getLogger(__name__)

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
    def transcribe(
        self, audio: Audio, sample_rate: int | None = ..., *, batch_size: int = ...
    ) -> Transcript: ...
    @overload
    def transcribe(
        self, audio: list[Any], sample_rate: int | None = ..., *, batch_size: int = ...
    ) -> list[Transcript]: ...
    def transcribe(
        self, audio: Audio | list[Any], sample_rate: int | None = None, *, batch_size: int = 32
    ) -> Transcript | list[Transcript]:
        """Transcribe a path, an array with its `sample_rate`, an `(array, rate)` pair, or a list of these.

        One clip that cannot be used raises `AudioError`. In a list it gets a transcript with an `error`,
        and the rest go on.
        """
        require(batch_size >= 1, "'batch_size' must be at least 1.")
        if isinstance(audio, list) or (isinstance(audio, tuple) and not _is_pair(audio)):
            results = dict(
                track(self._transcribe_all(audio, sample_rate, batch_size), "Transcribing", len(audio))
            )
            return [results[position] for position in range(len(audio))]
        (transcript,) = self._transcribe_batch([self._samples(audio, sample_rate)])
        if transcript.error:
            raise AudioError(transcript.error)
        return transcript

    @torch.no_grad()
    def log_probs(self, audio: Audio, sample_rate: int | None = None) -> Tensor:
        """The CTC head's output for one clip: a CPU tensor [frames, pieces + 1], blank last."""
        encoded = self._encode([self._samples(audio, sample_rate)])
        return self.model.ctc_log_probs(encoded.frames[0, : int(encoded.lengths[0])]).cpu()

    def _transcribe_all(
        self, clips: Sequence[Any], sample_rate: int | None, batch_size: int
    ) -> Iterator[tuple[int, Transcript]]:
        """Each clip's position and transcript, in the order in which they are finished."""
        pool: dict[int, Tensor] = {}
        pooled_samples = 0
        for position, audio in enumerate(clips):
            try:
                pool[position] = self._samples(audio, sample_rate)
                pooled_samples += len(pool[position])
            except AudioError as error:
                logger.warning("%s", error)
                yield position, Transcript("", str(error))
            if pooled_samples >= _POOL_SECONDS * self.sample_rate or position == len(clips) - 1:
                yield from self._transcribe_pool(pool, batch_size)
                pool, pooled_samples = {}, 0

    def _transcribe_pool(
        self, pool: Mapping[int, Tensor], batch_size: int
    ) -> Iterator[tuple[int, Transcript]]:
        positions = list(pool)
        seconds = [len(samples) / self.sample_rate for samples in pool.values()]
        for batch in sorted_batches(seconds, MAX_CLIP_SECONDS, batch_size):
            members = [positions[index] for index in batch]
            yield from zip(members, self._transcribe_batch([pool[member] for member in members]), strict=True)

    @torch.no_grad()
    def _transcribe_batch(self, clips: Sequence[Tensor]) -> list[Transcript]:
        encoded = self._encode(clips)
        pieces = ctc_greedy(self.model.ctc_log_probs(encoded.frames), encoded.lengths)
        finite = encoded.frames.sum((1, 2)).isfinite().tolist()
        return [
            Transcript(self.model.tokenizer.decode(ids)) if sound else Transcript("", _OVERFLOW)
            for ids, sound in zip(pieces, finite, strict=True)
        ]

    def _encode(self, clips: Sequence[Tensor]) -> Encoded:
        with exact_convolutions():
            return self.model(*pad(clips, self.model.device))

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
