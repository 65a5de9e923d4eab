"""How loud a recording is, frame by frame, and how far that is above its noise."""

from collections.abc import Iterable

import numpy as np
import soxr
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from newaconf.audio.read import Samples

Decibels = NDArray[np.float32]

SAMPLE_RATE = 16_000
FRAME_RATE = 100

_HOP = SAMPLE_RATE // FRAME_RATE
_WINDOW = np.hanning(4 * _HOP + 1)[:-1].astype(np.float32)
# Below it lie DC, hum and rumble. Above it is more hiss than speech.
_BAND = slice(200 * len(_WINDOW) // SAMPLE_RATE, 5000 * len(_WINDOW) // SAMPLE_RATE)
_SMOOTHING_FRAMES = 5
_DIGITAL_SILENCE = -100.0  # The rounding noise of 16-bit samples is just below this.
_FADE_FRAMES = 6  # How far the window and the smoothing spread digital silence.
_NOISE_FRAMES = 3 * FRAME_RATE  # A sound that lasts this long without a dip is noise.
_STEADY_DB = 3.0
_FEWEST_STEADY_WINDOWS = 25  # A second. Anything shorter might be one held vowel.


def frame_levels(blocks: Iterable[Samples]) -> Decibels:
    """The level in the speech band, [frames], in dB of full scale. Only one block is held at a time."""
    powers, pending = [], np.zeros(0, np.float32)
    for block in blocks:
        pending = np.concatenate([pending, block])
        if len(pending) >= SAMPLE_RATE:  # FFmpeg's blocks are too small to transform one by one.
            powers.append(_powers(pending))
            pending = pending[len(powers[-1]) * _HOP :]
    power = np.concatenate([*powers, _powers(pending)])
    if not len(power):
        return power
    levels = 10 * np.log10(np.maximum(power, 1e-12))
    # No window is centred on the first two frames or the last one.
    return around(np.pad(levels, (2, 1), "edge"), _SMOOTHING_FRAMES).mean(1)


def above_noise(levels: Decibels) -> Decibels:
    """Each frame's height above the noise floor at that time. Digital silence has none."""
    silent = levels < _DIGITAL_SILENCE
    # An editor's silence says nothing about the noise in the sound beside it.
    measured = np.flatnonzero(~around(silent, 2 * _FADE_FRAMES + 1).any(1))
    if not len(measured):
        return np.zeros_like(levels)
    # A morphological opening. Unlike a running minimum, it follows a step or a slope without lag.
    width = min(_NOISE_FRAMES, len(measured))
    lowest = sliding_window_view(levels[measured], width).min(1)
    floor = sliding_window_view(np.pad(lowest, width - 1, "edge"), width).max(1)
    return np.maximum(levels - np.interp(np.arange(len(levels)), measured, floor), 0).astype(np.float32)


def is_steady(samples: Samples, sample_rate: int) -> bool:
    """Whether a clip is only silence, or a sound whose level never changes as that of speech does."""
    powers = _powers(soxr.resample(samples, sample_rate, SAMPLE_RATE), hop=len(_WINDOW))
    powers = powers.clip(min=10 ** (_DIGITAL_SILENCE / 10))
    if len(powers) < _FEWEST_STEADY_WINDOWS:
        return not samples.any()
    low, middle, high = np.quantile(10 * np.log10(np.convolve(powers, np.ones(3), "valid")), (0.1, 0.5, 1))
    return bool(max(high - middle, middle - low) < _STEADY_DB)


def around(values: NDArray, width: int) -> NDArray:
    """A view of the `width` values centred on each one: [frames, width]. `width` is odd."""
    return sliding_window_view(np.pad(values, width // 2, "edge"), width)


def _powers(samples: Samples, hop: int = _HOP) -> NDArray[np.float32]:
    if len(samples) < len(_WINDOW):
        return np.zeros(0, np.float32)
    spectra = np.fft.rfft(sliding_window_view(samples, len(_WINDOW))[::hop] * _WINDOW)[:, _BAND]
    return (np.square(np.abs(spectra)).sum(1) * 2 / (len(_WINDOW) * _WINDOW @ _WINDOW)).astype(np.float32)
