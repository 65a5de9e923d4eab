"""An exported model, run by the programs that it is exported for."""

from dataclasses import replace

import onnx_asr
import onnxruntime
import pytest
import sherpa_onnx
import torch

from newaconf.decode.greedy import decode_greedily
from newaconf.model.config import FrontendConfig
from newaconf.model.folder import save_model
from newaconf.model.padding import pad
from newaconf.port.onnx import export_onnx
from newaconf.port.source import open_model
from newaconf.scoring.rates import score
from tests.helpers import RATE, noise, read_jsonl, snapshot, tiny_model


def encode(model, features):
    """As the exported graph does, in whole frames of the encoder."""
    with torch.no_grad():
        return model.encoder(features, torch.tensor([features.shape[1] // 4 * 4]))


def test_onnx_asr_and_sherpa_onnx_transcribe_with_it(cli, shared, slr43_test_audio, tmp_path):
    source, clips = shared / "checkpoints/nemo3", slr43_test_audio[:30]
    assert cli("export", source, tmp_path).status == 0
    model = open_model(source)
    loaded = onnx_asr.load_model("nemo-conformer-ctc", tmp_path)
    nemos = (model.frontend(*pad([torch.from_numpy(clip)], model.device))[0][:, :-1] for clip in clips)
    ours = [decode_greedily(model, "ctc", encode(model, each))[0].text for each in nemos]
    assert score(ours, [loaded.recognize(clip) for clip in clips]).cer < 1

    files = (str(tmp_path / name) for name in ("model.onnx", "tokens.txt"))
    sherpa = sherpa_onnx.OfflineRecognizer.from_nemo_ctc(*files)
    streams = [sherpa.create_stream() for _ in slr43_test_audio]
    for stream, clip in zip(streams, slr43_test_audio, strict=True):
        stream.accept_waveform(RATE, clip)
        sherpa.decode_stream(stream)
    # Its features are framed and floored as Kaldi's are, so it makes other mistakes than NeMo.
    texts = [row["text"] for row in read_jsonl(shared / "data/slr43/test.jsonl")]
    upstream = [row["ctc"] for row in read_jsonl(source / "expected.jsonl")]
    assert score(texts, [each.result.text for each in streams]).cer < score(texts, upstream).cer + 1


def test_a_rotary_model_gives_its_own_log_probs_in_a_padded_batch(tmp_path):
    model = tiny_model(positions="rotary", layers=1)
    export_onnx(model, tmp_path)
    audio = pad([torch.from_numpy(noise(size)) for size in (9000, 30_000, 21_111)], model.device)
    features, lengths = model.frontend(*audio)
    inputs = {"audio_signal": features.mT.numpy(), "length": lengths.numpy()}
    (found,) = map(torch.from_numpy, onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, inputs))
    for clip, length in enumerate(lengths):
        alone = model.log_probs(encode(model, features[clip, None, :length]).frames[0, : length // 4])
        torch.testing.assert_close(found[clip, : len(alone)], alone, atol=1e-4, rtol=0)
        assert (found[clip, len(alone) :].argmax(-1) == model.blank).all()
    assert b"newaconf/model" not in (tmp_path / "model.onnx").read_bytes()


@pytest.mark.parametrize(
    ("frontend", "out", "message"),
    [(FrontendConfig(), "model", "would be lost"), (FrontendConfig(preemphasis=0.5), "onnx", "needs others")],
)
def test_what_would_not_work_is_refused(cli, tmp_path, frontend, out, message):
    model = tiny_model()
    model.config = replace(model.config, frontend=frontend)
    save_model(model, tmp_path / "model")
    before = snapshot(tmp_path)
    assert message in cli("export", tmp_path / "model", tmp_path / out).err
    assert snapshot(tmp_path) == before
