import json
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch

import newaconf
from newaconf.model import family_of, load_model, save_model
from newaconf.text import Tokenizer
from newaconf.utils.errors import UserError
from tests.helpers import RATE, ROOT, bursts, snapshot, tiny_model
from tests.hub_ctcs import tiny_ctc
from tests.w2v_berts import tiny_w2v_bert
from tests.whispers import tiny_whisper


@pytest.fixture
def folder(tmp_path):
    save_model(tiny_model(edges="reflect"), tmp_path / "model")
    return tmp_path / "model"


def test_a_folder_gives_back_the_model(folder):
    saved, loaded = tiny_model(edges="reflect"), load_model(folder)
    names = {"config.json", "model.safetensors", "tokenizer.model", "newaconf.json", "README.md"}
    assert {path.name for path in folder.iterdir()} == names
    assert (loaded.config, loaded.tokenizer.pieces) == (saved.config, saved.tokenizer.pieces)
    torch.testing.assert_close(loaded.state_dict(), saved.state_dict(), atol=0, rtol=0)


def test_another_model_replaces_it_only_when_asked(folder):
    before = snapshot(folder)
    save_model(tiny_model(edges="reflect"), folder)
    with pytest.raises(UserError, match="already exists"):
        save_model(tiny_model(seed=1), folder)
    assert snapshot(folder) == before
    save_model(tiny_model(seed=1), folder, overwrite=True)
    assert torch.equal(load_model(folder).ctc_head.weight, tiny_model(seed=1).ctc_head.weight)


def test_the_same_weights_with_other_settings_are_another_model(folder, tmp_path, cli):
    save_model(tiny_model(edges="zeros"), tmp_path / "other")
    assert cli("convert", folder, folder).status == 0
    outcome = cli("convert", tmp_path / "other", folder)
    assert (outcome.status, "already exists" in outcome.err) == (1, True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 99}, "Upgrade newaconf"),
        ({"family": "from a later release"}, "Upgrade newaconf"),
        ({"encoder": {"layers": 10**9}}, "at most 256"),
        ({"encoder": {"layers": 2, "width": 2**20}}, "do not fit"),
        ({"encoder": {"layers": 2, "width": 2**60}}, "too large to exist"),
        ({"encoder": {"layers": 2, "width": 10**30}}, "'encoder.width' is too large"),
        ({"encoder": {"width": 1024, "heads": 1024}}, "'encoder.heads' must be .*at most 64"),
        ({"encoder": {"layer": 2}}, "Did you mean 'layers'"),
    ],
)
def test_a_configuration_that_does_not_fit_is_refused(folder, change, message):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(UserError, match=message):
        load_model(folder)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn, torch.complex64])
def test_weights_that_would_change_meaning_as_floats_are_refused(folder, dtype):
    weights = tiny_model().state_dict()
    weights["ctc_head.bias"] = weights["ctc_head.bias"].to(dtype)
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    with pytest.raises(UserError, match=r"not floats .*: ctc_head.bias"):
        load_model(folder)


def test_cut_off_weights_are_refused(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(UserError, match="cut short"):
        load_model(folder)


def test_an_experiment_folder_points_to_its_model(folder):
    with pytest.raises(UserError, match=r"Its model is .*model"):
        newaconf.load(folder.parent)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: setattr(model, "ctc_head", torch.nn.Linear(32, 99)), "ctc_head.weight is"),
        (lambda model: setattr(model, "tokenizer", Tokenizer.from_pieces(["<unk>", "a"])), "do not fit"),
        (lambda model: model.add_module("probe", torch.nn.Linear(2, 2)), "no place for: probe"),
        (lambda model: model.encoder.layers.pop(-1), "lacks tensors"),
        (lambda model: model.ctc_head.bias.data.fill_(torch.nan), "NaN"),
    ],
)
def test_a_model_that_would_not_load_again_is_not_written(folder, change, message):
    before, model = snapshot(folder), load_model(str(folder))
    change(model)
    with pytest.raises(UserError, match=message):
        save_model(model, str(folder), overwrite=True)
    assert snapshot(folder) == before


def test_a_transformers_model_leaves_no_file_beside_the_one_that_replaces_it(tmp_path):
    tiny_ctc(tmp_path / "ctc")
    tiny_whisper(tmp_path / "whisper")
    whisper = load_model(tmp_path / "whisper")
    save_model(whisper, tmp_path / "alone")
    save_model(whisper, tmp_path / "ctc", overwrite=True)
    assert snapshot(tmp_path / "ctc") == snapshot(tmp_path / "alone")
    whisper.network.get_decoder().layers.pop(-1)
    with pytest.raises(UserError, match="lacks tensors"):
        save_model(whisper, tmp_path / "cut")


@pytest.mark.parametrize(
    "write", [lambda folder: tiny_model().save(folder), tiny_w2v_bert, tiny_whisper, tiny_ctc]
)
def test_every_family_takes_paths_as_text_and_keeps_the_clips_that_it_was_trained_on(tmp_path, write):
    write(tmp_path / "source")
    source, copy = str(tmp_path / "source"), str(tmp_path / "copy")
    model = family_of(source).load(source)
    model.trained_on = {"44:0123456789abcdef": [[0.0, None, None], [1.5, 2.0, 1]]}
    save_model(model, copy)
    assert load_model(copy).trained_on == model.trained_on
    save_model(load_model(source), copy, overwrite=True)
    assert not load_model(copy).trained_on


def test_the_record_of_a_million_clips_is_not_too_large_to_load(tmp_path):
    model = tiny_model()
    model.trained_on = {"12345678:0123456789abcdef": [[0.0, None, None]]}
    model.save(tmp_path)
    record = tmp_path / "trained_on.json"
    # Spaces stand in for the other clips, which would take seconds to parse.
    record.write_bytes(record.read_bytes().ljust(1_000_000 * record.stat().st_size))
    assert load_model(tmp_path).trained_on == model.trained_on


@pytest.mark.parametrize(
    "text", ['{"44:0', "[]", '{"44:0": 1}', '{"44:0": [[0]]}', '{"44:0": [["0", 1, 1]]}']
)
def test_a_damaged_list_of_training_clips_is_refused(folder, text):
    (folder / "trained_on.json").write_text(text)
    with pytest.raises(UserError, match=r"trained_on\.json.*Copy it again, or delete it"):
        load_model(folder)


def test_arrays_need_no_audio_library_and_a_conformer_no_transformers(folder, tmp_path):
    np.save(tmp_path / "speech.npy", np.pad(bursts(2 * RATE), (0, 30 * RATE)))  # The VAD has to cut it.
    others = tiny_w2v_bert(tmp_path / "bert"), tiny_ctc(tmp_path / "ctc"), tiny_whisper(tmp_path / "whisper")
    code = """
import sys
sys.modules.update(dict.fromkeys(["av", "soundfile", "soxr", "python_stretch", "torchaudio"]))
import numpy, newaconf.model
newaconf.finetune
speech = numpy.load(sys.argv[1])
for number, folder in enumerate(sys.argv[2:]):
    asr = newaconf.load(folder)
    assert len(asr.encode(speech[:16000], 16000))
    assert not asr.model.heads or asr.transcribe(speech, 16000).error is None
    assert number > 1 or "transformers" not in sys.modules
"""
    subprocess.run(
        [sys.executable, "-c", code, tmp_path / "speech.npy", folder, *others], cwd=ROOT, check=True
    )
