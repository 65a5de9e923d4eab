import copy

import numpy as np
import pytest

from newaconf.decode import cuda_graphs
from newaconf.inference import Recognizer
from newaconf.model import TransducerConfig
from newaconf.train import CtcTask
from tests.helpers import DEVICES, RATE, bursts, noise, tiny_model
from tests.train.steps import UNMASKED, make_batches, make_train_step


@pytest.mark.parametrize(
    ("pieces", "frames", "fits"), [([1, 1], 2, False), ([1, 1], 3, True), ([1, 2], 2, True)]
)
def test_a_clip_is_unfit_exactly_where_its_ctc_loss_is_infinite(pieces, frames, fits):
    task = CtcTask(tiny_model(), UNMASKED)
    samples = next(size for size in range(160, RATE, 160) if task.model.frame_count(size) == frames)
    reason = task.why_untrainable(samples, np.array(pieces))
    assert reason == (None if fits else "too short for its text, which needs 3 frames and has 2")
    (batch,) = make_batches([(noise(samples), pieces), (noise(4000), [2])]).mine
    assert task(batch)["ctc"].isfinite() == fits


@pytest.mark.parametrize("device", DEVICES)
def test_decoding_between_steps_keeps_nothing_of_older_weights_or_shorter_batches(monkeypatch, device):
    def decode(task, seconds):
        clips, asr = [bursts(int(each * RATE)) for each in seconds], Recognizer(task.model, device)
        search = asr.beam_search(head="ctc", beam=4) if device == "cuda" else None  # It replays a graph.
        return task.transcribe(clips), [each.text for each in asr.transcribe(clips, RATE, search=search)]

    model = tiny_model(transducer=TransducerConfig(16, 1, 16)).to(device)
    train_step, untrained = make_train_step(model), CtcTask(copy.deepcopy(model), UNMASKED)
    decode(train_step.task, [0.5])
    train_step(make_batches([(noise(6000), [2, 3])]), 3e-3)
    found = decode(train_step.task, [2, 1.5, 1])

    fresh = tiny_model(transducer=TransducerConfig(16, 1, 16))
    fresh.load_state_dict(model.state_dict())
    monkeypatch.setattr(cuda_graphs, "_cannot_capture", {model.device})
    assert found == decode(CtcTask(fresh.to(device), UNMASKED), [2, 1.5, 1])
    assert found != decode(untrained, [2, 1.5, 1])
