"""The toy family of docs/architecture.md, which takes one new file and one entry in `FAMILIES`."""

import pytest
import torch

import newaconf
from newaconf.model import FAMILIES, load_model, save_model
from newaconf.text import Tokenizer
from tests.helpers import RATE, bursts, python_blocks, tone_corpus


@pytest.fixture
def toy(tmp_path):
    names = {"__name__": __name__}
    exec(python_blocks("docs/architecture.md")[0], names)
    FAMILIES.append(names["ToyModel"])
    torch.manual_seed(0)
    model = names["ToyModel"](names["ToyConfig"](width=24), Tokenizer.from_pieces(["<unk>", "▁", *"कख"]))
    save_model(model, tmp_path / "toy")
    yield tmp_path / "toy"
    FAMILIES.pop()


def test_it_is_saved_loaded_and_decoded_with_word_times(toy):
    recognizer = newaconf.load(toy, device="cpu")
    model = recognizer.model
    assert (type(model).__name__, model.config) == ("ToyModel", model.CONFIG(width=24))
    for search in (None, recognizer.beam_search(beam=4)):
        transcript = recognizer.transcribe(bursts(RATE), RATE, search=search)
        assert transcript.words
        assert all(0 <= word.start < word.end <= 1 for word in transcript.words)


def test_it_encodes_with_no_more_code(toy):
    asr, clip = newaconf.load(toy, device="cpu"), bursts(RATE)
    frames = asr.encode(clip, RATE)
    assert frames.shape == (asr.model.frame_count(RATE), 24)
    assert torch.equal(asr.encode(clip, RATE, layer=-1), frames)
    with pytest.raises(newaconf.UserError, match="only its last layer"):
        asr.encode(clip, RATE, layer=0)


@pytest.mark.parametrize("options", [[], ["--set", "freeze.encoder=true", "--set", "cache.enabled=true"]])
def test_it_is_fine_tuned_on_new_letters(toy, tmp_path, cli, options):
    train, dev = tone_corpus(tmp_path, 8), tone_corpus(tmp_path, 2, seed=1, name="dev")
    settings = ("epochs=4", "batch_clips=2", "tokenizer_type=char", "optimiser.learning_rate=0.5")
    options = [*options, *(word for setting in settings for word in ("--set", setting))]
    outcome = cli("train", "--train", train, "--dev", dev, "--init", toy, "--out", tmp_path / "exp", *options)
    assert outcome.status == 0, outcome.err
    before, after = load_model(toy), load_model(tmp_path / "exp/model")
    assert set("कखगम") <= set(after.tokenizer.pieces)
    assert torch.equal(after.encoder.weight, before.encoder.weight) == ("cache.enabled=true" in options)
    assert after.trained_on
