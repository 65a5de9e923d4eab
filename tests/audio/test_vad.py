import subprocess
import sys

import numpy as np
import onnxruntime
import torch

from newaconf.audio import vad
from tests.helpers import RATE, bursts, noise


def test_the_network_gives_what_sileros_own_does_frame_by_frame(slr43_test_audio):
    path = vad.distribution("silero-vad").locate_file("silero_vad/data/silero_vad.onnx")
    session, state = onnxruntime.InferenceSession(path), np.zeros((2, 1, 128), np.float32)
    samples = np.concatenate([noise(RATE), *slr43_test_audio[:2]])[: 200 * 512]
    padded, expected = np.pad(samples, (64, 0)), []
    for start in range(0, len(samples), 512):
        inputs = {"input": padded[None, start : start + 576], "state": state, "sr": np.array(RATE)}
        probability, state = session.run(None, inputs)
        expected.append(probability.item())
    assert min(expected) < 0.1 < 0.9 < max(expected)
    with torch.no_grad():
        np.testing.assert_allclose(vad.silero()(vad.spectra(torch.from_numpy(samples))), expected, atol=1e-4)


def test_the_result_is_the_same_however_the_blocks_fall():
    random = np.random.default_rng(0)
    for length in (1, 511, 512, 1024 * 512 - 1, 1024 * 512, 70 * RATE):
        samples = bursts(length)
        whole = vad.detect_speech([samples])
        parts = vad.detect_speech(np.split(samples, np.sort(random.integers(0, length, 9))))
        assert (len(whole.speech), whole.seconds) == (-(-length // 512), length / RATE)
        np.testing.assert_array_equal(parts.speech, whole.speech)
        np.testing.assert_array_equal(parts.level, whole.level)


def test_it_leaves_torch_as_it_was():
    script = """
import sys, numpy, torch
torch.set_num_threads(3)
state = torch.get_rng_state()
from newaconf.audio.vad import detect_speech
detect_speech([numpy.ones(16000, numpy.float32)])
loaded = {"silero_vad", "torchaudio"} & {*sys.modules}
print(torch.get_num_threads(), state.equal(torch.get_rng_state()), loaded)
"""
    done = subprocess.run([sys.executable, "-W", "error", "-c", script], capture_output=True, text=True)
    assert done.stdout == "3 True set()\n", done.stderr
