"""Self-attention with relative positions (Dai et al., 2019) or rotary ones (Su et al., 2021)."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional

from newaconf.model.dropout import Dropout
from newaconf.model.linear import Linear


@contextmanager
def room_for_scores(*factors: Tensor) -> Iterator[Sequence[Tensor]]:
    """The same tensors, to be multiplied in float32 if they are float16, whose range ends at 65,504.

    The fused kernels hold their own scores in float32, but a term that is added to those has no such room.
    """
    if factors[0].dtype != torch.float16:
        yield factors
        return
    with torch.autocast(factors[0].device.type, enabled=False):
        yield [each.float() for each in factors]


def relative_positions(frames: int, width: int, device: torch.device) -> Tensor:
    """Sinusoids [2 * frames, width] for the distances from query to key, frames - 1 down to -frames."""
    distances = torch.arange(frames - 1, -frames - 1, -1, dtype=torch.float32, device=device)
    angles = distances[:, None] * _rates(width, device)
    return torch.stack((angles.sin(), angles.cos()), dim=-1).flatten(1)


def _by_key(by_distance: Tensor) -> Tensor:
    """View scores [..., query, 2 * frames] as [..., query, key], without a copy.

    Query i finds key j in column frames - 1 - i + j. Each row starts one column earlier than the last,
    so rows that are one shorter line the keys up.
    """
    frames = by_distance.shape[-2]
    if torch.compiler.is_exporting():  # ONNX has no strides.
        # Torch 2.10 cannot export the same slice from `narrow`.
        _, flat, _ = by_distance.flatten(-2).split([frames - 1, frames * (2 * frames - 1), 1], -1)
        return flat.unflatten(-1, (frames, -1))[..., :frames]
    # One view, where a chain of them would fill and copy a whole gradient at each link.
    return by_distance.as_strided(
        (*by_distance.shape[:-1], frames), (*by_distance.stride()[:-2], 2 * frames - 1, 1), frames - 1
    )


class RelativeAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.query = Linear(width, width)
        self.key = Linear(width, width)
        self.value = Linear(width, width)
        self.position = Linear(width, width, bias=False)
        self.output = Linear(width, width)
        self.content_bias = nn.Parameter(torch.zeros(heads, width // heads))
        self.position_bias = nn.Parameter(torch.zeros(heads, width // heads))
        self.dropout = Dropout()

    def forward(self, x: Tensor, positions: Tensor, padding: Tensor) -> Tensor:
        """x is [batch, frames, width], positions [2 * frames, width] and padding [batch, frames]."""
        x = self.norm(x)
        projected = self.query(x), self.key(x), self.value(x), self.position(positions)
        with room_for_scores(*map(self._split_heads, projected)) as (query, key, value, distances):
            attended = self._attend(query, key, value, distances, padding)
        return self.output(attended.movedim(0, -2).flatten(-2))

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, distances: Tensor, padding: Tensor
    ) -> Tensor:
        """Each is [heads, batch, frames, head width], but `distances` is [heads, 2 * frames, head width]."""
        scale = query.shape[-1] ** -0.5
        # With the heads first, all clips share one product with the positions.
        asking = ((query + self.position_bias[:, None, None]) * scale).flatten(1, 2)
        by_position = _by_key((asking @ distances.mT).unflatten(1, query.shape[1:3]))
        hidden = torch.where(padding, -math.inf, 0.0).to(by_position.dtype)[:, None]

        query = query + self.content_bias[:, None, None]
        if self.training and query.is_cpu:  # No fused CPU kernel has dropout, or a gradient for the bias.
            scores = ((query * scale) @ key.mT).add_(by_position).add_(hidden)
            return self.dropout(scores.softmax(-1)) @ value
        dropout = self.dropout.p if self.training else 0.0
        return functional.scaled_dot_product_attention(query, key, value, by_position + hidden, dropout)

    def _split_heads(self, x: Tensor) -> Tensor:
        """[..., width] to [heads, ..., width / heads]."""
        return x.unflatten(-1, (self.heads, -1)).movedim(-2, 0)


def rotary_positions(frames: int, head_width: int, device: torch.device) -> Tensor:
    """The cosine and sine [2, frames, 1, head_width / 2] by which each frame turns each pair of values."""
    angles = torch.arange(frames, device=device)[:, None, None] * _rates(head_width, device)
    return torch.stack((angles.cos(), angles.sin()))


class RotaryAttention(nn.Module):
    """It adds no term to the scores and drops none out, so it trains in a fused kernel on any device."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.query = Linear(width, width)
        self.key = Linear(width, width)
        self.value = Linear(width, width)
        self.output = Linear(width, width)

    def forward(self, x: Tensor, positions: Tensor, padding: Tensor) -> Tensor:
        """x is [batch, frames, width], positions are `rotary_positions`, and padding is [batch, frames]."""
        x = self.norm(x)
        query, key, value = (
            project(x).unflatten(-1, (self.heads, -1)) for project in (self.query, self.key, self.value)
        )
        query, key = _turn(query, positions), _turn(key, positions)
        attended = functional.scaled_dot_product_attention(
            query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), ~padding[:, None, None]
        )
        return self.output(attended.transpose(1, 2).flatten(2))


def _turn(x: Tensor, positions: Tensor) -> Tensor:
    """Rotate the neighbouring pairs of [batch, frames, heads, head width]."""
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * torch.complex(*positions)).flatten(-2).to(x.dtype)


def _rates(width: int, device: torch.device) -> Tensor:
    return torch.exp(torch.arange(0, width, 2, device=device) * (-math.log(10_000) / width))
