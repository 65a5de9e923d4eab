"""A whole model: front end, encoder and heads, with the tokenizer that names their rows."""

from collections.abc import Callable, Mapping
from typing import Self

import torch
from torch import Tensor, nn

from newaconf.errors import UserError
from newaconf.model.config import ModelConfig
from newaconf.model.conformer import Conformer, Encoded
from newaconf.model.danda import DandaHead
from newaconf.model.frontend import Count, LogMel
from newaconf.model.transducer import Transducer
from newaconf.model.weights import hash_weights, refuse_faults
from newaconf.text.tokenizer import Tokenizer


class Model(nn.Module):
    def __init__(self, config: ModelConfig, tokenizer: Tokenizer) -> None:
        super().__init__()
        self.config = config
        self.tokenizer = tokenizer
        self.frontend = LogMel(config.frontend)
        self.encoder = Conformer(config.encoder, config.frontend.mels)
        width, pieces, threshold = config.encoder.width, len(tokenizer), config.danda_threshold
        self.ctc_head = nn.Linear(width, pieces + 1) if config.ctc else None
        self.transducer = Transducer(config.transducer, width, pieces) if config.transducer else None
        self.danda_head = None if threshold is None else DandaHead(width, threshold)

    @classmethod
    def outline(cls, config: ModelConfig, tokenizer: Tokenizer, source: object) -> Self:
        """A model with shapes but no values, so that nothing is allocated for unchecked sizes."""
        try:
            with torch.device("meta"):
                return cls(config, tokenizer)
        except (RuntimeError, TypeError, OverflowError):
            raise UserError(f"{source}: its configuration describes a model too large to exist.") from None

    @classmethod
    def from_weights(
        cls,
        config: ModelConfig,
        tokenizer: Tokenizer,
        weights: Mapping[str, Tensor],
        source: object,
        stored_name: Callable[[str], str] = str,
    ) -> Self:
        """A model that holds exactly `weights`, ready for inference. `source` is named in errors.

        `stored_name` gives the key in `weights` for each of the model's own names. Axes of size one may
        differ, since a convolution that is one frame wide is a linear layer.
        """
        model = cls.outline(config, tokenizer, source)
        slots = model.state_dict()
        _check_weights(weights, {stored_name(name): slot for name, slot in slots.items()}, source)
        filled = {
            name: weights[stored_name(name)].float().reshape(slot.shape) for name, slot in slots.items()
        }
        model.load_state_dict(filled, assign=True)
        return model.eval()

    @property
    def blank(self) -> int:
        return len(self.tokenizer)

    @property
    def device(self) -> torch.device:
        return self.frontend.window.device

    @property
    def sample_rate(self) -> int:
        return self.config.frontend.sample_rate

    @property
    def frame_seconds(self) -> float:
        """The time from one of the encoder's frames to the next."""
        return self.config.frontend.hop * self.config.encoder.subsampling_factor / self.sample_rate

    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())

    def fingerprint(self) -> str:
        return hash_weights(self.state_dict())

    def frame_count(self, samples: Count) -> Count:
        """The number of frames that the encoder gives for a clip."""
        return self.encoder.subsampler.frame_count(self.frontend.frame_count(samples))

    def set_dropout(self, probability: float) -> None:
        """Dropout is a setting of a training run, so it is not in the configuration and starts at zero."""
        for module in self.modules():
            if isinstance(module, nn.Dropout):
                module.p = probability

    def forward(self, audio: Tensor, lengths: Tensor) -> Encoded:
        """Encode audio [batch, samples] with lengths [batch]."""
        return self.encoder(*self.frontend(audio, lengths))

    def ctc_log_probs(self, frames: Tensor) -> Tensor:
        """Encoded frames [..., width] to float32 log-probabilities [..., pieces + 1], blank last."""
        if self.ctc_head is None:
            raise UserError("This model has no CTC head. Train one with `newaconf train --head hybrid`.")
        return self.ctc_head(frames).float().log_softmax(-1)


def _check_weights(found: Mapping[str, Tensor], expected: Mapping[str, Tensor], source: object) -> None:
    refuse_faults(
        found,
        source,
        missing=[name for name in expected if name not in found],
        unexpected=[name for name in found if name not in expected],
        misshapen=[
            f"{name} is {list(found[name].shape)}, not {list(tensor.shape)}"
            for name, tensor in expected.items()
            if name in found and found[name].squeeze().shape != tensor.squeeze().shape
        ],
    )
