"""Batches of sequences that differ in length. Every other module of the package works on these."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

# The length of one sequence, or the lengths [batch] of several.
Length = TypeVar("Length", int, Tensor)
# A mask [batch, frames] that is true after the end of each clip. Or else the clips are packed end to end in
# a batch of one, and this lists their lengths.
Padding = Tensor | list[int]


class Encoded(NamedTuple):
    """An encoder's output for a batch of clips."""

    frames: Tensor  # [batch, frames, width]
    lengths: Tensor  # [batch]
    intermediate: Tensor  # The middle layer's output, for intermediate CTC. It may be `frames` again.


def pad(sequences: Sequence[Tensor], device: torch.device) -> tuple[Tensor, Tensor]:
    """Stack sequences [time, ...] into a zero-padded batch [batch, longest, ...] and its lengths [batch]."""
    lengths = torch.tensor([len(sequence) for sequence in sequences])
    return pad_sequence(list(sequences), batch_first=True).to(device), lengths.to(device)


def padding_mask(lengths: Tensor, time: int) -> Tensor:
    """A mask [batch, time] that is true after the end of each sequence."""
    return torch.arange(time, device=lengths.device) >= lengths[:, None]


def by_clip(
    function: Callable[[Sequence[Tensor], Tensor | None], Tensor], tensors: Sequence[Tensor], padding: Padding
) -> Tensor:
    """`function(tensors, padding)` for tensors [batch, frames, ...]. Packed clips go one by one, unmasked."""
    if isinstance(padding, Tensor):
        return function(tensors, padding)
    clips = zip(*(tensor.split(padding, 1) for tensor in tensors), strict=True)
    return torch.cat([function(clip, None) for clip in clips], 1)
