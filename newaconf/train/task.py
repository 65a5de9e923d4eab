"""What the training loop asks of a model, whatever its kind."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from newaconf.audio.read import Samples
from newaconf.model.base import AcousticModel
from newaconf.train.config import TrainConfig

Targets = NDArray[np.int32]


class Batch(NamedTuple):
    """On the host, so that a step can read its lengths without waiting for the device."""

    audio: Tensor  # [batch, samples]
    lengths: Tensor  # [batch]
    targets: Tensor  # [batch, pieces]
    target_lengths: Tensor  # [batch]


class Task(nn.Module, ABC):
    """A model with its loss. The parts that the settings freeze learn nothing, not even statistics."""

    def __init__(self, model: AcousticModel, config: TrainConfig) -> None:
        super().__init__()
        self.model, self.config = model, config
        model.set_dropout(config.dropout)
        self._frozen = config.freeze.parts(model.parts.stem, model.parts.layers)
        for part in self._frozen:
            part.requires_grad_(False)

    def train(self, mode: bool = True) -> "Task":
        super().train(mode)
        for part in self._frozen:
            part.eval()
        return self

    @abstractmethod
    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """The weighted terms of the loss, each summed over the clips, so that batches add up to a step."""

    @abstractmethod
    def targets(self, text: str) -> Targets:
        """What the model should emit for a normalised transcript. It is empty if that is."""

    @abstractmethod
    def why_unfit(self, samples: int, targets: Targets) -> str | None:
        """Why the model cannot learn these targets from a clip of this length, if it cannot."""

    def why_inaudible(self, samples: int) -> str | None:
        """Why the model cannot transcribe a clip of this length, if it cannot."""
        return None

    @abstractmethod
    def transcribe(self, clips: list[Samples]) -> dict[str, list[str]]:
        """Greedy transcripts from each head."""

    def prefer(self, head: str) -> None:
        """Make `head` the one that decodes by default."""
