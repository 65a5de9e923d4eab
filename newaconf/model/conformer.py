"""The Conformer encoder (Gulati et al., 2020)."""

from torch import Tensor, nn

from newaconf.model.attention import RelativeAttention, RotaryAttention, relative_positions, rotary_positions
from newaconf.model.config import EncoderConfig
from newaconf.model.convolution import Convolution, Subsampler
from newaconf.model.dropout import Dropout
from newaconf.model.linear import Linear
from newaconf.model.padding import Encoded, padding_mask


class FeedForward(nn.Module):
    def __init__(self, width: int, factor: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.expand = Linear(width, factor * width)
        self.dropout = Dropout()
        self.output = Linear(factor * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.output(self.dropout(self.expand.then_swish(self.norm(x))))


class ConformerLayer(nn.Module):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.feed_forward1 = FeedForward(config.width, config.feed_forward_factor)
        attention = RotaryAttention if config.positions == "rotary" else RelativeAttention
        self.attention = attention(config.width, config.heads)
        self.convolution = Convolution(config.width, config.kernel_size)
        self.feed_forward2 = FeedForward(config.width, config.feed_forward_factor)
        self.norm = nn.LayerNorm(config.width)
        self.dropout = Dropout()

    def forward(self, x: Tensor, positions: Tensor, padding: Tensor) -> Tensor:
        """x is [batch, frames, width] and padding [batch, frames]. `positions` are the attention's."""
        x = x.add(self.dropout(self.feed_forward1(x)), alpha=0.5)
        x = x + self.dropout(self.attention(x, positions, padding))
        x = x + self.dropout(self.convolution(x, padding))
        x = x.add(self.dropout(self.feed_forward2(x)), alpha=0.5)
        return self.norm(x)


class Conformer(nn.Module):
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
        x, lengths = self.subsampler(features, lengths)
        # The residual stream stays float32: scaled, it can pass the range of float16.
        return self.dropout(x.float() * self.input_scale), lengths

    def run_layers(self, x: Tensor, lengths: Tensor, start: int = 0, stop: int | None = None) -> Encoded:
        """Pass [batch, frames, width] through `layers[start:stop]`."""
        _, frames, width = x.shape
        positions = (
            rotary_positions(frames, width // self.config.heads, x.device)
            if self.config.positions == "rotary"
            else relative_positions(frames, width, x.device)
        )
        padding = padding_mask(lengths, frames)
        halfway = x
        for index, layer in enumerate(list(self.layers)[start:stop], start + 1):
            x = layer(x, positions, padding)
            if index == len(self.layers) // 2:
                halfway = x
        return Encoded(x, lengths, halfway)
