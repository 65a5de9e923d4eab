"""What training minimises."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from newaconf.model.network import Model
from newaconf.model.padding import pad
from newaconf.model.spec_augment import spec_augment
from newaconf.train.config import TrainConfig
from newaconf.train.examples import Example
from newaconf.train.transducer_loss import transducer_loss


def batch_loss(model: Model, batch: Sequence[Example], config: TrainConfig) -> Tensor:
    """The loss summed over the clips of a batch, so that batches of any size add up to a step."""
    audio, audio_lengths = pad([torch.from_numpy(example.samples) for example in batch], model.device)
    targets, target_lengths = pad([torch.tensor(example.pieces) for example in batch], model.device)
    features, lengths = model.frontend(audio, audio_lengths)
    encoded = model.encoder(spec_augment(features, lengths, config.spec_augment), lengths)

    def ctc(frames: Tensor) -> Tensor:
        log_probs = model.ctc_log_probs(frames).transpose(0, 1)
        return functional.ctc_loss(log_probs, targets, encoded.lengths, target_lengths, model.blank, "sum")

    losses = []
    if model.ctc_head:
        final, weight = ctc(encoded.frames), config.intermediate_ctc_weight
        losses.append(final.lerp(ctc(encoded.halfway), weight) if weight else final)
    if model.transducer:
        losses.append(
            transducer_loss(model.transducer, encoded.frames, encoded.lengths, targets, target_lengths)
        )
    return (
        losses[0] if len(losses) == 1 else config.ctc_weight * losses[0] + (1 - config.ctc_weight) * losses[1]
    )
