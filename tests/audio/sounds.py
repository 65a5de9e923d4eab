"""Sounds to read back, and files that other programs than libsndfile write."""

import av
import numpy as np


def sine(rate, seconds=1.0, hz=440):
    return (0.5 * np.sin(2 * np.pi * hz * np.arange(round(rate * seconds)) / rate)).astype(np.float32)


def encode(path, channels, rate, codec="aac", **options):
    """Write one or two `channels`, each [time], with FFmpeg."""
    layout = ("mono", "stereo")[len(channels) - 1]
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream(codec, rate=rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.stack(channels), format="fltp", layout=layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path
