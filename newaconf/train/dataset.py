"""From manifests to batches: every clip is checked before the first step, and read again in each epoch."""

import hashlib
import logging
import tempfile
import threading
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from newaconf.audio import AudioError, Augmenter, Clip, Noise, Samples, read_audio
from newaconf.data import (
    Utterance,
    gather_utterances,
    overlapping,
    overlapping_record,
    read_manifest,
    read_transcribed,
    with_path_from,
)
from newaconf.model import MAX_CLIP_SECONDS
from newaconf.train.distributed import Processes
from newaconf.train.tasks import Batch, Targets, Task
from newaconf.utils.progress import read_ahead, track

logger = logging.getLogger(__name__)

# Batches of one size that go through the network together. Each is a list of item numbers.
Pass = list[list[int]]

_MAX_STORED_BYTES = 2 << 30  # Nine hours at 16 kHz.
_LOADING_THREADS_FOR_A_GPU = 4  # On a CPU the step itself has a use for every core.
_BUCKET_BITS = 4  # This gives eight lengths to an octave, so that at most a ninth of a batch is added.
_IN_DEV = "it shares audio with a dev clip, whose score would be too good if it were trained on"
_TRAINED_ON = "the model to fine-tune or learn from was trained on it, so it cannot be a dev clip"


class Manifests(NamedTuple):
    """The clips that a run is given, before any of their audio has been read."""

    train: list[Utterance]
    dev: list[Utterance]
    noise: list[Utterance]

    @classmethod
    def read(cls, train: Sequence[Path], dev: Path, noise: Path | None) -> Self:
        """Training manifests after the first may be empty, as one of pseudo-labels sometimes is."""
        utterances = read_transcribed(train[0], "learn from")
        for path in train[1:]:
            utterances += read_manifest(path)
        dev_utterances = read_transcribed(dev, "score against")
        return cls(utterances, dev_utterances, gather_utterances([noise], Path()) if noise else [])


@dataclass(frozen=True, slots=True)
class Example:
    """A clip that can be trained on."""

    clip: Clip
    seconds: float
    targets: Targets


class SkipReason(Enum):
    UNUSABLE = auto()  # It cannot be read, or does not suit the model or the settings.
    IN_DEV = auto()  # A training clip that shares audio with a dev clip.
    TRAINED_ON = auto()  # A dev clip on which the pretrained model was trained.


class SkippedClip(NamedTuple):
    utterance: Utterance
    split: Literal["train", "dev"]
    error: str
    reason: SkipReason = SkipReason.UNUSABLE

    def row(self, folder: Path) -> dict[str, object]:
        """Return the clip's row for a manifest in `folder`."""
        return {**with_path_from(folder, self.utterance).row, "split": self.split, "error": self.error}


@dataclass
class TrainingData:
    """The clips of a run once they have been checked, and where their audio comes from."""

    audio: "AudioStore"
    noise: Noise
    train: list[Example] = field(default_factory=list)
    dev: list[Utterance] = field(default_factory=list)
    skipped: list[SkippedClip] = field(default_factory=list)

    def failed_dev_texts(self) -> list[str]:
        """Return the references of the dev clips that count in the score though they cannot be decoded."""
        failed = (each for each in self.skipped if each.split == "dev" and each.reason is SkipReason.UNUSABLE)
        return [each.utterance.text for each in failed]


def load_training_data(manifests: Manifests, task: Task, audio: "AudioStore") -> TrainingData:
    """Read every clip, and set aside those that cannot be used or would leak into the dev score."""
    data = TrainingData(audio, Noise([each.clip for each in manifests.noise], audio.sample_rate))
    skip = data.skipped.append

    dev_hashes: dict[int, set[bytes]] = defaultdict(set)  # By length, so that few clips need hashing.
    trained_on = overlapping_record([each.clip for each in manifests.dev], task.model.trained_on)
    for utterance, samples, is_trained_on in zip(
        manifests.dev, audio.read_all(manifests.dev), trained_on, strict=True
    ):
        if is_trained_on:
            skip(SkippedClip(utterance, "dev", f"{utterance.clip}: {_TRAINED_ON}", SkipReason.TRAINED_ON))
        elif isinstance(samples, AudioError):
            skip(SkippedClip(utterance, "dev", str(samples)))
        elif why := task.why_untranscribable(len(samples)):
            skip(SkippedClip(utterance, "dev", f"{utterance.clip}: {why}"))
        else:
            data.dev.append(utterance)
            dev_hashes[len(samples)].add(_hash(samples))

    in_dev = overlapping([each.clip for each in manifests.train], [each.clip for each in data.dev])
    for utterance, samples, overlaps in zip(
        manifests.train, audio.read_all(manifests.train), in_dev, strict=True
    ):
        if isinstance(samples, AudioError):
            skip(SkippedClip(utterance, "train", str(samples)))
            continue
        example = Example(utterance.clip, len(samples) / audio.sample_rate, task.targets(utterance.text))
        if overlaps or (len(samples) in dev_hashes and _hash(samples) in dev_hashes[len(samples)]):
            skip(SkippedClip(utterance, "train", f"{utterance.clip}: {_IN_DEV}", SkipReason.IN_DEV))
        elif why := _why_unusable(example, len(samples), task):
            skip(SkippedClip(utterance, "train", f"{utterance.clip}: {why}"))
        else:
            data.train.append(example)
    return data


def _hash(samples: Samples) -> bytes:
    return hashlib.sha256(samples.tobytes()).digest()


def _why_unusable(example: Example, samples: int, task: Task) -> str | None:
    shortest, longest = task.config.min_clip_seconds, task.config.max_clip_seconds
    if not len(example.targets):
        return "its transcript is empty once normalised"
    if not shortest <= example.seconds <= longest:
        limits = f"min_clip_seconds and max_clip_seconds allow {shortest:g} to {longest:g}"
        return f"it lasts {example.seconds:.2f} s, and {limits}"
    return task.why_untrainable(samples, example.targets)


class AudioStore:
    """Reads clips, and keeps the first hours of them decoded in a temporary file. Threads may share it.

    Decoding can cost as much as training a small model. Clips that do not fit are decoded each time.
    """

    def __init__(self, sample_rate: int) -> None:
        self.sample_rate = sample_rate
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._lock = threading.Lock()
        self._spans: dict[Clip, tuple[int, int]] = {}  # A clip's first byte, and its number of samples.
        self._end = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def read(self, clip: Clip) -> Samples:
        with self._lock:
            if clip in self._spans:
                start, length = self._spans[clip]
                samples = np.empty(length, np.float32)
                self._file.seek(start)
                self._file.readinto(samples.data)
                return samples
        samples = read_audio(clip, self.sample_rate, MAX_CLIP_SECONDS, whole=True)
        with self._lock:
            if not self._file.closed and self._end + samples.nbytes <= _MAX_STORED_BYTES:
                self._keep(clip, samples)
        return samples

    def read_all(self, utterances: Sequence[Utterance]) -> Iterator[Samples | AudioError]:
        """Yield the samples of each utterance, or its error. Several threads do the reading."""

        def read(utterance: Utterance) -> Samples | AudioError:
            try:
                return self.read(utterance.clip)
            except AudioError as error:
                return error

        return track(read_ahead(read, utterances, torch.get_num_threads()), "Reading audio", len(utterances))

    def _keep(self, clip: Clip, samples: Samples) -> None:
        try:
            self._file.seek(self._end)
            self._file.write(samples.tobytes())
            self._file.flush()
        except OSError as error:
            # The whole file is given up, since the checkpoints may need room on the same disk.
            self._spans.clear()
            with suppress(OSError):
                self._file.close()
            logger.warning(
                "%s: %s. Audio will be decoded in each epoch, which is slower. Set TMPDIR to a larger disk.",
                tempfile.gettempdir(),
                error.strerror,
            )
        else:
            self._spans[clip] = self._end, len(samples)
            self._end += samples.nbytes


class MicroBatches(NamedTuple):
    """The batches whose gradients add up to one step."""

    mine: Sequence[Batch]  # This process's part of each batch.
    total_clips: int  # In the parts of all processes.


class Dataset(ABC):
    """Numbered items, which follow from the seed and the epoch alone, so that a run can resume."""

    cached = False  # Whether the inputs are a frozen encoder's output, and not samples.

    @abstractmethod
    def seconds(self, epoch: int) -> list[float]:
        """Return the length of each item, on which batches are planned."""

    @abstractmethod
    def item(self, number: int, epoch: int) -> tuple[Tensor, Targets]:
        """Return the input and the targets of one item."""

    @abstractmethod
    def dev_input(self, number: int) -> Tensor:
        """Return the input of one dev clip, which is never augmented."""

    def batch(self, numbers: Sequence[int], epoch: int, device: torch.device) -> Batch:
        return collate([self.item(number, epoch) for number in numbers], device, cached=self.cached)

    def load_steps(
        self, planned: Sequence[list[Pass]], epoch: int, processes: Processes
    ) -> Iterator[MicroBatches]:
        """Yield the batches of each planned step, loaded while the one before runs."""
        load = partial(self.load_step, epoch=epoch, processes=processes)
        if processes.device.type != "cpu":
            return read_ahead(load, planned, _LOADING_THREADS_FOR_A_GPU)
        # On a CPU, a second thread must not compute with torch, as cached items do. OpenMP would count more
        # threads than cores, and put the step's own to sleep between operations.
        return map(load, planned) if self.cached else read_ahead(load, planned, 1)

    def load_step(self, passes: list[Pass], epoch: int, processes: Processes) -> MicroBatches:
        mine = []
        for batches in passes:
            numbers = [number for batch in batches for number in processes.my_part(batch)]
            mine.append(self.batch(numbers, epoch, processes.device)._replace(merged=len(batches)))
        return MicroBatches(mine, total_clips=sum(len(batch) for batches in passes for batch in batches))


class AudioDataset(Dataset):
    """Items are samples [time], augmented afresh in each epoch."""

    def __init__(self, data: TrainingData, task: Task) -> None:
        self._data, self._task = data, task
        seconds, config = [example.seconds for example in data.train], task.config
        self._augmenter = Augmenter(
            config.augmentation, seconds, config.seed, data.noise, data.audio.sample_rate
        )

    def seconds(self, epoch: int) -> list[float]:
        return self._augmenter.seconds(epoch)

    def item(self, number: int, epoch: int) -> tuple[Tensor, Targets]:
        example = self._data.train[self._augmenter.clip_of(number)]
        samples = self._data.audio.read(example.clip)
        augmented = self._augmenter.apply(samples, number, epoch)
        # A change of tempo may leave too few frames for the text, or pass Whisper's window.
        fits = not self._task.why_untrainable(len(augmented), example.targets)
        return torch.from_numpy(augmented if fits else samples), example.targets

    def dev_input(self, number: int) -> Tensor:
        return torch.from_numpy(self._data.audio.read(self._data.dev[number].clip))


def collate(items: Sequence[tuple[Tensor, Targets]], device: torch.device, *, cached: bool) -> Batch:
    """Pad items into a batch on the host, from which `device` will take it."""
    time = max(len(inputs) for inputs, _ in items)
    if device.type != "cpu":
        time = bucket_length(time)
    pieces, pinned = max(len(targets) for _, targets in items), device.type == "cuda"
    inputs, lengths = _pad([inputs.numpy() for inputs, _ in items], time, pinned)
    targets, target_lengths = _pad([targets.astype(np.int64) for _, targets in items], pieces, pinned)
    return Batch(inputs, lengths, targets, target_lengths, cached)


def bucket_length(length: int) -> int:
    """Round up to one of a few lengths, since cuDNN and cuFFT make a plan for each shape that is new."""
    return length + -length % (1 << max(length.bit_length() - _BUCKET_BITS, 0))


def _pad(sequences: Sequence[np.ndarray], time: int, pinned: bool) -> tuple[Tensor, Tensor]:
    """From arrays [time, ...] to [batch, time, ...] and lengths [batch], without torch's threads.

    `pinned` memory can be copied to a GPU while that is busy.
    """
    lengths = torch.tensor([len(sequence) for sequence in sequences])
    array = np.zeros((len(sequences), time, *sequences[0].shape[1:]), sequences[0].dtype)
    for row, sequence in zip(array, sequences, strict=True):
        row[: len(sequence)] = sequence
    padded = torch.from_numpy(array)
    return (padded.pin_memory(), lengths.pin_memory()) if pinned else (padded, lengths)
