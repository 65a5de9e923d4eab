"""`Recognizer.encode` against NeMo and transformers. The other families have their own tests."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import newaconf
from newaconf.inference import Recognizer
from newaconf.model import TransducerConfig
from newaconf.text import TextConfig, Tokenizer
from tests.helpers import RATE, bursts, noise, tiny_model
from tests.port.archives import NEMO_2, NEMO_3
from tests.w2v_berts import tiny_w2v_bert
from tests.whispers import tiny_whisper

CLIP = bursts(RATE + 250)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("folder", [NEMO_2, NEMO_3], ids=lambda folder: folder.name)
def test_a_conformer_gives_nemos_output(folder):
    asr, expected = newaconf.load(folder, device="cpu"), np.load(folder / "expected.npz")
    for clip in range(3):
        for layer in (None, -1):
            found = asr.encode(expected[f"{clip}.samples"], RATE, layer=layer)
            np.testing.assert_allclose(found, expected[f"{clip}.encoder"], atol=1e-3, rtol=0)


def test_a_conformers_layers_are_what_hooks_see():
    asr, seen = Recognizer(tiny_model(layers=3), "cpu"), []
    found = [asr.encode(CLIP, RATE, layer=layer) for layer in range(4)]
    layers = asr.model.encoder.layers
    layers[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0]))
    for layer in layers:
        layer.register_forward_hook(lambda *arguments: seen.append(arguments[-1][0]))
    frames = len(asr.log_probs(CLIP, RATE))
    assert_close(found, [each[:frames] for each in seen])


@torch.no_grad()
def test_a_w2v_bert_gives_the_hidden_states_of_transformers(tmp_path):
    import transformers

    asr = newaconf.load(tiny_w2v_bert(tmp_path), device="cpu", precision="fp32")
    inputs = transformers.SeamlessM4TFeatureExtractor()(CLIP, sampling_rate=RATE, return_tensors="pt")
    network = transformers.Wav2Vec2BertModel.from_pretrained(tmp_path).eval()
    states = network(**inputs, output_hidden_states=True).hidden_states
    expected = torch.cat(states[:5])[:, : inputs.attention_mask.sum()]
    assert_close(torch.stack([asr.encode(CLIP, RATE, layer=layer) for layer in range(5)]), expected)
    assert_close(asr.encode(CLIP, RATE), functional.layer_norm(expected[2:], (32,)).mean(0))

    tokenizer = Tokenizer.from_pieces(["<unk>", "▁", "क"])
    trained = Recognizer(asr.model.adapted(tokenizer, TextConfig(), ["ctc"], TransducerConfig()), "cpu")
    assert_close(trained.model.log_probs(trained.encode(CLIP, RATE)), trained.log_probs(CLIP, RATE))
    assert functional.cosine_similarity(trained.encode(CLIP, RATE, layer=-1), expected[4]).min() > 0.99
    assert trained.encode(noise(100), RATE, layer=1).shape == (0, 32)


@torch.no_grad()
def test_a_whisper_gives_the_hidden_states_of_transformers_less_the_padding(tmp_path):
    import transformers

    asr = newaconf.load(tiny_whisper(tmp_path), device="cpu")
    inputs = transformers.WhisperProcessor.from_pretrained(tmp_path)(
        CLIP, sampling_rate=RATE, return_tensors="pt"
    )
    encoder = transformers.WhisperModel.from_pretrained(tmp_path).encoder
    states = encoder(inputs.input_features, output_hidden_states=True).hidden_states
    for layer, expected in [*enumerate(states), (None, states[-1])]:
        assert_close(asr.encode(CLIP, RATE, layer=layer), expected[0, :51])
    with pytest.raises(newaconf.UserError, match="longer than 2 s"):
        asr.encode(noise(2 * RATE + 1), RATE)


def test_limits_and_modes():
    asr = Recognizer(tiny_model(), "cpu")
    expected = asr.encode(CLIP, RATE)
    asr.model.set_dropout(0.5)
    asr.model.train()
    assert torch.equal(asr.encode(CLIP, RATE), expected)
    assert not expected.requires_grad
    assert asr.encode(noise(100), RATE, layer=1).shape == (0, 32)
    rounded = Recognizer(asr.model, "cpu", "bf16").encode(CLIP, RATE, layer=2)
    assert functional.cosine_similarity(rounded, expected).min() > 0.99
    for layer in (3, -4, 1.5, "last"):
        with pytest.raises(newaconf.UserError, match="numbered 0 to 2"):
            asr.encode(CLIP, RATE, layer=layer)
    with pytest.raises(newaconf.UserError, match="longer than 120 s"):
        asr.encode(np.zeros(121 * RATE), RATE)
