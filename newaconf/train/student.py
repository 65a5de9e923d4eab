"""The second half of distillation: a student learns the transcripts, and to predict its teacher's states."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from newaconf.data import record_clips
from newaconf.model import AcousticModel, ConformerModel, CtcModel, Encoded, padding_mask, spec_augment
from newaconf.train.config import TrainConfig
from newaconf.train.dataset import AudioDataset, Manifests, TrainingData
from newaconf.train.distributed import Processes
from newaconf.train.objective import Objective
from newaconf.train.run_folder import RunFolder
from newaconf.train.tasks import Batch, CtcTask, Task
from newaconf.train.teacher import Teacher, TeacherStates, Teaching
from newaconf.train.voices import frames_at, vary_voices
from newaconf.utils.errors import require

logger = logging.getLogger(__name__)

# Unless `epochs` is set, a student hears about this much speech in all, within these bounds.
_HOURS_TO_HEAR = 108
_FEWEST_EPOCHS, _MOST_EPOCHS = 4, 100


class Distillation(Objective):
    """The objective of a student, whose teacher labels the recordings before the first step."""

    preset = "student"

    def __init__(self, teaching: Teaching) -> None:
        super().__init__()
        self._teaching = teaching

    def open(self, folder: RunFolder, processes: Processes) -> dict[str, object]:
        self._teacher = Teacher(self._teaching, folder.teacher, processes)
        self.texts = [self._teacher.alphabet]
        return self._teacher.inputs()

    def add_clips(self, task: Task, data: TrainingData, manifests: Manifests, deadline: float) -> bool:
        taught = self._teacher.teach(data, manifests, task, deadline)
        del self._teacher  # It can take gigabytes.
        if not taught:
            logger.warning("Stopped at the time limit, before the teacher had finished. Run again to resume.")
            return False
        labelled, unusable = taught
        data.train += labelled
        data.skipped += unusable
        task.configure(with_student_epochs(task.config, data))
        return True

    def _task_for(self, model: AcousticModel, config: TrainConfig) -> Task:
        """No score of the student may use the teacher's training clips."""
        student = model.as_a(CtcModel, "Being a student")
        require(not config.cache.enabled, "A student cannot train from a cache. Start from a Conformer.")
        student.trained_on = record_clips([], student.trained_on, self._teacher.model.trained_on)
        return DistillationTask(student, config, self._teacher.states)


class DistillationTask(CtcTask):
    """Adds the squared error of a linear `projection` from the student's frames to the teacher's states.

    Unlike the teacher's probabilities, those do not tie the student to its pieces or to its frame rate.
    """

    def __init__(self, model: CtcModel, config: TrainConfig, states: TeacherStates) -> None:
        super().__init__(model, config)
        is_conformer = isinstance(model, ConformerModel)
        require(is_conformer or not config.vary_voices, "'vary_voices' needs a Conformer. Set it to false.")
        self.states = states
        # A w2v-BERT's frames come from layers that are narrower than its encoder.
        width = model.ctc_head.in_features if model.ctc_head else model.parts.width
        self.projection = nn.Linear(width, states.width)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        if not self.config.vary_voices:
            return super().forward(batch)
        assert batch.teacher_states is not None
        model, warps = cast(ConformerModel, self.model), []

        def augment(features: Tensor, lengths: Tensor) -> Tensor:
            features, times = vary_voices(features, lengths)
            warps.append(times)
            return spec_augment(features, lengths, self.config.spec_augment)

        tensors = batch.inputs, batch.lengths, batch.teacher_states
        audio, lengths, states = (each.to(model.device, non_blocking=True) for each in tensors)
        encoded = model(audio, lengths, augment)

        # The teacher's states follow the features through their drifts in tempo.
        factor, frames = model.config.encoder.subsampling_factor, states.shape[1]
        states = frames_at(states, warps[0][:, ::factor][:, :frames] / factor)
        states = states.masked_fill(padding_mask(encoded.lengths, frames)[..., None], 0)
        return self.losses(batch._replace(teacher_states=states), encoded, model.frame_count(batch.lengths))

    def losses(self, batch: Batch, encoded: Encoded, frame_counts: Tensor) -> dict[str, Tensor]:
        losses = super().losses(batch, encoded, frame_counts)
        assert batch.teacher_states is not None
        wanted = batch.teacher_states.to(self.model.device, non_blocking=True)
        predicted = self.projection(encoded.frames[:, : wanted.shape[1]])  # Any further frame is padding.
        errors = (predicted.float() - wanted).square().mean(-1)
        return losses | {"teacher": self.config.teacher_weight * (errors * wanted.any(-1)).sum()}


def with_student_epochs(config: TrainConfig, data: TrainingData) -> TrainConfig:
    hours = sum(example.seconds for example in data.train) / 3600
    epochs = min(max(round(_HOURS_TO_HEAR / hours), _FEWEST_EPOCHS), _MOST_EPOCHS)
    return replace(config, epochs=config.epochs or epochs)


class StudentDataset(AudioDataset):
    """The student hears augmented audio and the teacher heard it plain, so its states are moved in time."""

    _task: DistillationTask

    def batch(self, numbers: Sequence[int], epoch: int, device: torch.device) -> Batch:
        batch, model = super().batch(numbers, epoch, device), self._task.model
        frames = model.frame_count(batch.inputs.shape[1])
        states = np.zeros((len(numbers), frames, self._task.states.width), np.float32)
        for row, number, samples in zip(states, numbers, batch.lengths.tolist(), strict=True):
            self._fill(row[: model.frame_count(samples)], number, epoch, samples)
        pinned = batch.inputs.is_pinned()
        tensor = torch.from_numpy(states)
        return batch._replace(teacher_states=tensor.pin_memory() if pinned else tensor)

    def _fill(self, row: NDArray[np.float32], number: int, epoch: int, samples: int) -> None:
        """Interpolate the teacher's states at each of the student's frames in `row` [frames, width]."""
        example, teacher = self._data.train[self._augmenter.clip_of(number)], self._task.states
        states = teacher.read(example.clip)
        seconds = (np.arange(len(row)) + 0.5) * self._task.model.frame_seconds
        if samples != round(example.seconds * self._data.audio.sample_rate):
            seconds = self._augmenter.original_times(seconds, number, epoch)
        is_heard = (seconds >= 0) & (seconds < len(states) * teacher.frame_seconds)
        positions = (seconds[is_heard] / teacher.frame_seconds - 0.5).clip(min=0)
        before = positions.astype(int)
        after, share = (before + 1).clip(max=len(states) - 1), (positions - before).astype(np.float32)
        row[is_heard] = states[before] + share[:, None] * (states[after] - states[before])
