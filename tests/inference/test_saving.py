"""A transcript's own files, against those that the command writes for the same audio."""

import copy
import json
import pickle
import re
import weakref
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pympi
import pytest
import soundfile

import newaconf
from newaconf.audio import Clip
from newaconf.decode import Transcript
from tests.helpers import RATE, bursts, snapshot, tiny_model, write_jsonl

SUFFIXES = [".txt", ".jsonl", ".srt", ".vtt", ".eaf", ".TextGrid", ".rttm"]


@pytest.fixture
def asr(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_model().save("model")
    samples = np.concatenate([bursts(RATE), np.zeros(3 * RATE), bursts(RATE + 77, 1)])
    soundfile.write("सः.wav", np.stack([samples, samples[::-1]], 1), RATE)
    return newaconf.load("model", device="cpu")


def undated(text):
    return re.sub(r'DATE="[^"]*"', "", text)


def content(path):
    return undated(Path(path).read_text("utf-8"))


@pytest.mark.parametrize("speakers", [None, "channels"])
def test_every_format_is_what_the_command_writes(asr, speakers):
    transcript = asr.transcribe("सः.wav", speakers=speakers)
    assert len(transcript.segments) > 1
    for suffix in SUFFIXES:
        transcript.save(f"ours/a{suffix}")
        newaconf.transcribe(asr, "सः.wav", f"theirs/a{suffix}", speakers=speakers)
        assert content(f"ours/a{suffix}") == content(f"theirs/a{suffix}")
    printed = newaconf.transcribe(asr, "सः.wav", format="eaf", speakers=speakers).text
    assert undated(transcript.to_text("eaf")) == undated(printed)


def test_a_part_of_a_file_and_a_manifests_row_keep_their_place(asr, monkeypatch):
    row = {"audio_filepath": "सः.wav", "offset": 4.0, "duration": 1.0, "audio_channel": 1}
    write_jsonl(Path("bare.jsonl"), [row])
    write_jsonl(Path("full.jsonl"), [row | {"speaker": "A", "text": "क"}])
    transcripts = {
        "bare": asr.transcribe(Clip("सः.wav", 4.0, 1.0, 1)),
        "full": asr.transcribe("full.jsonl")[0],
    }
    monkeypatch.chdir("model")
    for name, transcript in transcripts.items():
        for suffix in (".jsonl", ".eaf"):
            pickle.loads(pickle.dumps(transcript.in_script("newa"))).save(f"ours/{name}{suffix}")
            newaconf.transcribe(asr, f"../{name}.jsonl", f"theirs/{name}{suffix}", script="newa")
            assert content(f"ours/{name}{suffix}") == content(f"theirs/{name}{suffix}")


def test_audio_with_no_file_gives_the_same_drafts_less_the_link(asr):
    of_file = asr.transcribe("सः.wav")
    for audio in (Path("सः.wav").read_bytes(), soundfile.read("सः.wav")):
        transcript = asr.transcribe(audio)
        for format in ("text", "srt", "vtt", "textgrid"):
            assert transcript.to_text(format) == of_file.to_text(format)
        transcript.save("a.eaf", overwrite=True)
        eaf = pympi.Eaf("a.eaf")
        assert eaf.media_descriptors == []
        texts = [text for *_, text in eaf.get_annotation_data_for_tier("transcription")]
        assert texts == [segment.text for segment in of_file.segments]
        assert json.loads(transcript.to_text("jsonl")) == {"audio_filepath": "-", "pred_text": of_file.text}
        assert transcript.to_text("rttm") == of_file.to_text("rttm").replace("सः", "audio")


def test_the_dict_is_json_and_agrees_with_the_command(asr):
    transcript = asr.transcribe("सः.wav", search=asr.beam_search(beam=4), n_best=2)
    row = json.loads(
        newaconf.transcribe(asr, "सः.wav", format="jsonl", timestamps=True, beam=4, n_best=2).text
    )
    values = transcript.to_dict()
    assert json.loads(json.dumps(values, allow_nan=False)) == values
    assert [values[key] for key in ("text", "segments", "n_best")] == [
        row[key] for key in ("pred_text", "pred_segments", "n_best")
    ]
    assert set(values) == set(json.loads(json.dumps(asdict(transcript))))


def test_a_corrected_file_is_never_lost(asr):
    transcript, other = asr.transcribe("सः.wav"), asr.transcribe(Clip("सः.wav", duration=1))
    transcript.save("out/a.eaf")
    other.save("out/a.eaf", overwrite=True)  # Nobody has edited it, so no copy is kept.
    corrected = Path("out/a.eaf").read_bytes() + b"<!-- corrected -->"
    Path("out/a.eaf").write_bytes(corrected)
    before = snapshot(Path("out"))
    other.save("out/a.eaf")  # As when a notebook's cell is run again.
    with pytest.raises(newaconf.UserError, match="overwrite=True"):
        transcript.save("out/a.eaf")
    assert snapshot(Path("out")) == before
    transcript.save("out/a.eaf", overwrite=True)
    assert sorted(path.name for path in Path("out").glob("*.eaf")) == ["a.eaf", "a.kept1.eaf"]
    assert Path("out/a.kept1.eaf").read_bytes() == corrected


def test_the_command_knows_a_saved_draft(asr):
    asr.transcribe("सः.wav").save("out/सः.eaf")
    result = newaconf.transcribe(asr, "सः.wav", "out/", format="eaf")
    assert result.written == result.stale == []
    with pytest.raises(newaconf.UserError, match="another model or other options"):
        newaconf.transcribe(asr, "सः.wav", "out/सः.eaf")


def test_a_draft_does_not_pass_for_that_of_a_recording_that_was_replaced(asr):
    transcript = asr.transcribe("सः.wav")
    soundfile.write("सः.wav", bursts(RATE, 2), RATE)
    for _ in range(2):
        transcript.save("out/सः.srt")
    assert newaconf.transcribe(asr, "सः.wav", "out/", format="srt").written == [Path("out/सः.srt")]
    Path("सः.wav").unlink()
    transcript.save("gone.srt")
    assert content("gone.srt") == content("out/सः.kept1.srt")


def test_a_transcript_can_be_copied_and_holds_no_samples(asr):
    samples, rate = soundfile.read("सः.wav")
    transcript, watched = asr.transcribe(samples, rate), weakref.ref(samples)
    del samples
    assert watched() is None
    for same in copy.copy(transcript), copy.deepcopy(transcript), pickle.loads(pickle.dumps(transcript)):
        assert same in {asr.transcribe("सः.wav")}
        assert same.to_text("textgrid") == transcript.to_text("textgrid")


def test_what_cannot_be_written_changes_nothing(asr):
    good, failed = asr.transcribe(["सः.wav", "missing.wav"])
    before = snapshot(Path())
    for call, message in [
        (lambda: good.save("सः.wav", overwrite=True), "a name for audio"),
        (lambda: good.save("model"), "is a folder"),
        (lambda: good.save("a.srt", "vtt"), "does not suit"),
        (lambda: good.to_text("elan"), "no format 'elan'"),
        (lambda: failed.save("a.eaf"), "missing.wav"),
        (lambda: Transcript("क").save("a.txt"), "Recognizer"),
    ]:
        with pytest.raises(newaconf.UserError, match=message):
            call()
    assert snapshot(Path()) == before
    assert json.loads(failed.to_text("jsonl"))["error"] == failed.to_dict()["error"]
