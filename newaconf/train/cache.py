"""Training on a frozen encoder's output, which is computed once for each clip and kept on disk."""

import hashlib
import logging
import math
import shutil
import time
import zlib
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from newaconf.audio import Augmenter, Samples
from newaconf.model import CtcModel, exact_float32, pad
from newaconf.train.dataset import Dataset, Example, TrainingData, collate
from newaconf.train.distributed import Processes
from newaconf.train.tasks import Batch, CtcTask, Targets, summed_loss
from newaconf.utils.errors import UserError
from newaconf.utils.files import cache_folder, write_atomically
from newaconf.utils.progress import track

logger = logging.getLogger(__name__)

# Unless `cache.copies` is set, a run makes as many copies as come to this much audio, up to the maximum.
_SECONDS_TO_ENCODE = 3 * 3600
_MAX_DEFAULT_COPIES = 3
# The optimizer, reading and scoring make training this much slower than its forward and backward passes.
_TRAINING_OVERHEAD = 1.5


class _Entry(NamedTuple):
    """A file of the cache, and the length of the audio that it encodes."""

    path: Path
    seconds: float


class CachedDataset(Dataset):
    """Items are hidden states [frames, width]. In each epoch a clip is one of its copies, drawn at random."""

    cached = True

    def __init__(self, data: TrainingData, task: CtcTask) -> None:
        self._data, self._task, self._config = data, task, task.config
        self._cache = FeatureCache(task.model, task.cached_layers)
        affordable = round(_SECONDS_TO_ENCODE / sum(example.seconds for example in data.train))
        copies = self._config.cache.copies or min(max(affordable, 1), _MAX_DEFAULT_COPIES)
        self._audio_of: dict[_Entry, Callable[[], Samples]] = {}
        self._train = [
            [self._add_entry(partial(self._make_copy, example, copy)) for copy in range(copies)]
            for example in track(data.train, "Looking in the cache")
        ]
        self._dev = [self._add_entry(partial(data.audio.read, each.clip)) for each in data.dev]
        self._entries_of_epoch = lru_cache(maxsize=1)(self._draw_copies)

    def seconds(self, epoch: int) -> list[float]:
        return [entry.seconds for entry in self._entries_of_epoch(epoch)]

    def item(self, number: int, epoch: int) -> tuple[Tensor, Targets]:
        config, random = self._config.cache, self._random(epoch, number)
        entries, targets = self._entries_of_epoch(epoch), self._data.train[number].targets
        states = self._cache.read(entries[number].path)

        # Stretch in time by repeating or dropping frames, if enough of them are left for the text.
        speed = 1 + random.uniform(-1, 1) * config.stretch
        # A tenth of a second is taken off, since the model rounds its lengths in its own way.
        samples = int((entries[number].seconds / speed - 0.1) * self._data.audio.sample_rate)
        if config.stretch and samples > 0 and not self._task.why_untrainable(samples, targets):
            positions = np.arange(random.random(), len(states), speed).astype(int)
            states = states[positions.clip(max=len(states) - 1)]

        # Add some of another clip, centred, and looped to this one's length.
        if config.mix:
            other = self._cache.read(entries[random.integers(len(entries))].path).float()
            looped = (torch.arange(len(states)) + int(random.integers(len(other)))) % len(other)
            states = (other - other.mean(0))[looped].mul_(random.uniform(0, config.mix)).add_(states)
        return states, targets

    def dev_input(self, number: int) -> Tensor:
        return self._cache.read(self._dev[number].path)

    def fill(self, epochs: int, deadline: float, processes: Processes) -> bool:
        """Encode what the cache lacks, and return False if the time runs out first.

        It begins by saying how long that will take, and how long the `epochs` of training after it will.
        """
        missing = processes.on_first(
            lambda: [entry for entry in self._audio_of if not self._cache.holds(entry.path)]
        )
        processes.on_first(lambda: self._estimate_costs(missing, epochs))
        for entry in track(processes.my_part(missing), "Encoding"):
            self._cache.write(entry.path, self._cache.encode(self._audio_of[entry]()))
            if time.monotonic() >= deadline and entry is not missing[-1]:
                return all(processes.gather(False))
        return all(processes.gather(True))

    def _add_entry(self, audio: Callable[[], Samples]) -> _Entry:
        samples = audio()
        entry = _Entry(self._cache.path(samples), len(samples) / self._data.audio.sample_rate)
        self._audio_of[entry] = audio
        return entry

    def _make_copy(self, example: Example, copy: int) -> Samples:
        """Copy 0 is the clip itself. The others are seeded by its sound, so later runs find them too."""
        audio = self._data.audio
        samples = audio.read(example.clip)
        if copy == 0:
            return samples
        seed = zlib.crc32(samples.tobytes())
        augmenter = Augmenter(
            self._config.augmentation, [example.seconds], seed, self._data.noise, audio.sample_rate
        )
        augmented = augmenter.apply(samples, 0, copy)
        return samples if self._task.why_untrainable(len(augmented), example.targets) else augmented

    def _draw_copies(self, epoch: int) -> list[_Entry]:
        random = self._random(epoch)
        return [copies[random.integers(len(copies))] for copies in self._train]

    def _random(self, *key: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self._config.seed, spawn_key=[0, *key]))

    def _estimate_costs(self, missing: Sequence[_Entry], epochs: int) -> None:
        """Time a clip of middling length on this machine, log what follows, and check the disk's room."""
        example = sorted(self._data.train, key=lambda each: each.seconds)[len(self._data.train) // 2]
        samples = self._data.audio.read(example.clip)
        states = self._cache.encode(samples)  # The first call also prepares the weights.
        clips = max(round(self._config.batch_seconds / example.seconds), 1)
        batch = collate([(states, example.targets)] * clips, self._task.model.device, cached=True)
        # These are the seconds of work for a second of audio.
        encoding = _seconds_taken(lambda: self._cache.encode(samples)) / example.seconds
        training = (
            min(_seconds_taken(lambda: self._dry_run(batch)) for _ in range(2)) / clips / example.seconds
        )

        missing_seconds = sum(entry.seconds for entry in missing)
        needed_bytes = missing_seconds * states.nbytes / example.seconds
        self._cache.require_room(needed_bytes)
        logger.info(
            "Encoding %d of %d clips and copies, which the cache lacks: about %d min, and %.1f GB in %s. "
            "Then about %d min of training on the cache.",
            len(missing),
            len(self._audio_of),
            math.ceil(missing_seconds * encoding / 60),
            math.ceil(needed_bytes / 1e8) / 10,
            self._cache.folder,
            math.ceil(_TRAINING_OVERHEAD * epochs * sum(self.seconds(0)) * training / 60),
        )

    def _dry_run(self, batch: Batch) -> None:
        """Do a step's work, with no weight or statistic changed."""
        self._task.eval()
        for module in self._task.modules():
            if isinstance(module, torch.nn.LSTM):  # cuDNN has its gradient only in training mode.
                module.train()
        summed_loss(self._task(batch)).backward()
        self._task.zero_grad()


def _seconds_taken(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


class FeatureCache:
    """The hidden states after the lowest `layers` of a model, in a file for each clip.

    A file is named by the clip's samples and its folder by those layers' weights. So any run with the same
    encoder finds it, and nothing in the cache is ever stale.
    """

    def __init__(self, model: CtcModel, layers: int) -> None:
        self._model, self._layers = model, layers
        self.folder = cache_folder() / "features" / model.lower_fingerprint(layers)[:32]

    def path(self, samples: Samples) -> Path:
        return self.folder / f"{hashlib.sha256(samples.tobytes()).hexdigest()[:32]}.safetensors"

    def holds(self, path: Path) -> bool:
        """A file that was cut short, by a copy or a power cut, counts as missing."""
        try:
            with safetensors.safe_open(path, "pt"):
                return True
        except (OSError, safetensors.SafetensorError):
            return False

    def encode(self, samples: Samples) -> Tensor:
        """Return the hidden states as float16 [frames, width], on the host."""
        with torch.no_grad(), exact_float32():
            audio, lengths = pad([torch.from_numpy(samples)], self._model.device)
            states, lengths = self._model.eval().encode_lower(audio, lengths, self._layers)
        return states[0, : int(lengths[0])].half().cpu().contiguous()

    def write(self, path: Path, states: Tensor) -> None:
        write_atomically(path, safetensors.torch.save({"states": states}))

    def read(self, path: Path) -> Tensor:
        try:
            return safetensors.torch.load(path.read_bytes())["states"]
        except (OSError, safetensors.SafetensorError):
            raise UserError(f"{path} has gone from the cache. Run again to resume.") from None

    def require_room(self, needed_bytes: float) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        free = shutil.disk_usage(self.folder).free
        if needed_bytes > free:
            raise UserError(
                f"The encoded clips need {needed_bytes / 1e9:.1f} GB in {self.folder}, and "
                f"{free / 1e9:.1f} GB are free. Make room, or set XDG_CACHE_HOME to a larger disk."
            )
