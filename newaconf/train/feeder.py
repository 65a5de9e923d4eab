"""The audio and targets of each step, made ready while the step before it runs."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch

from newaconf.audio.augment import Augmenter
from newaconf.model.padding import pad
from newaconf.read_ahead import read_ahead
from newaconf.train.examples import Corpus
from newaconf.train.processes import Processes
from newaconf.train.task import Batch, Task

_HOST = torch.device("cpu")
# On a CPU the step itself has a use for every core.
_THREADS_FOR_A_GPU = 4


class Step(NamedTuple):
    """This process's part of a step. `clips` counts those of all processes."""

    batches: Sequence[Batch]
    clips: int


class Feeder:
    def __init__(self, corpus: Corpus, augmenter: Augmenter, task: Task, processes: Processes) -> None:
        self._corpus, self._augmenter, self._task, self._processes = corpus, augmenter, task, processes
        self._for_gpu = processes.device.type == "cuda"

    def steps(self, planned: Sequence[list[list[int]]], epoch: int) -> Iterator[Step]:
        """The steps that `Schedule.steps` planned."""
        return read_ahead(partial(self._step, epoch), planned, _THREADS_FOR_A_GPU if self._for_gpu else 1)

    def _step(self, epoch: int, batches: list[list[int]]) -> Step:
        mine = [self._batch(self._processes.my_part(items), epoch) for items in batches]
        return Step(mine, sum(map(len, batches)))

    def _batch(self, items: Sequence[int], epoch: int) -> Batch:
        audio, targets = [], []
        for item in items:
            example = self._corpus.train[self._augmenter.clip_of(item)]
            samples = self._corpus.audio.read(example.clip)
            changed = self._augmenter.apply(samples, item, epoch)
            # A change of tempo may leave too few frames for the text, or pass Whisper's window.
            fits = not self._task.why_unfit(len(changed), example.targets)
            audio.append(torch.from_numpy(changed if fits else samples))
            targets.append(torch.from_numpy(example.targets).long())
        tensors = (*pad(audio, _HOST), *pad(targets, _HOST))
        return Batch(*(tensor.pin_memory() if self._for_gpu else tensor for tensor in tensors))
