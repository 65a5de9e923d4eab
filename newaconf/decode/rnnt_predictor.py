"""An RNN-T's predictor, one piece at a time, in the form that decoding needs."""

import torch
from torch import Tensor
from torch.nn.functional import linear

from newaconf.model import Transducer


class StepPredictor:
    """`Transducer.predict` for single steps. It holds until the weights change.

    A state is one row, so that one operation moves it to another hypothesis. It has the output for the
    joint, and then the hidden state and the cell of each layer. What a piece adds to the first layer's gates
    is looked up in a table, which saves nearly half of the products.
    """

    def __init__(self, transducer: Transducer) -> None:
        self._config, self._to_joint = transducer.config, transducer.from_predictor
        self._layers = transducer.lstm.all_weights
        weight, _, bias, _ = self._layers[0]
        self._gates_of_pieces = linear(transducer.embedding.weight, weight, bias)
        # Zeros come first, as in training, whatever greedy decoding feeds: scores must be probabilities.
        width = self._config.joint_width + 2 * len(self._layers) * self._config.predictor_width
        self.start = self._step(bias.new_zeros(1, width), bias)[0]

    def output(self, states: Tensor) -> Tensor:
        """What `Transducer.join` takes, [..., joint width], from states [..., state width]."""
        return states[..., : self._config.joint_width]

    def advance(self, states: Tensor, pieces: Tensor) -> Tensor:
        """The states [rows, state width] after one more piece each, [rows]."""
        return self._step(states, self._gates_of_pieces.index_select(0, pieces))

    def _step(self, states: Tensor, gates: Tensor) -> Tensor:
        before = states[:, self._config.joint_width :].split(self._config.predictor_width, dim=1)
        after: list[Tensor] = []
        for weights, hidden, cell in zip(self._layers, before[::2], before[1::2], strict=True):
            input_weight, hidden_weight, input_bias, hidden_bias = weights
            if after:
                gates = linear(after[-2], input_weight, input_bias)
            entry, forget, update, out = (
                linear(hidden, hidden_weight, hidden_bias).add_(gates).chunk(4, dim=1)
            )
            cell = forget.sigmoid() * cell + entry.sigmoid() * update.tanh()
            after += out.sigmoid() * cell.tanh(), cell
        return torch.cat((self._to_joint(after[-2]), *after), dim=1)
