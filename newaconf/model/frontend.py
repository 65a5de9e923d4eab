"""Log-mel features, computed for each clip as if it were alone in its batch."""

from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from newaconf.model.config import FrontendConfig
from newaconf.model.padding import padding_mask

Count = TypeVar("Count", int, Tensor)

_LOG_GUARD = 2.0**-24
_DEVIATION_GUARD = 1e-5


class LogMel(nn.Module):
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
            self.filters.copy_(mel_filters(config))

    def frame_count(self, samples: Count) -> Count:
        return samples // self.config.hop + (1 if self.config.edges == "reflect" else 0)

    def forward(self, audio: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Audio [batch, samples] to float32 features [batch, frames, mels] and their lengths [batch]."""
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
            log_mels = torch.log(power @ self.filters.T + _LOG_GUARD)
            frames = self.frame_count(lengths)
            return standardise(log_mels, frames), frames

    def _extend_edges(self, audio: Tensor, lengths: Tensor) -> Tensor:
        """Add half an FFT before each clip and after its own end: [batch, samples + fft_size]."""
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
    features: Tensor, lengths: Tensor, variance_guard: float = 0, deviation_guard: float = _DEVIATION_GUARD
) -> Tensor:
    """Zero mean and unit deviation for each mel of each clip, and zeros in the padding."""
    padding = padding_mask(lengths, features.shape[1])[..., None]
    count = lengths[:, None, None]
    # Measured from the first frame, a constant mel is exactly zero. Otherwise the division would blow
    # its rounding error up into a signal that depends on the batch.
    features = (features - features[:, :1]).masked_fill(padding, 0)
    centred = (features - features.sum(1, keepdim=True) / count.clamp(min=1)).masked_fill(padding, 0)
    deviation = (centred.square().sum(1, keepdim=True) / (count - 1).clamp(min=1) + variance_guard).sqrt()
    return centred / (deviation + deviation_guard)


def mel_filters(config: FrontendConfig) -> Tensor:
    """Triangles of equal area on Slaney's mel scale, [mels, fft_size // 2 + 1]."""
    # The scale is linear up to a knee at 1 kHz, and logarithmic above it.
    knee_hz, knee_mel, log_step = 1000.0, 15.0, np.log(6.4) / 27
    nyquist = config.sample_rate / 2
    mels = np.linspace(0, knee_mel + np.log(nyquist / knee_hz) / log_step, config.mels + 2)
    corners = knee_hz * np.where(mels < knee_mel, mels / knee_mel, np.exp((mels - knee_mel) * log_step))
    low, peak, high = corners[:-2, None], corners[1:-1, None], corners[2:, None]
    hz = np.linspace(0, nyquist, config.fft_size // 2 + 1)
    triangles = np.minimum((hz - low) / (peak - low), (high - hz) / (high - peak)).clip(min=0)
    return torch.from_numpy(triangles * 2 / (high - low)).float()
