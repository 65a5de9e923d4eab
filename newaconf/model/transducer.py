"""The RNN-T head (Graves, 2012): an LSTM over the pieces so far, and a joint with the encoder."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from newaconf.model.config import TransducerConfig
from newaconf.model.dropout import Dropout

State = tuple[Tensor, Tensor]  # The LSTM's, each [layers, batch, predictor width].


class Transducer(nn.Module):
    def __init__(self, config: TransducerConfig, encoder_width: int, pieces: int) -> None:
        super().__init__()
        self.config = config
        self.blank = pieces
        width = config.predictor_width
        self.embedding = nn.Embedding(pieces + 1, width)
        self.lstm = nn.LSTM(width, width, config.predictor_layers, batch_first=True)
        self.from_predictor = nn.Linear(width, config.joint_width)
        self.from_encoder = nn.Linear(encoder_width, config.joint_width)
        self.output = nn.Linear(config.joint_width, pieces + 1)
        self.dropout = Dropout()

    def predict(self, embedded: Tensor, state: State | None = None) -> tuple[Tensor, State]:
        """Embeddings [batch, steps, predictor width] to the joint's input [batch, steps, joint width]."""
        with torch.autocast(embedded.device.type, enabled=False):  # It is small, and rounding would add up.
            output, after = self.lstm(embedded, state)
        return self.from_predictor(self.dropout(output)), after

    def predict_targets(self, targets: Tensor) -> Tensor:
        """The joint's input before each of [batch, pieces] and after the last. The start is a zero vector."""
        return self.predict(functional.pad(self.embedding(targets), (0, 0, 1, 0)))[0]

    def join(self, heard: Tensor, predicted: Tensor) -> Tensor:
        """Logits [..., pieces + 1], blank last, from `from_encoder` and `predict`, which broadcast."""
        activation = getattr(torch, self.config.activation)
        return self.output(self.dropout(activation(heard + predicted)))
