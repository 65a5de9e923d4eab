import shutil
from pathlib import Path

import pytest
import soundfile

import newaconf
from newaconf.decode import SearchSettings
from newaconf.inference import save_tuned_settings
from newaconf.lm.arpa_writer import write_arpa
from newaconf.lm.estimate import estimate
from tests.helpers import RATE, bursts, tiny_model, write_jsonl


@pytest.fixture(scope="session")
def _bundled(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("Sunita Shakya"), tiny_model()
    model.save(folder / "plain")
    model.save(folder / "model")
    write_arpa(estimate([["कख", "गम"], ["गम", "मखक"]], 2), folder / "words.arpa")
    write_arpa(estimate([["मम"]], 2), folder / "other.arpa")
    save_tuned_settings(folder / "words.arpa", model, "ctc", SearchSettings(4, lm_weight=2, word_bonus=9))
    for seed, name in enumerate(("dev", "test")):
        soundfile.write(folder / f"{name}.wav", bursts(RATE, seed), RATE)
        row = {"audio_filepath": f"{name}.wav", "text": "कख गम मखक", "speaker": "Sunita"}
        write_jsonl(folder / f"{name}.jsonl", [row])
    manifests = {name: folder / f"{name}.jsonl" for name in ("dev", "test")}
    newaconf.bundle(folder / "model", lm=folder / "words.arpa", language="new", **manifests)
    return folder


@pytest.fixture
def bundled(_bundled, tmp_path, monkeypatch):
    """Work in a folder where `model` has `words.arpa` bundled with it, and `plain` is the same without."""
    monkeypatch.chdir(shutil.copytree(_bundled, tmp_path / "Sunita Shakya"))
    return Path("model")
