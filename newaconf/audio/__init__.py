"""Reading and augmenting audio. `vad` and `segmentation` load torch, so import those two by name."""

from newaconf.audio.augment import AugmentationConfig, Augmenter, Noise
from newaconf.audio.read import (
    AUDIO_SUFFIXES,
    AudioError,
    Clip,
    Samples,
    TooLong,
    Transient,
    count_channels,
    estimate_seconds,
    is_named_as_audio,
    is_recording,
    measure_seconds,
    read_audio,
    stream_audio,
    to_samples,
)
