import tempfile
from threading import Event
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile

import newaconf
from newaconf.audio import Clip, read_audio
from newaconf.inference import Recognizer
from newaconf.serving import Server, app
from tests.helpers import RATE, bursts, tiny_model
from tests.serving.clients import PATIENCE


@pytest.fixture(scope="module")
def asr(shared):
    return newaconf.load(shared / "checkpoints/nepconformer/small.nemo", device="cpu")


@pytest.fixture(scope="module")
def server(asr):
    with Server(asr, port=0, max_megabytes=2, max_minutes=2) as running:
        yield running


@pytest.fixture(scope="module")
def talk(shared, slr43_test_audio, tmp_path_factory):
    """A woman and a man take turns, in a format that no browser plays."""
    man = min((shared / "data/librispeech/test-other/1688").rglob("*.flac"))
    turns = [slr43_test_audio[0], read_audio(Clip(man, duration=5), RATE), slr43_test_audio[1]]
    path = tmp_path_factory.mktemp("talk") / '1: खँ & <b> "a"; c\\d.aiff'
    soundfile.write(path, np.concatenate([np.pad(turn, RATE) for turn in turns]), RATE)
    return path


@pytest.fixture
def uploads(tmp_path, monkeypatch):
    """The server's folder for temporary files."""
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture
def held(tmp_path, monkeypatch):
    """A model that waits for `go` at its second batch, a `recording` of several batches, and the `jobs`."""
    model, make_job = tiny_model(), app.Job
    held = SimpleNamespace(asr=Recognizer(model, "cpu"), batches=0, waiting=Event(), go=Event(), jobs=[])

    def before_batch(*_):
        held.batches += 1
        if held.batches == 2:
            held.waiting.set()
            assert held.go.wait(PATIENCE)

    model.encoder.register_forward_pre_hook(before_batch)
    monkeypatch.setattr(app, "Job", lambda *fields: held.jobs.append(make_job(*fields)) or held.jobs[-1])
    held.recording = tmp_path / "long.wav"
    soundfile.write(held.recording, np.tile(np.pad(bursts(11 * RATE), RATE), 8), RATE)
    yield held
    held.go.set()
