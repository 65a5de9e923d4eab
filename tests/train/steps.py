"""Training steps and their batches, without a corpus."""

import torch

from newaconf.model import SpecAugmentConfig, pad
from newaconf.train import Batch, CtcTask, MicroBatches, OptimizerConfig, Processes, TrainConfig, TrainStep

CPU = torch.device("cpu")
UNMASKED = TrainConfig(
    dropout=0,
    spec_augment=SpecAugmentConfig(frequency_masks=0, time_masks=0),
    optimiser=OptimizerConfig(max_gradient_norm=1e9),
)


def make_train_step(model, config=UNMASKED, processes=None):
    return TrainStep(CtcTask(model, config), processes or Processes(model.device))


def make_batches(*batches):
    """Each batch is a list of (samples, pieces)."""

    def collate(clips):
        audio, pieces = ([torch.as_tensor(each) for each in column] for column in zip(*clips, strict=True))
        return Batch(*pad(audio, CPU), *pad(pieces, CPU))

    return MicroBatches([collate(clips) for clips in batches], sum(map(len, batches)))


def make_merged(*batches):
    """Batches of one size, in one pass."""
    step = make_batches([clip for batch in batches for clip in batch])
    return step._replace(mine=[step.mine[0]._replace(merged=len(batches))])


def first_gradient(train_step, step):
    """The loss, and then AdamW's momentum, which after one step is a multiple of the gradient."""
    loss = train_step(step, 1e-3)
    return torch.cat(
        [loss[None], *(each["exp_avg"].flatten() for each in train_step.optimizers[0].state.values())]
    )
