"""Making a few voices sound like many, by warping and mixing their log-mel features."""

import torch
from torch import Tensor
from torch.nn import functional

from newaconf.model import standardise

_LOG_TEMPO = 0.4  # The most by which the tempo drifts either way.
_FRAMES_PER_TEMPO = 100
_SHIFT_MELS, _SHIFT_KNOTS = 2.0, 5
_SHARPEST_MELS, _BLUR_MELS = 0.5, 1.2
_MIX = 0.3  # The greatest weight of another clip.


def vary_voices(features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Return new features [batch, frames, mels], and the old frame [batch, frames] that each stands for.

    Within a clip the tempo drifts, while the length stays. Formants move, harmonics are blurred, and the
    previous clip of the batch is faintly mixed in.
    """
    batch, frames, mels = features.shape
    tempos = (_wander(features, frames // _FRAMES_PER_TEMPO + 2, frames) * _LOG_TEMPO).exp()
    times, last = tempos.cumsum(1) - tempos[:, :1], (lengths[:, None] - 1).clamp(min=1, max=frames - 1)
    times = times * (last / times.gather(1, last)).nan_to_num()

    bins = torch.arange(mels, dtype=features.dtype, device=features.device)
    reach = ((bins + 4) / 20).clamp(max=1)  # The lowest mels are so close together that they move less.
    centres = (bins + _wander(features, _SHIFT_KNOTS, mels) * _SHIFT_MELS * reach).clamp(0, mels - 1)
    widths = _SHARPEST_MELS + _BLUR_MELS * torch.rand(batch, 1, 1, device=features.device) ** 2
    weights = (-(((bins[:, None] - centres[:, None]) / widths) ** 2)).softmax(1)  # [batch, old, new]
    varied = (frames_at(features, times) @ weights).float()

    varied = varied + _MIX * torch.rand(batch, 1, 1, device=features.device) * varied.roll(1, 0)
    return standardise(varied, lengths), times


def frames_at(x: Tensor, times: Tensor) -> Tensor:
    """Interpolate x [batch, frames, width] at `times` [batch, count], which are counted in frames."""
    rows, last = torch.arange(len(x), device=x.device)[:, None], x.shape[1] - 1
    before = times.long().clamp(0, last)
    after, share = (before + 1).clamp(max=last), (times - before).clamp(0, 1)
    return torch.lerp(x[rows, before], x[rows, after], share[..., None])


def _wander(features: Tensor, knots: int, size: int) -> Tensor:
    """For each clip, a line [batch, size] through random knots from -1 to 1."""
    heights = torch.rand(len(features), 1, knots, device=features.device) * 2 - 1
    return functional.interpolate(heights, size, mode="linear", align_corners=True)[:, 0]
