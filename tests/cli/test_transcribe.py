import subprocess
import sys

import pytest
import soundfile

import newaconf
from newaconf.model.folder import save_model
from tests.helpers import RATE, bursts, read_jsonl, tiny_model, write_jsonl


@pytest.fixture
def texts(tmp_path, monkeypatch):
    """Works in a folder with `model` and two clips, and gives their transcripts."""
    monkeypatch.chdir(tmp_path)
    save_model(tiny_model(), tmp_path / "model")
    (tmp_path / "सः").mkdir()
    soundfile.write("सः/a.wav", bursts(RATE, 1), RATE)
    soundfile.write("सः/b.FLAC", bursts(RATE // 2, 2), RATE)
    return [newaconf.load("model").transcribe(path).text for path in ("सः/a.wav", "सः/b.FLAC")]


def test_jsonl_keeps_every_row_and_marks_the_failed(cli, tmp_path, texts):
    rows = [
        {"audio_filepath": "a.wav", "text": "जित: \u0958।", "note": [1], "error": "from an earlier run"},
        {"audio_filepath": "gone.wav", "text": "ख"},
        {"audio_filepath": "b.FLAC"},
    ]
    outcome = cli("transcribe", "model", write_jsonl(tmp_path / "सः/m.jsonl", rows), "-o", "out/hyp.jsonl")
    assert (outcome.status, outcome.out) == (3, "")
    assert "gone.wav: No such file" in outcome.err
    first, failed, last = read_jsonl(tmp_path / "out/hyp.jsonl")
    assert first == {"audio_filepath": "a.wav", "text": "जित: \u0958।", "note": [1], "pred_text": texts[0]}
    assert "No such file" in failed.pop("error")
    assert (failed, last) == (rows[1] | {"pred_text": ""}, rows[2] | {"pred_text": texts[1]})


def test_text_is_a_line_a_clip_and_names_those_of_a_folder(cli, tmp_path, texts):
    (tmp_path / "सः/._a.wav").touch()
    assert cli("transcribe", "model", "सः/b.FLAC", "सः/a.wav").out == f"{texts[1]}\n{texts[0]}\n"
    assert cli("transcribe", "model", "सः").out == f"सः/a.wav\t{texts[0]}\nसः/b.FLAC\t{texts[1]}\n"


def test_jsonl_of_audio_files_is_itself_a_manifest(cli, texts):
    cli("transcribe", "model", "सः", "-o", "out/hyp.jsonl")
    assert cli("transcribe", "model", "out/hyp.jsonl").out.splitlines() == texts


def test_a_transcript_is_replaced_only_when_asked(cli, tmp_path, texts):
    (tmp_path / "out.txt").write_text("corrected")
    assert "--overwrite" in cli("transcribe", "model", "सः/a.wav", "-o", "out.txt").err
    assert (tmp_path / "out.txt").read_text() == "corrected"
    cli("transcribe", "model", "सः/a.wav", "-o", "out.txt", "--overwrite")
    assert (tmp_path / "out.txt").read_text("utf-8") == f"{texts[0]}\n"


@pytest.mark.usefixtures("texts")
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["model/typo", "सः"], "model/typo does not exist"),
        (["सः/a.wav", "सः"], "not a .nemo archive"),
        (["model", "model"], "holds no audio files"),
        (["model", "सः", "-o", "a.eaf"], "cannot hold 2 recordings"),
        (["gone", "सः", "-o", "सः/a.wav/out.txt"], "Cannot write"),
        (["model", "gone.jsonl"], "Cannot read gone.jsonl"),
        (["model", "सः", "--device", "cuda:99"], "'cuda:99' is not available"),
    ],
)
def test_a_mistake_is_one_line(cli, arguments, message):
    outcome = cli("transcribe", *arguments)
    assert (outcome.status, outcome.out, outcome.err.count("\n")) == (1, "", 1)
    assert message in outcome.err


def test_help_loads_neither_torch_nor_transformers():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "newaconf", "--help"], capture_output=True
    )
    imported = {line.rpartition(b"|")[2].strip() for line in done.stderr.splitlines()}
    assert b"transcribe" in done.stdout
    assert imported & {b"typer", b"torch", b"transformers"} == {b"typer"}
