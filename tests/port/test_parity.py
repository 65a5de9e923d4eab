"""Trained models against what NeMo itself computed, on real speech."""

import numpy as np
import pytest
import torch

import newaconf
from newaconf.audio import Clip, read_audio
from newaconf.model import pad
from tests.helpers import DEVICES, RATE, read_jsonl

CHECKPOINTS = ["nepconformer/small.nemo", "nepconformer/small.ckpt", "nemo3/small.nemo"]


@pytest.mark.parametrize("name", CHECKPOINTS)
@torch.no_grad()
def test_features_encoder_and_log_probs_in_one_padded_batch(cli, shared, tmp_path, name):
    source = shared / "checkpoints" / name
    assert cli("convert", source, tmp_path / "model").status == 0
    asr, expected = newaconf.load(tmp_path / "model", device="cpu"), np.load(source.parent / "expected.npz")
    paths = sorted((shared / "data/slr54").rglob("*.flac"), key=lambda path: path.name)[:4]
    batch = pad([torch.from_numpy(read_audio(Clip(path), RATE)) for path in paths], asr.model.device)
    (features, feature_lengths), encoded = asr.model.frontend(*batch), asr.model(*batch)
    for index, path in enumerate(paths):
        found = {
            "features": features[index, : feature_lengths[index]],
            "encoder": encoded.frames[index, : encoded.lengths[index]],
            "log_probs": asr.log_probs(path),
        }
        for kind, values in found.items():
            np.testing.assert_allclose(values, expected[f"{path.stem}.{kind}"], atol=1e-3, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["nepconformer/small.nemo", "nemo3/small.nemo"])
def test_transcripts(shared, slr43_test_audio, name, device):
    assert_nemos_transcripts(shared / "checkpoints" / name, slr43_test_audio, slice(None), 32, device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_transcripts_of_one_clip_at_a_time(shared, slr43_test_audio, sample, name, device):
    assert_nemos_transcripts(shared / "checkpoints" / name, slr43_test_audio, sample, 1, device)


def assert_nemos_transcripts(source, clips, chosen, batch_size, device):
    transcripts = newaconf.load(source, device=device, precision="fp32").transcribe(
        clips[chosen], RATE, batch_size=batch_size
    )
    rows = read_jsonl(source.parent / "expected.jsonl")[chosen]
    assert [each.text for each in transcripts] == [row["ctc"] for row in rows]
