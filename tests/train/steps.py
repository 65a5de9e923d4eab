"""Steppers and their steps, without a corpus."""

import torch

from newaconf.model.padding import pad
from newaconf.model.spec_augment import SpecAugmentConfig
from newaconf.train.config import OptimiserConfig, TrainConfig
from newaconf.train.ctc_task import CtcTask
from newaconf.train.dataset import Step
from newaconf.train.processes import Processes
from newaconf.train.stepper import Stepper
from newaconf.train.task import Batch

CPU = torch.device("cpu")
UNMASKED = TrainConfig(
    dropout=0,
    spec_augment=SpecAugmentConfig(frequency_masks=0, time_masks=0),
    optimiser=OptimiserConfig(max_gradient_norm=1e9),
)


def make_stepper(model, config=UNMASKED, processes=None):
    return Stepper(CtcTask(model, config), processes or Processes(model.device))


def make_step(*batches):
    """Each batch is a list of (samples, pieces)."""

    def collate(clips):
        audio, pieces = ([torch.as_tensor(each) for each in column] for column in zip(*clips, strict=True))
        return Batch(*pad(audio, CPU), *pad(pieces, CPU))

    return Step([collate(clips) for clips in batches], sum(map(len, batches)))


def first_gradient(stepper, step):
    """The loss, and then AdamW's momentum, which after one step is a multiple of the gradient."""
    loss = stepper.step(step, 1e-3)
    return torch.cat(
        [loss[None], *(each["exp_avg"].flatten() for each in stepper.optimisers.each[0].state.values())]
    )
