import json

import pytest
import safetensors.torch
import torch
from huggingface_hub import constants
from torch.nn import functional

import newaconf
from newaconf.model import load_model, pad, use_precision, write_weights
from newaconf.port import locate
from newaconf.text import Tokenizer
from newaconf.utils.errors import UserError
from tests.helpers import DEVICES, RATE, TONES, bursts
from tests.w2v_berts import tiny_w2v_bert


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return tiny_w2v_bert(tmp_path_factory.mktemp("released"))


@pytest.fixture
def model(released):
    start = load_model(released)
    torch.manual_seed(0)
    return start.adapted(Tokenizer.from_pieces(["<unk>", "▁", *TONES]), start.text, ["ctc"], None).eval()


@torch.no_grad()
def hidden_states(model, clips, precision="fp32"):
    with use_precision(precision):
        return list(
            model.encoder.layer_outputs(*pad([torch.from_numpy(clip) for clip in clips], model.device))
        )


@torch.no_grad()
def assert_matches_transformers(model, folder, clips, tolerance):
    """Ours in one batch, and theirs one by one."""
    import transformers

    network = transformers.Wav2Vec2BertModel.from_pretrained(folder).eval()
    ours = hidden_states(model, clips)
    batch = pad([torch.from_numpy(clip) for clip in clips], model.device)
    _, lengths = model.encode_lower(*batch, model.config.encoder.layers)
    for row, clip in enumerate(clips):
        inputs = transformers.SeamlessM4TFeatureExtractor()(clip, sampling_rate=RATE, return_tensors="pt")
        frames = int(inputs.attention_mask.sum())
        assert frames == lengths[row]
        theirs = network(**inputs, output_hidden_states=True).hidden_states[1:]
        for found, expected in zip(ours, theirs[: model.config.encoder.layers], strict=True):
            torch.testing.assert_close(
                found[row, :frames].cpu(), expected[0, :frames], atol=tolerance, rtol=0
            )


@pytest.mark.parametrize("device", DEVICES)
def test_hidden_states_are_those_of_transformers(model, released, device):
    clips = [bursts(length, length) for length in (1500, 8000, 8160, 9 * RATE)]
    assert_matches_transformers(model.to(device), released, clips, 1e-4 if device == "cpu" else 1e-3)


@pytest.mark.parametrize("is_exact", [True, False])
def test_a_clip_does_not_depend_on_its_batch(model, is_exact):
    clips = [torch.from_numpy(bursts(length, length)) for length in (1, 500, 560, 900, 7000, 7333, 9 * RATE)]
    with torch.no_grad(), use_precision("fp32" if is_exact else model.reference_precision):
        together = model.encode(*pad(clips, model.device))
        assert together.frames.isfinite().all()
        for clip, frames, length in zip(clips, *together[:2], strict=True):
            alone = model.encode(*pad([clip], model.device))
            assert length == alone.lengths == model.frame_count(len(clip))
            torch.testing.assert_close(frames[:length], alone.frames[0, :length], atol=1e-4, rtol=0)


def test_the_fast_path_is_near_the_exact_one(model):
    if model.reference_precision != "int8":
        pytest.skip("the 8-bit kernels are for x86")
    exact, fast = (hidden_states(model, [bursts(6 * RATE)], each)[-1] for each in ("fp32", "int8"))
    assert 0.99 < functional.cosine_similarity(exact, fast, dim=-1).min() < 1


@pytest.mark.parametrize("frames", [1, 200, 384, 385, 900])
@torch.no_grad()
def test_local_attention_is_plain_attention_of_128_frames_to_the_384_around_them(model, frames):
    attention, x = model.encoder.layers[0].attention, torch.randn(1, frames, 32)
    found = attention(x, None, local=True)
    for start in range(0, frames, 128):
        first = max(min(start - 128, frames - 384), 0)
        expected = attention(x[:, first : first + 384], None, local=False)[:, start - first :][:, :128]
        torch.testing.assert_close(found[:, start : start + 128], expected, atol=1e-5, rtol=0)


def test_a_saved_model_is_the_same_model(model, tmp_path):
    model.save(tmp_path)
    assert load_model(tmp_path).fingerprint() == model.fingerprint()
    write_weights(model.state_dict(), tmp_path / "streamed")
    assert (tmp_path / "streamed").read_bytes() == safetensors.torch.save(model.state_dict())


def test_the_bare_encoder_says_that_it_must_be_trained(released, cli, tmp_path):
    assert cli("convert", released, tmp_path / "ported").status == 0
    for source in (released, tmp_path / "ported"):
        asr = newaconf.load(source)
        for call in (asr.transcribe, asr.log_probs, lambda *_, asr=asr: asr.beam_search()):
            with pytest.raises(UserError, match="Give it to `newaconf train` as --init"):
                call(bursts(RATE), RATE)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"position_embeddings_type": "rotary"}, "must be relative_key"),
        ({"num_hidden_layers": 12}, "lacks tensors"),
        ({"num_hidden_layers": 10**9}, "at most"),
        ({"intermediate_size": 65}, "do not fit"),
        ({"hidden_size": None}, "whole number"),
    ],
)
def test_another_network_is_refused(released, tmp_path, change, message):
    (tmp_path / "model.safetensors").symlink_to(released / "model.safetensors")
    (tmp_path / "config.json").write_text(
        json.dumps(json.loads((released / "config.json").read_text()) | change)
    )
    with pytest.raises(UserError, match=message):
        load_model(tmp_path)


def test_offline_one_message_says_what_to_download(cli, monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    done = cli("convert", "facebook/w2v-bert-2.0", tmp_path / "out")
    (message,) = done.err.splitlines()
    assert done.status == 1
    assert "hf download facebook/w2v-bert-2.0 config.json model.safetensors --revision da985ba" in message


@pytest.mark.slow
def test_the_released_encoder_gives_the_hidden_states_of_transformers(slr43_test_audio):
    folder = locate("facebook/w2v-bert-2.0")
    assert_matches_transformers(load_model(folder), folder, slr43_test_audio[:8], 1e-3)
