"""The convolutional parts of the Conformer. None lets padding reach a real frame."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from newaconf.model.config import EncoderConfig
from newaconf.model.frontend import Count
from newaconf.model.halving import Halving
from newaconf.model.linear import Linear
from newaconf.model.padding import padding_mask


class Subsampler(nn.Module):
    """Convolutions over time and mels, each of which halves both."""

    def __init__(self, config: EncoderConfig, mels: int) -> None:
        super().__init__()
        self.factor = config.subsampling_factor
        channels, halvings = config.subsampling_channels, self.factor.bit_length() - 1
        self.stages = nn.ModuleList([Halving(1, channels)])
        groups = channels if config.depthwise_subsampling else 1
        for _ in range(halvings - 1):
            stage = Halving(channels, channels, groups)
            self.stages.append(
                nn.Sequential(stage, nn.Conv2d(channels, channels, 1))
                if config.depthwise_subsampling
                else stage
            )
        self.output = Linear(channels * self.frame_count(mels), config.width)

    def frame_count(self, frames: Count) -> Count:
        return (frames + self.factor - 1) // self.factor

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """[batch, frames, mels] to [batch, frames / factor, width], and the new lengths [batch]."""
        # As zeros, the padding is what a convolution would add to a clip alone.
        x = features.masked_fill(padding_mask(lengths, features.shape[1])[..., None], 0)
        x = x[:, None].to(memory_format=torch.channels_last)
        for stage in self.stages:
            x, lengths = stage(x), (lengths + 1) // 2
            with torch.no_grad():  # The ReLU then stops its gradient, with no further pass over these.
                x.masked_fill_(padding_mask(lengths, x.shape[2])[:, None, :, None], 0)
            x = x.relu_()
        return self.output(x.transpose(1, 2).flatten(2)), lengths


class MaskedBatchNorm(nn.Module):
    """Batch normalisation whose statistics count only real frames, in all the processes of a run."""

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
        self.sum_over_processes: Callable[[Tensor], Tensor] = torch.clone

    def folded_into(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        """A convolution's weight [width, 1, 1, kernel] and bias, made to apply the running statistics."""
        scale = self.weight * (self.running_var + self.EPSILON).rsqrt()
        return weight * scale[:, None, None, None], (bias - self.running_mean) * scale + self.bias

    def forward(self, x: Tensor, padding: Tensor) -> Tensor:
        """x is [batch, frames, width] and padding [batch, frames]. The result is float32."""
        x = x.float()
        if not self.training:
            scale = self.weight * (self.running_var + self.EPSILON).rsqrt()
            return torch.addcmul(self.bias, x - self.running_mean, scale)
        real = (~padding[..., None]).float()
        sums = self.sum_over_processes(torch.cat([(x * real).sum((0, 1)), real.sum((0, 1))]))
        count = sums[-1].detach()
        mean = sums[:-1] / count
        centred = (x - mean) * real
        variance = self.sum_over_processes(centred.square().sum((0, 1))) / count
        with torch.no_grad():
            self.running_mean.lerp_(mean, self.MOMENTUM)
            self.running_var.lerp_(variance * count / (count - 1).clamp(min=1), self.MOMENTUM)
        return torch.addcmul(self.bias, centred, self.weight * (variance + self.EPSILON).rsqrt())


class Convolution(nn.Module):
    """A gate, then a convolution over time for each channel."""

    def __init__(self, width: int, kernel_size: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.gate = Linear(width, 2 * width)
        # Two-dimensional only because that has a fast kernel for frames stored channel by channel.
        self.depthwise = nn.Conv2d(
            width, width, (1, kernel_size), padding=(0, kernel_size // 2), groups=width
        )
        self.batch_norm = MaskedBatchNorm(width)
        self.output = Linear(width, width)

    def forward(self, x: Tensor, padding: Tensor) -> Tensor:
        """x is [batch, frames, width] and padding [batch, frames]."""
        x = functional.glu(self.gate(self.norm(x))).masked_fill(padding[..., None], 0)
        depthwise: Any = self.depthwise
        weight, bias = depthwise.weight, depthwise.bias
        if not self.training:
            weight, bias = self.batch_norm.folded_into(weight, bias)
        x = x[:, None].permute(0, 3, 1, 2)
        x = functional.conv2d(x, weight, bias, padding=depthwise.padding, groups=depthwise.groups)
        x = x.permute(0, 2, 3, 1).squeeze(1)
        return self.output(functional.silu(self.batch_norm(x, padding) if self.training else x))
