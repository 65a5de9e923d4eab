"""Tiny random models against what NeMo computed with them. These tests need no reference data."""

import numpy as np
import pytest
import torch

import newaconf
from newaconf.model import LogMel, pad
from newaconf.port import convert, open_model
from tests.helpers import DEVICES, RATE
from tests.port.archives import NEMO_2, NEMO_3, Archive

CLIPS = range(3)


@pytest.fixture(params=[NEMO_2, NEMO_3], ids=lambda folder: folder.name)
def folder(request):
    return request.param


@pytest.fixture
def expected(folder):
    return dict(np.load(folder / "expected.npz"))


@pytest.fixture
def clips(expected):
    return [(expected[f"{clip}.samples"] / 2**15).astype(np.float32) for clip in CLIPS]


@torch.no_grad()
def test_features_encoder_and_log_probs_in_one_padded_batch(folder, expected, clips, tmp_path):
    convert(str(folder / "tiny.nemo"), str(tmp_path / "model"))
    asr = newaconf.load(tmp_path / "model", device="cpu")
    batch = pad([torch.from_numpy(clip) for clip in clips], asr.model.device)
    (features, feature_lengths), encoded = asr.model.frontend(*batch), asr.model(*batch)
    for clip in CLIPS:
        found = {
            "features": features[clip, : feature_lengths[clip]],
            "encoder": encoded.frames[clip, : encoded.lengths[clip]],
            "log_probs": asr.log_probs(clips[clip], RATE),
        }
        for kind, values in found.items():
            np.testing.assert_allclose(values, expected[f"{clip}.{kind}"], atol=1e-3, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize("head", ["ctc", "rnnt"])
def test_greedy_transcripts(folder, expected, clips, head, batch_size, device):
    transcripts = newaconf.load(folder, device=device, precision="fp32").transcribe(
        clips, RATE, head=head, batch_size=batch_size
    )
    assert [each.text for each in transcripts] == [expected[f"{clip}.{head}"] for clip in CLIPS]


def test_a_ctc_model_with_the_same_weights(folder, expected, clips, tmp_path):
    asr = newaconf.load(Archive.read(folder / "tiny.nemo").only_ctc().write(tmp_path / "a.nemo"))
    assert [each.text for each in asr.transcribe(clips, RATE)] == [expected[f"{clip}.ctc"] for clip in CLIPS]


def test_our_own_window_and_filters_are_nemos(folder):
    ported = open_model(folder).frontend
    torch.testing.assert_close(LogMel(ported.config).state_dict(), ported.state_dict(), atol=1e-7, rtol=0)
