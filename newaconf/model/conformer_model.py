"""The Conformer family: a log-mel front end, a Conformer encoder, and CTC, RNN-T and danda heads."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor, nn

from newaconf.model.base import CtcModel, EncoderParts, Mask
from newaconf.model.conformer import ConformerEncoder, EncoderConfig
from newaconf.model.derived import is_intercepted
from newaconf.model.features import FrontendConfig, LogMel
from newaconf.model.heads import DandaHead, Head, Transducer, TransducerConfig
from newaconf.model.low_precision import HAS_FAST_INT8, Precision, current_precision, int8_works
from newaconf.model.padding import Encoded, Length, pad
from newaconf.model.weights import assign_weights, build_on_meta, hash_weights
from newaconf.text import IMPORTED_TEXT, TextConfig, Tokenizer
from newaconf.utils import settings
from newaconf.utils.errors import require
from newaconf.utils.settings import Share

_MAX_PARAMETERS = 2_000_000_000
_MIN_INT8_WIDTH = 192  # A narrower model gains a fifth at most, and is quick anyway.
_FLOATS_IN_A_STEP = 32  # torch's loops take this many at a time, with AVX-512.


@settings.section
class ConformerConfig:
    """Everything that is needed to rebuild a `ConformerModel` from its weights.

    A model has a CTC head, a transducer or both, and a danda head if it has a `danda_threshold`.
    `source_sha256` is the hash of the checkpoint from which the model was ported, if it was.
    """

    frontend: FrontendConfig = FrontendConfig()
    encoder: EncoderConfig = EncoderConfig()
    text: TextConfig = IMPORTED_TEXT
    ctc: bool = True
    transducer: TransducerConfig | None = None
    default_head: Head = "ctc"
    danda_threshold: Share | None = None
    source_sha256: str | None = None

    def __post_init__(self) -> None:
        require(self.default_head in self.heads, f"the model has no {self.default_head} head.")

    @property
    def heads(self) -> list[Head]:
        present: dict[Head, object] = {"ctc": self.ctc, "rnnt": self.transducer}
        return [head for head in present if present[head]]

    def trained(self, text: TextConfig, heads: Sequence[Head], transducer: TransducerConfig) -> Self:
        """The settings after training these `heads`. Any other is dropped, as it would no longer fit."""
        return replace(
            self,
            text=text,
            ctc="ctc" in heads,
            transducer=replace(self.transducer or transducer, start="zeros") if "rnnt" in heads else None,
            default_head="rnnt" if "rnnt" in heads else "ctc",
            danda_threshold=None,
        )


class ConformerModel(CtcModel):
    """A Conformer that was ported from NeMo or trained here."""

    NAME = "Conformer"
    FAMILY = None  # A config.json that names no family is a Conformer's.
    CONFIG = ConformerConfig

    config: ConformerConfig

    def __init__(self, config: ConformerConfig, tokenizer: Tokenizer) -> None:
        super().__init__(config, tokenizer)
        self.frontend = LogMel(config.frontend)
        self.encoder = ConformerEncoder(config.encoder, config.frontend.mels)
        width, pieces = config.encoder.width, len(tokenizer)
        if config.ctc:
            self.ctc_head = nn.Linear(width, pieces + 1)
        if config.transducer:
            self.transducer = Transducer(config.transducer, width, pieces)
        if config.danda_threshold is not None:
            self.danda_head = DandaHead(width, config.danda_threshold)

    @classmethod
    def untrained(cls, config: ConformerConfig, tokenizer: Tokenizer) -> Self:
        """A model with random weights. One that is too large to train is refused before it takes memory."""
        size = build_on_meta(lambda: cls(config, tokenizer), "This run").parameter_count()
        require(
            size <= _MAX_PARAMETERS,
            f"The model would have {size:,} parameters, and the most is {_MAX_PARAMETERS:,}. "
            "Lower its widths.",
        )
        return cls(config, tokenizer)

    @classmethod
    def from_weights(
        cls,
        config: ConformerConfig,
        tokenizer: Tokenizer,
        weights: Mapping[str, Tensor],
        source: object,
        stored_name: Callable[[str], str] = str,
    ) -> Self:
        """A model that holds exactly `weights`. `stored_name` gives their key for each of its own names."""
        model = build_on_meta(lambda: cls(config, tokenizer), source)
        return assign_weights(model, weights, source, stored_name)

    def encode(self, audio: Tensor, lengths: Tensor, mask: Mask | None = None) -> Encoded:
        if current_precision() != "fp32" and audio.is_cpu:
            clips = zip(audio, lengths.tolist(), strict=True)
            frames = self.encoder.encode_packed([self._features(clip[:length]) for clip, length in clips])
            return Encoded(frames, self.frame_count(lengths), frames)
        features, lengths = self.frontend(audio, lengths)
        return self.encoder(mask(features, lengths) if mask else features, lengths)

    def encode_clip(self, clip: Tensor, layer: int | None = None) -> Tensor:
        if layer is None:
            return super().encode_clip(clip)
        states, lengths = self.encode_lower(*pad([clip], self.device), layer)
        return states[0, : int(lengths[0])]

    def _features(self, clip: Tensor) -> Tensor:
        """From one clip [samples] to [1, frames, mels]. If it is too short, it gets one frame of zeros."""
        features, frames = self.frontend(clip[None], torch.tensor([len(clip)]))
        return features[:, : max(int(frames), 1)]

    @property
    def sample_rate(self) -> int:
        return self.config.frontend.sample_rate

    @property
    def takes_paragraphs(self) -> bool:
        """This subsampling marks a FastConformer, such as Parakeet, which is made for long clips."""
        return self.config.encoder.depthwise_subsampling

    @property
    def quickest_precision(self) -> Precision:
        gains = self.packs_in_int8 and self.config.encoder.width >= _MIN_INT8_WIDTH
        is_fast = gains and HAS_FAST_INT8 and self.device.type == "cpu"
        return "int8" if is_fast and not self._is_customised and int8_works() else "fp32"

    @property
    def _is_customised(self) -> bool:
        """Whether it runs a user's code, which expects one padded batch at a time."""
        ours = "newaconf.", "torch.nn.modules."
        return any(
            is_intercepted(each) or not type(each).__module__.startswith(ours) for each in self.modules()
        )

    @property
    def packs_in_int8(self) -> bool:
        """The values that are left over at the end of a loop get an activation that rounds differently."""
        return self.config.encoder.width % _FLOATS_IN_A_STEP == 0

    @property
    def frame_seconds(self) -> float:
        return self.config.frontend.hop * self.config.encoder.subsampling_factor / self.sample_rate

    def frame_count(self, samples: Length) -> Length:
        return self.encoder.subsampler.frame_count(self.frontend.frame_count(samples))

    @property
    def heads(self) -> list[Head]:
        return self.config.heads

    @property
    def default_head(self) -> Head:
        return self.config.default_head

    def set_default_head(self, head: Head) -> None:
        self.config = replace(self.config, default_head=head)

    @property
    def parts(self) -> EncoderParts:
        encoder = self.encoder
        return EncoderParts([encoder.subsampler, encoder.dropout], list(encoder.layers), encoder.config.width)

    def adapted(
        self, tokenizer: Tokenizer, text: TextConfig, heads: Sequence[Head], transducer: TransducerConfig
    ) -> Self:
        """A head that this model lacks starts from random weights."""
        return self.untrained(self.config.trained(text, heads, transducer), tokenizer)._start_from(self)

    def can_split(self, layers: int) -> bool:
        return layers > 0

    def lower_fingerprint(self, layers: int) -> str:
        lower = nn.ModuleList([self.frontend, self.encoder.subsampler, *self.parts.layers[:layers]])
        return hash_weights(lower.state_dict(), repr((self.config.frontend, self.config.encoder)).encode())

    def encode_lower(self, audio: Tensor, lengths: Tensor, layers: int) -> tuple[Tensor, Tensor]:
        x, lengths = self.encoder.subsample(*self.frontend(audio, lengths))
        return self.encoder.run_layers(x, lengths, stop=layers).frames, lengths

    def encode_upper(self, states: Tensor, lengths: Tensor, layers: int, mask: Mask | None = None) -> Encoded:
        return self.encoder.run_layers(mask(states, lengths) if mask else states, lengths, start=layers)
