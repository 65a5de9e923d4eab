"""Changes to training audio that leave its words as they are: speed, pitch, volume, noise and reverb."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from newaconf.audio.read import Clip, Samples, measure_seconds, read_audio, resample
from newaconf.utils import settings
from newaconf.utils.progress import track

# The static set: each clip as it is, slower, faster, at another volume, and with noise.
_COPY_SPEEDS = (1.0, 0.9, 1.1, 1.0, 1.0)
_VOLUME_COPY, _NOISY_COPY = 3, 4
_VOLUME_DB = (-10.0, 6.0)
_SNR_DB = (10.0, 30.0)

# The dynamic changes, as the paper gives them.
_CHANCE = 0.5
_STRETCH = (0.8, 1.25)
_SEMITONES = (-4.0, 4.0)
_NOISE_AMPLITUDE = (0.001, 0.015)

_MAX_PAUSE_SECONDS = 0.8

# Keys that give each kind of draw its own random numbers.
_TEMPO_DRAWS, _STATIC_DRAWS, _DYNAMIC_DRAWS = 1, 2, 3

# The simulated room.
_RT60_SECONDS = (0.1, 0.5)  # The time in which the reverb falls by 60 dB.
_REVERB_DB = (-20.0, -3.0)
_ROOM_NOISE_DB = (-45.0, -15.0)
_ROOM_NOISE_SLOPE = (0.0, 1.0)  # From white noise to brown.
_LOWEST_HZ = 100
_FFT_STEP = 4096  # Lengths with a large prime factor are slow.


@settings.section
class AugmentationConfig:
    """`static` adds four fixed copies of each clip. The other changes are drawn afresh in each epoch.

    `dynamic` stretches, shifts pitch and adds noise. `speed_change` is the most by which tempo and pitch
    rise or fall together. `noisy_share` of the clips get noise, and `room_share` of them get a pause at
    each end, reverb and coloured noise.
    """

    static: bool = False
    dynamic: bool = False
    speed_change: Annotated[float, Field(ge=0, le=0.5)] = 0.0
    noisy_share: settings.Share = 0.0
    room_share: settings.Share = 0.0

    @property
    def adds_noise(self) -> bool:
        return self.static or self.dynamic or self.noisy_share > 0 or self.room_share > 0


class Noise:
    """Noise to add to training speech: a user's recordings, or Gaussian noise if there are none."""

    def __init__(self, recordings: Sequence[Clip], sample_rate: int) -> None:
        self._recordings, self._sample_rate = recordings, sample_rate
        self._seconds = np.array([measure_seconds(clip) for clip in track(recordings, "Reading noise")])

    def draw(self, length: int, random: np.random.Generator) -> Samples:
        """[length] samples with a root mean square of one, or zeros where a recording is silent."""
        if not self._recordings:
            return random.standard_normal(length, np.float32)
        chosen = random.choice(len(self._recordings), p=self._seconds / self._seconds.sum())
        seconds = length / self._sample_rate
        whole, spare = self._recordings[chosen], self._seconds[chosen] - seconds
        part = whole
        if spare > 0:
            part = replace(whole, offset=whole.offset + random.uniform(0, spare), duration=seconds)
        stretch = read_audio(part, self._sample_rate)
        looped = np.resize(stretch - stretch.mean(), length)
        return (looped / (looped.std() or 1)).astype(np.float32)


class _Tempos(NamedTuple):
    """How much faster each item is spoken. `speeds` raise its pitch too, and `stretches` do not.

    An item in a room has `pauses` [items, 2], in seconds, before and after it.
    """

    speeds: NDArray[np.float64]
    stretches: NDArray[np.float64]
    pauses: NDArray[np.float64]


class Augmenter:
    """Makes the items of an epoch. An item is a copy of a clip, numbered `copy * clips + clip`.

    Its sound follows from the seed, its number and the epoch, so that it is the same in any batch, process
    or resumed run.
    """

    def __init__(
        self, config: AugmentationConfig, seconds: list[float], seed: int, noise: Noise, sample_rate: int
    ) -> None:
        self._config, self._seconds, self._seed = config, seconds, seed
        self._noise, self._sample_rate = noise, sample_rate
        self._copies = len(_COPY_SPEEDS) if config.static else 1
        self._tempos = lru_cache(maxsize=1)(self._draw_tempos)

    def clip_of(self, item: int) -> int:
        return item % len(self._seconds)

    def seconds(self, epoch: int) -> list[float]:
        """The length of each item, which batches are planned on."""
        speeds, stretches, pauses = self._tempos(epoch)
        return (np.tile(self._seconds, self._copies) / speeds / stretches + pauses.sum(1)).tolist()

    def apply(self, samples: Samples, item: int, epoch: int) -> Samples:
        """The item, from the `samples` [time] of its clip."""
        speed, stretch, pauses = (each[item].tolist() for each in self._tempos(epoch))
        fixed, fresh = self._random(_STATIC_DRAWS, item), self._random(_DYNAMIC_DRAWS, item, epoch)
        copy, dynamic = item // len(self._seconds), self._config.dynamic

        if speed != 1:
            samples = resample(samples, self._sample_rate * speed, self._sample_rate)
        if copy == _VOLUME_COPY:
            samples = samples * np.float32(10 ** (fixed.uniform(*_VOLUME_DB) / 20))
        if copy == _NOISY_COPY:
            samples = self._with_noise(samples, fixed)

        semitones = fresh.uniform(*_SEMITONES) if dynamic and fresh.random() < _CHANCE else 0
        if semitones or stretch != 1:
            samples = self._stretched(samples, stretch, semitones)
        if dynamic and fresh.random() < _CHANCE:
            samples = samples + fresh.uniform(*_NOISE_AMPLITUDE) * self._noise.draw(len(samples), fresh)
        if fresh.random() < self._config.noisy_share:
            samples = self._with_noise(samples, fresh)
        if any(pauses):
            samples = np.pad(samples, [round(pause * self._sample_rate) for pause in pauses])
            samples = add_reverb(samples, self._noise.draw(len(samples), fresh), self._sample_rate, fresh)
        return samples

    def original_times(self, seconds: NDArray[np.float64], item: int, epoch: int) -> NDArray[np.float64]:
        """Where these moments of the item lie in its clip. Those in an added pause lie outside it."""
        speed, stretch, pauses = (each[item] for each in self._tempos(epoch))
        return (seconds - pauses[0]) * speed * stretch

    def _draw_tempos(self, epoch: int) -> _Tempos:
        random, change = self._random(_TEMPO_DRAWS, epoch), self._config.speed_change
        speeds = np.repeat(_COPY_SPEEDS[: self._copies], len(self._seconds))
        speeds *= random.uniform(1 - change, 1 + change, len(speeds))
        stretched = self._config.dynamic & (random.random(len(speeds)) < _CHANCE)
        stretches = np.where(stretched, random.uniform(*_STRETCH, len(speeds)), 1.0)
        in_room = random.random((len(speeds), 1)) < self._config.room_share
        return _Tempos(speeds, stretches, in_room * random.uniform(0, _MAX_PAUSE_SECONDS, (len(speeds), 2)))

    def _random(self, *key: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=key))

    def _with_noise(self, samples: Samples, random: np.random.Generator) -> Samples:
        level = float(samples.std()) * 10 ** (-random.uniform(*_SNR_DB) / 20)
        return samples + level * self._noise.draw(len(samples), random)

    def _stretched(self, samples: Samples, stretch: float, semitones: float) -> Samples:
        from python_stretch import Signalsmith  # Only `dynamic` needs it.

        stretcher = Signalsmith.Stretch(seed=0)
        stretcher.preset(1, self._sample_rate)
        stretcher.setTransposeSemitones(semitones)
        stretcher.setTimeFactor(stretch)
        return np.asarray(stretcher.process(np.ascontiguousarray(samples[None])))[0]


def add_reverb(samples: Samples, noise: Samples, sample_rate: int, random: np.random.Generator) -> Samples:
    """`samples` [time] in a simulated room, with `noise` [time] added in a random colour.

    This makes studio speech serve for a phone's recordings too.
    """
    taps = int(random.uniform(*_RT60_SECONDS) * sample_rate)
    response = random.standard_normal(taps, np.float32) * np.logspace(0, -3, taps, dtype=np.float32)
    response *= 10 ** (random.uniform(*_REVERB_DB) / 20) / np.linalg.norm(response)
    response[0] = 1

    size = -(-(len(samples) + taps) // _FFT_STEP) * _FFT_STEP
    speech = np.fft.rfft(samples, size) * np.fft.rfft(response, size)
    hz = np.fft.rfftfreq(size, 1 / sample_rate).astype(np.float32)
    coloured = np.fft.rfft(noise, size) / np.maximum(hz, _LOWEST_HZ) ** random.uniform(*_ROOM_NOISE_SLOPE)
    gain = 10 ** (random.uniform(*_ROOM_NOISE_DB) / 20)
    level = gain * np.linalg.norm(speech) / (np.linalg.norm(coloured) or 1)
    return np.fft.irfft(speech + level * coloured, size)[: len(samples)].astype(np.float32)
