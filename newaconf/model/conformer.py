"""The Conformer encoder (Gulati et al., 2020), from log-mel features to encoded frames.

Padding never reaches a real frame: it is zeroed before each convolution, masked in attention, and left out
of batch statistics. Throughout, `x` is [batch, frames, width] and `padding` is a `Padding`.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from newaconf.model.cpu_kernels import Dropout, SubsamplingConv2d, biased_attention, is_quicker_by_clip
from newaconf.model.derived import derived, is_plain, is_watched
from newaconf.model.fused_attention import fused_attention
from newaconf.model.low_precision import Linear, can_fuse, int8_feed_forward, project
from newaconf.model.padding import Encoded, Length, Padding, by_clip, pad, padding_mask
from newaconf.model.weights import MAX_HEADS, MAX_LAYERS
from newaconf.utils import settings
from newaconf.utils.errors import require
from newaconf.utils.settings import PositiveInt

_KEPT_POSITIONS = 512  # The projected positions are kept for packed clips of up to this many frames.


@settings.section
class EncoderConfig:
    """The sizes of a Conformer. The defaults are NepConformer's, and `scale_input` is NeMo's `xscaling`."""

    layers: Annotated[int, Field(ge=1, le=MAX_LAYERS)] = 18
    width: PositiveInt = 256
    heads: Annotated[int, Field(ge=1, le=MAX_HEADS)] = 4
    feed_forward_factor: PositiveInt = 4
    kernel_size: PositiveInt = 31
    subsampling_factor: Literal[2, 4, 8] = 4
    subsampling_channels: PositiveInt = 256
    depthwise_subsampling: bool = False
    scale_input: bool = True
    positions: Literal["relative", "rotary"] = "relative"

    def __post_init__(self) -> None:
        require(self.width % 2 == self.width % self.heads == 0, "'width' must be even and divide by 'heads'.")
        require(self.kernel_size % 2 == 1, "'kernel_size' must be odd.")
        require(
            self.positions == "relative" or self.width // self.heads % 2 == 0,
            "Rotary positions need an even 'width' / 'heads'.",
        )


class ConformerEncoder(nn.Module):
    def __init__(self, config: EncoderConfig, mels: int) -> None:
        super().__init__()
        self.config = config
        self.input_scale = config.width**0.5 if config.scale_input else 1.0
        self.subsampler = Subsampler(config, mels)
        self.dropout = Dropout()
        self.layers = nn.ModuleList(ConformerLayer(config) for _ in range(config.layers))

    def forward(self, features: Tensor, lengths: Tensor) -> Encoded:
        """Encode features [batch, frames, mels] with lengths [batch]."""
        return self.run_layers(*self.subsample(features, lengths))

    def subsample(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """From features to the first layer's input [batch, fewer frames, width] and its lengths [batch]."""
        # The residual stream stays float32, because once scaled it can pass the range of float16.
        x = self.subsampler(features, lengths).float() * self.input_scale
        return self.dropout(x), self.subsampler.frame_count(lengths)

    def run_layers(self, x: Tensor, lengths: Tensor, start: int = 0, stop: int | None = None) -> Encoded:
        """Pass x through `layers[start:stop]`."""
        positions = position_encoding(self.config, x.shape[1], x.device)
        padding = padding_mask(lengths, x.shape[1])
        intermediate = x
        for number, layer in enumerate(list(self.layers)[start:stop], start + 1):
            x = layer(x, positions, padding)
            if number == len(self.layers) // 2:
                intermediate = x
        return Encoded(x, lengths, intermediate)

    def encode_packed(self, clips: Sequence[Tensor]) -> Tensor:
        """From clips' features, each [1, frames, mels], to [batch, frames, width]. This is for inference.

        The clips are laid end to end instead of being padded. Whatever reads several frames runs clip by
        clip, so that only the linear layers and the norms see the batch.
        """
        subsampled = [self.subsampler(clip, None) * self.input_scale for clip in clips]
        x, lengths = torch.cat(subsampled, 1), [each.shape[1] for each in subsampled]
        positions = position_encoding(self.config, max(lengths), x.device)
        for layer in self.layers:
            x = layer(x, positions, lengths)
        return pad(x[0].split(lengths), x.device)[0]


class Subsampler(nn.Module):
    """Convolutions over time and mels, each of which halves both."""

    def __init__(self, config: EncoderConfig, mels: int) -> None:
        super().__init__()
        self.factor = config.subsampling_factor
        self.channels = channels = config.subsampling_channels
        self.stages = nn.ModuleList([SubsamplingConv2d(1, channels)])
        for _ in range(int(math.log2(self.factor)) - 1):
            if config.depthwise_subsampling:
                depthwise = SubsamplingConv2d(channels, channels, groups=channels)
                self.stages.append(nn.Sequential(depthwise, nn.Conv2d(channels, channels, 1)))
            else:
                self.stages.append(SubsamplingConv2d(channels, channels))
        self.output = Linear(channels * self.frame_count(mels), config.width)

    def frame_count(self, frames: Length) -> Length:
        return (frames + self.factor - 1) // self.factor

    def forward(self, features: Tensor, lengths: Tensor | None) -> Tensor:
        """From [batch, frames, mels] to [batch, frames / factor, width]. No `lengths` means no padding."""
        if lengths is not None and is_quicker_by_clip(features, self.channels) and not is_watched(self):
            return self._clip_by_clip(features, lengths.tolist())
        return self.output(self._convolve(features, lengths))

    def _clip_by_clip(self, features: Tensor, lengths: Sequence[int]) -> Tensor:
        clips = zip(features, lengths, strict=True)
        convolved = [self._convolve(clip[None, : max(length, 1)], None)[0] for clip, length in clips]
        projected = self.output(torch.cat(convolved)).split([len(each) for each in convolved])
        frames = self.frame_count(features.shape[1])
        return torch.stack([functional.pad(each, (0, 0, 0, frames - len(each))) for each in projected])

    def _convolve(self, features: Tensor, lengths: Tensor | None) -> Tensor:
        """From [batch, frames, mels] to [batch, frames / factor, channels * mels / factor]."""
        # Zeroed, the padding is what a convolution would add to the clip alone.
        if lengths is not None:
            features = features.masked_fill(padding_mask(lengths, features.shape[1])[..., None], 0)
        x = features[:, None].to(memory_format=torch.channels_last)
        for stage in self.stages:
            x = stage(x).clone() if is_watched(stage) else stage(x)  # What a hook has seen must stay.
            if lengths is not None:
                lengths = (lengths + 1) // 2
                x.masked_fill_(padding_mask(lengths, x.shape[2])[:, None, :, None], 0)
            x.relu_()
        return x.transpose(1, 2).flatten(2)


class ConformerLayer(nn.Module):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        attention = RotaryAttention if config.positions == "rotary" else RelativeAttention
        self.feed_forward1 = FeedForward(config.width, config.feed_forward_factor)
        self.attention = attention(config.width, config.heads)
        self.convolution = ConvolutionModule(config.width, config.kernel_size)
        self.feed_forward2 = FeedForward(config.width, config.feed_forward_factor)
        self.norm = nn.LayerNorm(config.width)
        self.dropout = Dropout()

    def forward(self, x: Tensor, positions: Tensor, padding: Padding) -> Tensor:
        """`positions` come from `position_encoding`."""
        x = x.add(self.dropout(self.feed_forward1(x)), alpha=0.5)
        x = x + self.dropout(self.attention(x, positions, padding))
        x = x + self.dropout(self.convolution(x, padding))
        x = x.add(self.dropout(self.feed_forward2(x)), alpha=0.5)
        return self.norm(x)


class FeedForward(nn.Module):
    def __init__(self, width: int, factor: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.expand = Linear(width, factor * width)
        self.dropout = Dropout()
        self.output = Linear(factor * width, width)

    def forward(self, x: Tensor) -> Tensor:
        layers = self.norm, self.expand, self.output
        if not self.training and can_fuse(*layers) and is_plain(self.dropout, Dropout):
            return int8_feed_forward(x, *layers)
        return self.output(self.dropout(functional.silu(self.expand(self.norm(x)))))


def position_encoding(config: EncoderConfig, frames: int, device: torch.device) -> Tensor:
    """The positions that the layers' attention needs.

    Relative ones are sinusoids [2 * frames, width] of the distance from query to key, which runs from
    frames - 1 down to -frames. Rotary ones are cosines and sines [2, frames, 1, head width / 2].
    """
    if config.positions == "relative":
        return _relative_positions(config.width, frames, device)
    times = torch.arange(frames, device=device)
    angles = times[:, None, None] * _frequencies(config.width // config.heads, device)
    return torch.stack((angles.cos(), angles.sin()))


def _relative_positions(width: int, frames: int, device: torch.device) -> Tensor:
    distances = torch.arange(frames - 1, -frames - 1, -1, dtype=torch.float32, device=device)
    angles = distances[:, None] * _frequencies(width, device)
    return torch.stack((angles.sin(), angles.cos()), dim=-1).flatten(1)


def _frequencies(width: int, device: torch.device) -> Tensor:
    return torch.exp(torch.arange(0, width, 2, device=device) * (-math.log(10_000) / width))


class RelativeAttention(nn.Module):
    """Self-attention with Transformer-XL's relative positions (Dai et al., 2019)."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.query = Linear(width, width)
        self.key = Linear(width, width)
        self.value = Linear(width, width)
        self.position = nn.Linear(width, width, bias=False)
        self.output = Linear(width, width)
        self.content_bias = nn.Parameter(torch.zeros(heads, width // heads))
        self.position_bias = nn.Parameter(torch.zeros(heads, width // heads))
        self.dropout = Dropout()

    def forward(self, x: Tensor, positions: Tensor, padding: Padding) -> Tensor:
        projected = project(self.norm(x), self.query, self.key, self.value)
        return self.output(by_clip(partial(self._attend, positions), projected, padding))

    def _attend(self, positions: Tensor, projected: Sequence[Tensor], padding: Tensor | None) -> Tensor:
        """From the queries, keys and values, each [batch, frames, width], to [batch, frames, width]."""
        if padding is None:
            projected = *projected, self._positions_of_clip(positions, projected[0].shape[1])
        else:
            projected = *projected, self.position(positions)
        # The heads come first, as in [heads, batch, frames, head width], so that all the clips share one
        # product with the distances [heads, 2 * frames, head width].
        with without_float16(*map(self._split_heads, projected)) as (query, key, value, distances):
            position_query = (query + self.position_bias[:, None, None]) * query.shape[-1] ** -0.5
            by_distance = (position_query.flatten(1, 2) @ distances.mT).unflatten(1, query.shape[1:3])
            bias = _relative_shift(by_distance)
            if padding is not None:
                bias = bias + torch.where(padding, -math.inf, 0.0).to(bias.dtype)[:, None]
            content_query = query + self.content_bias[:, None, None]
            attended = biased_attention(content_query, key, value, bias, self.dropout)
        return attended.movedim(0, -2).flatten(-2)

    def _positions_of_clip(self, positions: Tensor, frames: int) -> Tensor:
        """The projected positions [2 * frames, width] of one of the packed clips."""

        def own_rows(table: Tensor) -> Tensor:
            return table[len(table) // 2 - frames : len(table) // 2 + frames]

        def kept_table() -> Tensor:
            return self.position(_relative_positions(positions.shape[1], _KEPT_POSITIONS, positions.device))

        if frames > _KEPT_POSITIONS or not is_plain(self.position, nn.Linear):
            return self.position(own_rows(positions))
        return own_rows(derived([self.position], "positions", kept_table))

    def _split_heads(self, x: Tensor) -> Tensor:
        """From [..., width] to [heads, ..., head width]."""
        return x.unflatten(-1, (self.heads, -1)).movedim(-2, 0)


def _relative_shift(by_distance: Tensor) -> Tensor:
    """View scores [..., queries, 2 * frames] as [..., queries, keys], without a copy.

    Query i finds key j in column frames - 1 - i + j. Each row starts one column earlier than the last,
    so rows that are one shorter line the keys up.
    """
    frames = by_distance.shape[-2]
    # ONNX has no strides, a compiler chooses its own, and torch 2.10 cannot export `narrow` here.
    if torch.compiler.is_compiling():
        _, flat, _ = by_distance.flatten(-2).split([frames - 1, frames * (2 * frames - 1), 1], -1)
        return flat.unflatten(-1, (frames, -1))[..., :frames]
    strides = (*by_distance.stride()[:-2], 2 * frames - 1, 1)
    return by_distance.as_strided((*by_distance.shape[:-1], frames), strides, frames - 1)


@contextmanager
def without_float16(*tensors: Tensor) -> Iterator[Sequence[Tensor]]:
    """Yield the tensors. If they are float16, they become float32 and autocast is switched off.

    Attention scores can pass 65,504, the largest float16. Fused kernels hold their own in float32, but a
    position term is computed outside them.
    """
    if tensors[0].dtype != torch.float16:
        yield tensors
        return
    with torch.autocast(tensors[0].device.type, enabled=False):
        yield [tensor.float() for tensor in tensors]


class RotaryAttention(nn.Module):
    """Self-attention with rotary positions (Su et al., 2021).

    Its scores have no added term and no dropout, so it trains in a fused kernel on any device.
    """

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.query = Linear(width, width)
        self.key = Linear(width, width)
        self.value = Linear(width, width)
        self.output = Linear(width, width)

    def forward(self, x: Tensor, positions: Tensor, padding: Padding) -> Tensor:
        projected = project(self.norm(x), self.query, self.key, self.value)
        return self.output(by_clip(partial(self._attend, positions), projected, padding))

    def _attend(self, positions: Tensor, projected: Sequence[Tensor], padding: Tensor | None) -> Tensor:
        """From the queries, keys and values, each [batch, frames, width], to [batch, frames, width]."""
        query, key, value = (each.unflatten(-1, (self.heads, -1)) for each in projected)
        if padding is None:
            positions, is_real = positions[:, : query.shape[1]], None
        else:
            is_real = ~padding[:, None, None]
        query, key = _rotate(query, positions), _rotate(key, positions)
        attended = fused_attention(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), is_real)
        return attended.transpose(1, 2).flatten(2)


def _rotate(x: Tensor, positions: Tensor) -> Tensor:
    """Rotate each neighbouring pair of values in [batch, frames, heads, head width] by its angle."""
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * torch.complex(*positions)).flatten(-2).to(x.dtype)


class ConvolutionModule(nn.Module):
    """A gated linear unit, a depthwise convolution over time, and batch normalisation."""

    def __init__(self, width: int, kernel_size: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.gate = Linear(width, 2 * width)
        self.depthwise = DepthwiseConv(width, kernel_size, padding=kernel_size // 2)
        self.batch_norm = MaskedBatchNorm(width)
        self.output = Linear(width, width)

    def forward(self, x: Tensor, padding: Padding) -> Tensor:
        x = by_clip(self._convolve, [functional.glu(self.gate(self.norm(x)))], padding)
        return self.output(functional.silu(self.batch_norm(x, padding)))

    def _convolve(self, gated: Sequence[Tensor], padding: Tensor | None) -> Tensor:
        (x,) = gated
        return self.depthwise(x if padding is None else x.masked_fill(padding[..., None], 0))


class DepthwiseConv(nn.Conv2d):
    """A convolution over time for each channel of x. As a 2D one, it reads x without transposing it."""

    def __init__(self, width: int, kernel_size: int, padding: int = 0, bias: bool = True) -> None:
        super().__init__(width, width, (1, kernel_size), padding=(0, padding), groups=width, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x[:, None].permute(0, 3, 1, 2)).permute(0, 2, 3, 1).squeeze(1)


class MaskedBatchNorm(nn.Module):
    """Batch normalisation whose statistics count only real frames. Its output is float32."""

    MOMENTUM = 0.1
    EPSILON = 1e-5

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width))
        self.register_buffer("running_mean", torch.zeros(width))
        self.register_buffer("running_var", torch.ones(width))
        # Training in several processes replaces this with an all-reduce, so that they share statistics.
        self.sum_over_processes: Callable[[Tensor], Tensor] = torch.clone
        # If several batches have been merged into x, this is the size of each. They share no statistics.
        self.clips_in_a_batch: int | None = None

    def forward(self, x: Tensor, padding: Padding) -> Tensor:
        x = x.float()
        if not self.training:
            return self._scale_and_shift(x - self.running_mean, self.running_var)
        assert isinstance(padding, Tensor), "Clips are packed only for inference."
        real = (~padding[..., None]).float()
        x, real = (each.unflatten(0, (-1, self.clips_in_a_batch or x.shape[0])) for each in (x, real))
        sums = self.sum_over_processes(torch.cat([_sum_by_batch(x * real), _sum_by_batch(real)], -1))
        count = sums[..., -1:].detach()
        mean = sums[..., :-1] / count
        centred = (x - mean) * real
        variance = self.sum_over_processes(_sum_by_batch(centred.square())) / count
        with torch.no_grad():
            unbiased = variance * count / (count - 1).clamp(min=1)
            self.running_mean.lerp_(mean.mean((0, 1, 2)), self.MOMENTUM)
            self.running_var.lerp_(unbiased.mean((0, 1, 2)), self.MOMENTUM)
        return self._scale_and_shift(centred, variance).flatten(0, 1)

    def _scale_and_shift(self, centred: Tensor, variance: Tensor) -> Tensor:
        return torch.addcmul(self.bias, centred, self.weight * (variance + self.EPSILON).rsqrt())


def _sum_by_batch(x: Tensor) -> Tensor:
    """From [batches, clips, frames, width] to [batches, 1, 1, width]."""
    return x.sum((1, 2), keepdim=True)
