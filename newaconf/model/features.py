"""Log-mel features, and SpecAugment."""

from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from newaconf.model.padding import Length, padding_mask
from newaconf.model.weights import MAX_FFT_SIZE, MAX_MELS, MAX_SAMPLE_RATE
from newaconf.utils import settings
from newaconf.utils.errors import require
from newaconf.utils.settings import NonNegativeInt, Share

_MAX_FRAMES_PER_SECOND = 200
_MAX_MASKS = 1000
LOG_GUARD = 2.0**-24


@settings.section
class FrontendConfig:
    """The settings of log-mel features. `window`, `hop` and `fft_size` are in samples.

    `edges` is what the first and last windows see beyond the clip: its mirror image, as in NeMo up to
    2.4, or zeros, as from 2.5, which also drops the last frame.
    """

    sample_rate: Annotated[int, Field(ge=4_000, le=MAX_SAMPLE_RATE)] = 16_000
    mels: Annotated[int, Field(ge=1, le=MAX_MELS)] = 80
    window: int = 400
    hop: int = 160
    fft_size: Annotated[int, Field(le=MAX_FFT_SIZE)] = 512
    preemphasis: float = 0.97
    edges: Literal["reflect", "zeros"] = "zeros"

    def __post_init__(self) -> None:
        shortest_hop = self.sample_rate / _MAX_FRAMES_PER_SECOND
        require(self.hop >= shortest_hop, f"'hop' must be at least {shortest_hop}, not {self.hop}.")
        require(self.hop <= self.window <= self.fft_size, "'window' must be from 'hop' to 'fft_size'.")
        require(self.fft_size % 2 == 0, "'fft_size' must be even.")


class LogMel(nn.Module):
    """NeMo's front end. Each clip gets the features that it would get alone, whatever its batch."""

    window: Tensor
    filters: Tensor

    def __init__(self, config: FrontendConfig) -> None:
        super().__init__()
        self.config = config
        # Stored with the weights, so that a ported model keeps the very filters that it was trained on.
        self.register_buffer("window", torch.empty(config.window))
        self.register_buffer("filters", torch.empty(config.mels, config.fft_size // 2 + 1))
        if not self.window.is_meta:
            self.window.copy_(torch.hann_window(config.window, periodic=False))
            self.filters.copy_(slaney_filters(config))

    def frame_count(self, samples: Length) -> Length:
        return samples // self.config.hop + (1 if self.config.edges == "reflect" else 0)

    def forward(self, audio: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """From audio [batch, samples] to float32 features [batch, frames, mels] and lengths [batch]."""
        config = self.config
        with torch.autocast(audio.device.type, enabled=False):
            emphasised = audio - config.preemphasis * functional.pad(audio[:, :-1], (1, 0))
            spectrum = torch.stft(
                self._extend_edges(emphasised, lengths),
                n_fft=config.fft_size,
                hop_length=config.hop,
                win_length=config.window,
                window=self.window,
                center=False,
                return_complex=True,
            )
            power = (spectrum.real.square() + spectrum.imag.square()).transpose(1, 2)
            log_mels = torch.log(power @ self.filters.T + LOG_GUARD)
            frames = self.frame_count(lengths)
            return standardise(log_mels, frames), frames

    def _extend_edges(self, audio: Tensor, lengths: Tensor) -> Tensor:
        """Add half an FFT before each clip and after its own end, giving [batch, samples + fft_size]."""
        margin = self.config.fft_size // 2
        audio = audio.masked_fill(padding_mask(lengths, audio.shape[1]), 0)
        extended = functional.pad(audio, (margin, margin))
        if self.config.edges == "reflect":
            distance = torch.arange(1, margin + 1, device=audio.device)
            last = (lengths[:, None] - 1).clamp(min=0)
            extended[:, :margin] = audio.gather(1, distance.flip(0).minimum(last))
            extended.scatter_(1, margin + last + distance, audio.gather(1, (last - distance).clamp(min=0)))
        return extended


def standardise(
    features: Tensor, lengths: Tensor, variance_guard: float = 0, deviation_guard: float = 1e-5
) -> Tensor:
    """Give each mel of each clip in [batch, frames, mels] zero mean and unit deviation. Padding is zeroed."""
    padding = padding_mask(lengths, features.shape[1])[..., None]
    count = lengths[:, None, None]
    # Measured from the first frame, a constant mel is exactly zero. Otherwise the division would blow
    # its rounding error up into a signal that depends on the batch.
    features = (features - features[:, :1]).masked_fill(padding, 0)
    centred = (features - features.sum(1, keepdim=True) / count.clamp(min=1)).masked_fill(padding, 0)
    deviation = (centred.square().sum(1, keepdim=True) / (count - 1).clamp(min=1) + variance_guard).sqrt()
    return centred / (deviation + deviation_guard)


def slaney_corners(mels: int, top_hz: float) -> np.ndarray:
    """The frequencies [mels + 2] at which filters start, peak and end, equally far apart in mels."""
    # The scale is linear up to a knee at 1 kHz, and logarithmic above it.
    knee_hz, knee_mel, log_step = 1000.0, 15.0, np.log(6.4) / 27
    steps = np.linspace(0, knee_mel + np.log(top_hz / knee_hz) / log_step, mels + 2)
    return knee_hz * np.where(steps < knee_mel, steps / knee_mel, np.exp((steps - knee_mel) * log_step))


def slaney_filters(config: FrontendConfig) -> Tensor:
    """Triangular filters [mels, fft_size // 2 + 1] of equal area on Slaney's mel scale."""
    nyquist = config.sample_rate / 2
    corners = slaney_corners(config.mels, nyquist)
    low, peak, high = corners[:-2, None], corners[1:-1, None], corners[2:, None]
    hz = np.linspace(0, nyquist, config.fft_size // 2 + 1)
    triangles = np.minimum((hz - low) / (peak - low), (high - hz) / (high - peak)).clip(min=0)
    return torch.from_numpy(triangles * 2 / (high - low)).float()


@settings.section
class SpecAugmentConfig:
    """SpecAugment (Park et al., 2019).

    A time mask covers at most `time_width` frames, and at most `time_share` of its clip.
    """

    frequency_masks: Annotated[int, Field(ge=0, le=_MAX_MASKS)] = 2
    frequency_width: NonNegativeInt = 15
    time_masks: Annotated[int, Field(ge=0, le=_MAX_MASKS)] = 4
    time_width: NonNegativeInt = 40
    time_share: Share = 0.05


def spec_augment(features: Tensor, lengths: Tensor, config: SpecAugmentConfig) -> Tensor:
    """Set random bands and stretches of features [batch, frames, mels] to zero, which is their mean."""
    _, frames, mels = features.shape
    all_mels = torch.full_like(lengths, mels)
    bands = _random_spans(config.frequency_masks, all_mels.clamp(max=config.frequency_width), all_mels, mels)
    longest = (lengths * config.time_share).long().clamp(max=config.time_width)
    stretches = _random_spans(config.time_masks, longest, lengths, frames)
    return features.masked_fill(stretches[:, :, None] | bands[:, None, :], 0)


def _random_spans(count: int, longest: Tensor, lengths: Tensor, size: int) -> Tensor:
    """A mask [batch, size] with `count` spans in a row. Each is up to `longest` and lies within `lengths`."""
    width_draw, start_draw = torch.rand(2, len(lengths), count, 1, device=lengths.device)
    widths = (width_draw * (longest[:, None, None] + 1)).long()
    starts = (start_draw * (lengths[:, None, None] - widths + 1)).long()
    positions = torch.arange(size, device=lengths.device)
    return ((positions >= starts) & (positions < starts + widths)).any(1)
