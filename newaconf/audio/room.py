"""A simulated room, for studio speech that is to serve for a phone's recordings too."""

import numpy as np

from newaconf.audio.read import Samples

_REVERBERATION_SECONDS = (0.1, 0.5)  # The time in which the echo falls by 60 dB.
_ECHO_DB = (-20.0, -3.0)
_NOISE_DB = (-45.0, -15.0)
_NOISE_SLOPE = (0.0, 1.0)  # From white noise to brown.
_LOWEST_HZ = 100
_FFT_STEP = 4096  # Lengths with a large prime factor are slow.


def in_a_room(samples: Samples, noise: Samples, sample_rate: int, random: np.random.Generator) -> Samples:
    """`samples` [time] with an echo, and with `noise` [time] in a random colour."""
    taps = int(random.uniform(*_REVERBERATION_SECONDS) * sample_rate)
    response = random.standard_normal(taps, np.float32) * np.logspace(0, -3, taps, dtype=np.float32)
    response *= 10 ** (random.uniform(*_ECHO_DB) / 20) / np.linalg.norm(response)
    response[0] = 1

    size = -(-(len(samples) + taps) // _FFT_STEP) * _FFT_STEP
    speech = np.fft.rfft(samples, size) * np.fft.rfft(response, size)
    hz = np.fft.rfftfreq(size, 1 / sample_rate).astype(np.float32)
    hum = np.fft.rfft(noise, size) / np.maximum(hz, _LOWEST_HZ) ** random.uniform(*_NOISE_SLOPE)
    level = 10 ** (random.uniform(*_NOISE_DB) / 20) * np.linalg.norm(speech) / (np.linalg.norm(hum) or 1)
    return np.fft.irfft(speech + level * hum, size)[: len(samples)].astype(np.float32)
