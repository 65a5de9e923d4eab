import pytest
import torch
from tokenizers import Tokenizer
from tokenizers.models import BPE

import newaconf
from newaconf.model import pad
from newaconf.scoring import score
from tests.helpers import read_jsonl
from tests.port.parakeets import VOCABULARY, tiny_parakeet


@torch.no_grad()
def test_a_small_random_parakeet_equals_transformers(tmp_path):
    from transformers import ParakeetFeatureExtractor, ParakeetProcessor, TokenizersBackend

    theirs = tiny_parakeet(tmp_path)
    ours = newaconf.load(tmp_path, device="cpu").model
    features, lengths = pad([torch.randn(90, 80), torch.randn(41, 80)], ours.device)
    encoded = ours.encoder(features, lengths)
    for clip, length, frames in zip(features, lengths, encoded.frames, strict=True):
        expected = theirs(input_features=clip[None, :length]).logits[0].log_softmax(-1)
        torch.testing.assert_close(ours.log_probs(frames[: len(expected)]), expected, atol=1e-4, rtol=0)
    assert ours.tokenizer.encode("aa a") == [1, 3, 1]

    # Saved again by transformers, the front end's settings move into the processor's file.
    (tmp_path / "preprocessor_config.json").unlink()
    tokenizer = TokenizersBackend(tokenizer_object=Tokenizer(BPE(VOCABULARY, [("▁", "a")])))
    ParakeetProcessor(ParakeetFeatureExtractor(preemphasis=0.9), tokenizer).save_pretrained(tmp_path)
    assert newaconf.load(tmp_path, device="cpu").model.config.frontend.preemphasis == 0.9


@pytest.mark.slow
def test_the_released_parakeet_gives_transformers_transcripts(shared):
    folder = shared / "data/librispeech"
    rows = read_jsonl(folder / "parakeet-expected.jsonl")
    transcripts = newaconf.load("nvidia/parakeet-ctc-0.6b", precision="fp32").transcribe(
        [folder / row["audio_filepath"] for row in rows]
    )
    found = [transcript.text for transcript in transcripts]
    assert found == [row["parakeet"] for row in rows]
    assert round(score([row["text"] for row in rows], found).wer, 2) == 4.33
