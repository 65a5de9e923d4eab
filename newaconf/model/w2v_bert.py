"""The w2v-BERT family: the lower layers of a multilingual encoder, and a small head that learns a language.

The encoder is w2v-BERT 2.0's (Seamless Communication, 2023), a Conformer with causal convolutions.
Throughout, `x` is [batch, frames, width] and `padding` is [batch, frames].
"""

import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from newaconf.model.base import CONFIG_FILE, WEIGHTS_FILE, CtcModel, EncoderParts, Mask
from newaconf.model.conformer import (
    ConformerLayer,
    DepthwiseConv,
    EncoderConfig,
    MaskedBatchNorm,
    position_encoding,
    without_float16,
)
from newaconf.model.cpu_kernels import Dropout
from newaconf.model.features import standardise
from newaconf.model.fused_attention import fused_attention
from newaconf.model.heads import Head, TransducerConfig
from newaconf.model.low_precision import (
    HAS_INT8,
    Linear,
    Precision,
    current_precision,
    int8_works,
    project,
    use_precision,
)
from newaconf.model.padding import Encoded, Length, pad, padding_mask
from newaconf.model.transformers_folder import names_ctc
from newaconf.model.weights import (
    MAX_HEADS,
    MAX_LAYERS,
    assign_weights,
    build_on_meta,
    hash_weights,
    read_weights,
)
from newaconf.text import IMPORTED_TEXT, UNKNOWN, WORD_START, TextConfig, Tokenizer
from newaconf.utils import settings
from newaconf.utils.errors import require
from newaconf.utils.files import StrPath, read_json
from newaconf.utils.settings import NonNegativeInt, PositiveInt

_SAMPLE_RATE, _WINDOW, _HOP, _FFT_SIZE, _MELS = 16_000, 400, 160, 512, 80
_STACKED = 2  # The encoder reads this many frames of mels as one.
_HEAD_STRIDE = 2  # The head reads this many of the encoder's frames as one.
_NEW_HEAD = EncoderConfig(layers=2, width=192, feed_forward_factor=2, kernel_size=9, positions="rotary")
# Higher layers serve the pre-training task, and say less about the sounds. Of 24, layers 14 to 16 are read.
_KEPT_SHARE, _MIXED_LAYERS = 2 / 3, 3
# Local attention takes this many queries at a time, and lets them attend to this many frames around them.
_LOCAL_QUERIES, _LOCAL_KEYS = 128, 384


@settings.section
class W2vBertEncoderConfig:
    """Distances from a query to a key are told apart up to `left` frames back and `right` frames ahead."""

    layers: Annotated[int, Field(ge=1, le=MAX_LAYERS)]
    width: PositiveInt
    heads: Annotated[int, Field(ge=1, le=MAX_HEADS)]
    inner_width: PositiveInt
    kernel_size: PositiveInt
    left: NonNegativeInt
    right: NonNegativeInt

    def __post_init__(self) -> None:
        require(self.width % self.heads == 0, "'width' must divide by 'heads'.")


@settings.section
class W2vBertConfig:
    """The head reads the mean of the encoder's top `mixed_layers`. Until it is trained there is no `head`."""

    encoder: W2vBertEncoderConfig
    mixed_layers: int
    head: EncoderConfig | None = None
    text: TextConfig = IMPORTED_TEXT

    def __post_init__(self) -> None:
        require(1 <= self.mixed_layers <= self.encoder.layers, "'mixed_layers' must be from 1 to 'layers'.")
        require(not self.head or self.head.positions == "rotary", "The head's 'positions' must be rotary.")


class W2vBert(CtcModel):
    """A w2v-BERT encoder and its head. As released, it has no head and cannot transcribe."""

    NAME = "w2v-BERT"
    FAMILY = "w2v-bert"
    CONFIG = W2vBertConfig

    config: W2vBertConfig

    def __init__(self, config: W2vBertConfig, tokenizer: Tokenizer) -> None:
        super().__init__(config, tokenizer)
        self.encoder = W2vBertEncoder(config.encoder)
        if config.head:
            self._add_head(config.head)

    def _add_head(self, config: EncoderConfig) -> None:
        self.head = W2vBertHead(config, self.config.encoder.width)
        self.ctc_head = nn.Linear(config.width, self.blank + 1)

    def encode(self, audio: Tensor, lengths: Tensor, mask: Mask | None = None) -> Encoded:
        layers = self.config.encoder.layers
        return self.encode_upper(*self.encode_lower(audio, lengths, layers), layers, mask)

    def encode_clip(self, clip: Tensor, layer: int | None = None) -> Tensor:
        """The layers are the encoder's. Until a head is trained, the default is the mix that it will read."""
        if layer is None and self.heads:
            return super().encode_clip(clip)
        audio, lengths = pad([clip], self.device)
        if layer is None:
            states = self.encoder(audio, lengths, self.config.mixed_layers)
        elif layer == 0:
            states = self.encoder.stem(_kaldi_filterbank(audio, lengths))
        else:
            states = next(islice(self.encoder.layer_outputs(audio, lengths), layer - 1, None))
        return states[0, : _encoder_frame_count(len(clip))]

    def encode_lower(self, audio: Tensor, lengths: Tensor, layers: int) -> tuple[Tensor, Tensor]:
        mixed = self.config.mixed_layers
        if self.encoder.precision == "int8":
            # One clip at a time: rounding to 8 bits would turn a batch's tiny differences into large ones.
            clips = zip(audio, lengths[:, None], strict=True)
            each_clip = [self.encoder(clip[None, : int(length)], length, mixed)[0] for clip, length in clips]
            states, _ = pad(each_clip, audio.device)
        else:
            states = self.encoder(audio, lengths, mixed)
        return states, _encoder_frame_count(lengths)

    def encode_upper(self, states: Tensor, lengths: Tensor, layers: int, mask: Mask | None = None) -> Encoded:
        self.require_trained()
        with use_precision("fp32"):  # The head is too small to gain from less.
            return self.head(states, lengths, mask)

    def lower_fingerprint(self, layers: int) -> str:
        facts = self.config.encoder, self.config.mixed_layers, self.encoder.precision == "int8"
        return hash_weights(self.encoder.state_dict(), repr(facts).encode())

    @property
    def frame_seconds(self) -> float:
        return _STACKED * _HOP / _SAMPLE_RATE * _HEAD_STRIDE

    def frame_count(self, samples: Length) -> Length:
        return (_encoder_frame_count(samples) + _HEAD_STRIDE - 1) // _HEAD_STRIDE

    @property
    def heads(self) -> list[Head]:
        return ["ctc"] if self.config.head else []

    @property
    def reference_precision(self) -> Precision:
        return self.encoder.default_precision

    @classmethod
    def recognises(cls, config: Mapping[str, Any]) -> bool:
        """Our own folder, or the released encoder. A fine-tune with transformers' CTC head is a `HubCtc`."""
        is_released_encoder = config.get("model_type") == "wav2vec2-bert" and not names_ctc(config)
        return is_released_encoder or super().recognises(config)

    @classmethod
    def load(cls, folder: StrPath, language: str | None = None) -> Self:
        folder = Path(folder)
        if "family" in read_json(folder / CONFIG_FILE):
            return super().load(folder)
        encoder = _read_released_config(folder / CONFIG_FILE)
        config = W2vBertConfig(encoder, min(_MIXED_LAYERS, encoder.layers))
        model = build_on_meta(lambda: cls(config, Tokenizer.from_pieces([UNKNOWN, WORD_START])), folder)
        require((folder / WEIGHTS_FILE).is_file(), f"{folder} has no {WEIGHTS_FILE}. Copy the whole folder.")
        needed = set(map(_released_name, model.encoder.state_dict()))
        weights = {name: each for name, each in read_weights(folder / WEIGHTS_FILE).items() if name in needed}
        assign_weights(model.encoder, weights, folder, _released_name)
        return model.eval()

    @classmethod
    def preset(cls, device: torch.device) -> str:
        return "frozen" if device.type == "cpu" else "frozen-then-tuned"

    @property
    def parts(self) -> EncoderParts:
        return EncoderParts([self.encoder.stem], list(self.encoder.layers), self.config.encoder.width)

    def set_dropout(self, probability: float) -> None:
        super().set_dropout(probability)
        self.head.input_dropout.p = 1 - (1 - probability) ** 3  # The encoder's output is wide and redundant.

    def adapted(
        self, tokenizer: Tokenizer, text: TextConfig, heads: Sequence[Head], transducer: TransducerConfig
    ) -> Self:
        """The new model shares this one's encoder, since a copy would take gigabytes."""
        self._require_only_ctc(heads)
        head = self.config.head or _NEW_HEAD
        config = replace(self.config, text=text, head=head)
        new = build_on_meta(lambda: type(self)(config, tokenizer), "This run")
        new._add_head(head)
        new._start_from(self)  # This fills only the head, since the new encoder has no memory.
        new.encoder = self.encoder
        return new


class W2vBertHead(nn.Module):
    """Subsampling from the encoder's 50 frames a second to 25, and then a few Conformer layers."""

    def __init__(self, config: EncoderConfig, input_width: int) -> None:
        super().__init__()
        self.config = config
        self.input_dropout, self.dropout = Dropout(), Dropout()
        self.norm = MaskedBatchNorm(input_width)
        self.narrow = nn.Linear(input_width, config.width)
        self.subsample = nn.Linear(_HEAD_STRIDE * config.width, config.width)
        self.layers = nn.ModuleList(ConformerLayer(config) for _ in range(config.layers))

    def forward(self, states: Tensor, lengths: Tensor, mask: Mask | None) -> Encoded:
        """Encode the encoder's hidden states [batch, frames, input width] with lengths [batch]."""
        padding = padding_mask(lengths, states.shape[1])
        x = self.narrow(self.input_dropout(self.norm(states, padding)))
        x = functional.silu(mask(x, lengths) if mask else x).masked_fill(padding[..., None], 0)

        x = functional.pad(x, (0, 0, 0, -x.shape[1] % _HEAD_STRIDE))
        x = self.dropout(self.subsample(x.unflatten(1, (-1, _HEAD_STRIDE)).flatten(2))).float()
        lengths = (lengths + _HEAD_STRIDE - 1) // _HEAD_STRIDE

        positions = position_encoding(self.config, x.shape[1], x.device)
        padding = padding_mask(lengths.clamp(min=1), x.shape[1])
        intermediate = x.detach()  # Detached, it gets no intermediate CTC loss.
        for layer in self.layers:
            x = layer(x, positions, padding)
        return Encoded(self.dropout(x), lengths, intermediate)


class W2vBertEncoder(nn.Module):
    """The encoder. In int8, a frame attends only to the 7.7 s around it.

    On an x86 CPU, that is the default for the layers that need no gradient, in training too.
    """

    def __init__(self, config: W2vBertEncoderConfig) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.LayerNorm(_STACKED * _MELS), nn.Linear(_STACKED * _MELS, config.width))
        self.layers = nn.ModuleList(W2vBertLayer(config) for _ in range(config.layers))

    @property
    def default_precision(self) -> Precision:
        is_x86 = HAS_INT8 and next(self.parameters()).is_cpu
        return "int8" if is_x86 and not torch.compiler.is_compiling() and int8_works() else "fp32"

    @property
    def precision(self) -> Precision:
        return current_precision(self.default_precision)

    def forward(self, audio: Tensor, lengths: Tensor, mixed_layers: int = 1) -> Tensor:
        """The mean [batch, frames, width] of the top layers' outputs, each normalised."""
        top = deque(self.layer_outputs(audio, lengths), maxlen=mixed_layers)
        return torch.stack([functional.layer_norm(x, x.shape[-1:]) for x in top]).mean(0)

    def layer_outputs(self, audio: Tensor, lengths: Tensor) -> Iterator[Tensor]:
        """Yield each layer's output [batch, frames, width]. In int8, this needs one clip with no padding."""
        x = self.stem(_kaldi_filterbank(audio, lengths)).float()
        is_alone = len(audio) == 1 and not torch.compiler.is_compiling() and int(lengths) == audio.shape[1]
        padding = None if is_alone else padding_mask(_encoder_frame_count(lengths).clamp(min=1), x.shape[1])
        for layer in self.layers:
            learns = x.requires_grad or any(weight.requires_grad for weight in layer.parameters())
            precision = "fp32" if learns and torch.is_grad_enabled() else self.precision
            with use_precision(precision):
                x = layer(x, padding, local=precision == "int8")
            yield x


class W2vBertLayer(nn.Module):
    def __init__(self, config: W2vBertEncoderConfig) -> None:
        super().__init__()
        self.feed_forward1 = W2vBertFeedForward(config)
        self.attention = ShawAttention(config)
        self.convolution = CausalConvolution(config)
        self.feed_forward2 = W2vBertFeedForward(config)
        self.norm = nn.LayerNorm(config.width)

    def forward(self, x: Tensor, padding: Tensor | None, local: bool) -> Tensor:
        x = x.add(self.feed_forward1(x), alpha=0.5)
        x = x + self.attention(x, padding, local)
        x = x + self.convolution(x)
        return self.norm(x.add(self.feed_forward2(x), alpha=0.5))


class W2vBertFeedForward(nn.Module):
    def __init__(self, config: W2vBertEncoderConfig) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(config.width)
        self.expand = Linear(config.width, config.inner_width)
        self.output = Linear(config.inner_width, config.width)

    def forward(self, x: Tensor) -> Tensor:
        return self.output(functional.silu(self.expand(self.norm(x))))


class ShawAttention(nn.Module):
    """Self-attention in which each distance has a learned key of its own (Shaw et al., 2018)."""

    def __init__(self, config: W2vBertEncoderConfig) -> None:
        super().__init__()
        self.config = config
        width = config.width
        self.norm = nn.LayerNorm(width)
        self.query, self.key, self.value, self.output = (Linear(width, width) for _ in range(4))
        self.distances = nn.Linear(width // config.heads, config.left + config.right + 1, bias=False)

    def forward(self, x: Tensor, padding: Tensor | None, local: bool) -> Tensor:
        """If `local`, each block of queries attends only to the keys around it, so the cost is linear."""
        x, frames = self.norm(x), x.shape[1]
        projected = (
            each.unflatten(-1, (self.config.heads, -1)).transpose(1, 2)
            for each in project(x, self.query, self.key, self.value)
        )
        block, span = (_LOCAL_QUERIES, min(_LOCAL_KEYS, frames)) if local else (frames, frames)
        blocks = []
        with without_float16(*projected) as (query, key, value):  # Each [batch, heads, frames, head width].
            for start in range(0, frames, block):
                first_key = max(min(start - (span - block) // 2, frames - span), 0)
                queries, keys = query[:, :, start : start + block], slice(first_key, first_key + span)
                bias = self._position_bias(queries, span, first_key - start)
                if padding is not None:
                    bias = bias.masked_fill(padding[:, None, None, keys], -math.inf)
                bias = bias if bias.is_cpu else bias.contiguous()  # A GPU's kernels need aligned rows.
                attended = fused_attention(queries, key[:, :, keys], value[:, :, keys], bias)
                blocks.append(attended.transpose(1, 2))
        return self.output(torch.cat(blocks, 1).flatten(2))

    def _position_bias(self, query: Tensor, keys: int, offset: int) -> Tensor:
        """The distances' scores [..., queries, keys]. The first key is `offset` frames after the first query.

        Once the furthest distances are repeated outwards, each query's row starts one column before the
        previous one's, so a strided view lines the keys up.
        """
        by_distance = self.distances(query * query.shape[-1] ** -0.5).to(query.dtype)
        *outer, queries, _ = by_distance.shape
        before = max(queries - 1 - offset - self.config.left, 0)
        after = max(keys - 1 + offset - self.config.right, 0)
        furthest_back = by_distance[..., :1].expand(*outer, queries, before)
        furthest_ahead = by_distance[..., -1:].expand(*outer, queries, after)
        wide = torch.cat((furthest_back, by_distance, furthest_ahead), -1).contiguous()
        strides = (*wide.stride()[:-2], wide.shape[-1] - 1, 1)
        return wide.as_strided((*outer, queries, keys), strides, before + self.config.left + offset)


class CausalConvolution(nn.Module):
    """A convolution module that looks only back in time, so padding never reaches a real frame."""

    def __init__(self, config: W2vBertEncoderConfig) -> None:
        super().__init__()
        width = config.width
        self.norm = nn.LayerNorm(width)
        self.gate = Linear(width, 2 * width, bias=False)
        self.depthwise = DepthwiseConv(width, config.kernel_size, bias=False)
        self.depthwise_norm = nn.LayerNorm(width)
        self.output = Linear(width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = functional.glu(self.gate(self.norm(x)))
        x = self.depthwise(functional.pad(x, (0, 0, self.depthwise.kernel_size[1] - 1, 0)))
        return self.output(functional.silu(self.depthwise_norm(x)))


def _encoder_frame_count(samples: Length) -> Length:
    frames = ((samples - _WINDOW) // _HOP + 1) // _STACKED
    return frames * (frames > 0)


def _kaldi_filterbank(audio: Tensor, lengths: Tensor) -> Tensor:
    """Kaldi's log-mels, standardised over each clip and stacked in pairs: [batch, frames, 160]."""
    with torch.autocast(audio.device.type, enabled=False):
        audio = functional.pad(audio, (0, max(_WINDOW + _HOP - audio.shape[1], 0)))  # At least one pair.
        # In float32 the quiet bins would be off by enough to show in the top layers. MPS has no float64.
        frames = (audio if audio.is_mps else audio.double()).unfold(1, _WINDOW, _HOP) * 2**15
        frames = frames - frames.mean(-1, keepdim=True)
        frames = frames - 0.97 * torch.cat((frames[..., :1], frames[..., :-1]), -1)
        window = torch.hann_window(_WINDOW, periodic=False, dtype=frames.dtype, device=audio.device) ** 0.85
        power = torch.view_as_real(torch.fft.rfft(frames * window, _FFT_SIZE)).square().sum(-1)
        log_mels = (power.float() @ _FILTERS.to(audio.device)).clamp(min=torch.finfo().eps).log()
        counts = ((lengths - _WINDOW) // _HOP + 1).clamp(min=0)
        features = standardise(log_mels, counts, variance_guard=1e-7, deviation_guard=0)
    return features[:, : features.shape[1] // _STACKED * _STACKED].unflatten(1, (-1, _STACKED)).flatten(2)


def _kaldi_filters() -> Tensor:
    """Filters [257, 80] from 20 Hz up, whose sides are straight on the mel scale."""
    bins = np.log1p(np.linspace(0, _SAMPLE_RATE / 2, _FFT_SIZE // 2 + 1) / 700)
    corners, step = np.linspace(np.log1p(20 / 700), bins[-1], _MELS + 2, retstep=True)
    return torch.from_numpy((1 - abs(bins[:, None] - corners[1:-1]) / step).clip(min=0).astype(np.float32))


_FILTERS = _kaldi_filters()


# The released encoder is in transformers' format. These give its names for our settings and weights.

_RELEASED_KEYS = {
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "inner_width": "intermediate_size",
    "kernel_size": "conv_depthwise_kernel_size",
    "left": "left_max_position_embeddings",
    "right": "right_max_position_embeddings",
}
_RELEASED_NAMES = {
    "stem.0": "feature_projection.layer_norm",
    "stem.1": "feature_projection.projection",
    "layers.": "encoder.layers.",
    **{f"feed_forward{number}.norm": f"ffn{number}_layer_norm" for number in "12"},
    **{f"feed_forward{number}.expand": f"ffn{number}.intermediate_dense" for number in "12"},
    **{f"feed_forward{number}.output": f"ffn{number}.output_dense" for number in "12"},
    "attention.norm": "self_attn_layer_norm",
    "attention.query": "self_attn.linear_q",
    "attention.key": "self_attn.linear_k",
    "attention.value": "self_attn.linear_v",
    "attention.output": "self_attn.linear_out",
    "attention.distances": "self_attn.distance_embedding",
    "convolution.norm": "conv_module.layer_norm",
    "convolution.gate": "conv_module.pointwise_conv1",
    "convolution.depthwise.": "conv_module.depthwise_conv.",
    "convolution.depthwise_norm": "conv_module.depthwise_layer_norm",
    "convolution.output": "conv_module.pointwise_conv2",
    ".norm": ".final_layer_norm",
}


def _read_released_config(path: Path) -> W2vBertEncoderConfig:
    """The sizes of a released encoder, with only the layers that are kept."""
    stored = read_json(path)
    fixed = {"position_embeddings_type": "relative_key", "hidden_act": "swish", "layer_norm_eps": 1e-5}
    for key, value in fixed.items():
        require(stored.get(key, value) == value, f"{path}: '{key}' must be {value}, as in w2v-BERT 2.0.")
    values = {ours: stored.get(theirs) for ours, theirs in _RELEASED_KEYS.items()}
    whole = settings.build(W2vBertEncoderConfig, values, path)
    return replace(whole, layers=round(whole.layers * _KEPT_SHARE))


def _released_name(name: str) -> str:
    for ours, theirs in _RELEASED_NAMES.items():
        name = name.replace(ours, theirs)
    return name
