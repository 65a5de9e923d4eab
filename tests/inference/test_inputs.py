"""Bytes, streams, values of `datasets` and iterables, against the same audio as a file."""

import gc
import io
import itertools
import os
import resource
import struct
import sys
import tempfile
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch

import newaconf
from newaconf.audio import AudioError, Clip
from newaconf.data import record_clips
from newaconf.inference import Recognizer, batches
from tests.audio.sounds import encode
from tests.helpers import RATE, bursts, noise, tiny_model, tone_corpus


@pytest.fixture
def asr(tmp_path, monkeypatch):
    """Each test also shows that no temporary file is left, with no help from the garbage collector."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    soundfile.write("a.wav", bursts(2 * RATE), RATE)
    gc.disable()
    yield Recognizer(tiny_model(), "cpu")
    gc.enable()
    assert list((tmp_path / "tmp").glob("newaconf-*")) == []


class Pipe:
    """A stream that cannot seek, and that gives a little at a time."""

    def __init__(self, data):
        self._stream = io.BytesIO(data)

    def read(self, size):
        return self._stream.read(min(size, 1000))


class Decoder:
    """As torchcodec's AudioDecoder is: samples are [channels, time], and damage is found late."""

    def __init__(self, samples):
        self._samples = samples

    def get_all_samples(self):
        if self._samples is None:
            raise RuntimeError("Invalid data found when processing input")
        return SimpleNamespace(data=torch.from_numpy(self._samples), sample_rate=RATE)


@pytest.mark.parametrize("suffix", [".wav", ".flac", ".ogg", ".mp3", ".m4a", ".aac", ".mkv"])
def test_bytes_and_streams_give_what_the_file_gives(asr, suffix):
    path, channels = Path("b" + suffix), [bursts(44_100), bursts(44_100, 1)]
    if suffix in (".m4a", ".aac", ".mkv"):
        encode(path, channels, 22_050)
    else:
        soundfile.write(path, np.stack(channels, 1), 22_050)
    if suffix in (".wav", ".mp3", ".ogg"):
        path.write_bytes(2 * path.read_bytes())  # As joined by cat.
    data, expected = path.read_bytes(), asr.transcribe(path).to_dict()
    assert expected["words"]
    with path.open("rb") as file:
        for audio in (data, file, Pipe(data), {"bytes": data, "path": "elsewhere/b.wav"}):
            assert asr.transcribe(audio).to_dict() == expected
    assert torch.equal(asr.log_probs(memoryview(data)), asr.log_probs(path))


def test_long_bytes_speakers_and_the_training_record_work_as_for_a_file(asr):
    soundfile.write("long.flac", np.stack([bursts(31 * RATE), noise(31 * RATE) / 100], 1), RATE)
    Path("turns.rttm").write_text("SPEAKER long 1 0.5 3 <NA> <NA> Maya <NA> <NA>\n")
    asr.model.trained_on = record_clips([Clip("long.flac")])
    for speakers in (None, "channels", "turns.rttm"):
        expected = asr.transcribe("long.flac", speakers=speakers)
        (found,) = asr.transcribe(iter([Path("long.flac").read_bytes()]), speakers=speakers)
        assert found.trained_on
        assert found.to_dict() == expected.to_dict()
        assert found.to_text("textgrid") == expected.to_text("textgrid")


def test_bad_bytes_get_the_files_messages_under_their_own_name(asr, caplog):
    soundfile.write("nan.wav", np.full(RATE, np.nan), RATE, "FLOAT")
    Path("text.wav").write_text("not sound")
    for name in ("nan.wav", "text.wav"):
        of_file, of_bytes = asr.transcribe([name, Path(name).read_bytes()])
        assert of_bytes.error == of_file.error.replace(name, "clip 2")
        with pytest.raises(AudioError, match=r"^clip 1: "):
            asr.transcribe(Path(name).read_bytes())
    for _ in range(2):
        asr.transcribe(Path("a.wav").read_bytes()[:-9000])
    assert caplog.text.count("clip 1: the file is cut off") == 2
    assert "newaconf-" not in caplog.text


def test_the_values_of_datasets(asr):
    samples, _ = soundfile.read("a.wav", dtype="float32")
    values = [
        {"path": "gone.mp3", "array": samples.astype(np.float64), "sampling_rate": RATE},
        {"path": None, "array": samples.tolist(), "sampling_rate": RATE},
        {"array": torch.from_numpy(np.stack([samples] * 4)), "sampling_rate": torch.tensor(RATE)},
        {"path": "a.wav", "bytes": None},
        Decoder(samples[None]),
        Decoder(np.stack([samples] * 4)),
    ]
    expected = asr.transcribe("a.wav")
    assert [*map(asr.transcribe, values), *asr.transcribe(values, 8000)] == [expected] * 2 * len(values)


def test_a_clip_that_cannot_be_had_costs_only_itself(asr):
    unwound, closed = io.BytesIO(), io.BytesIO()
    unwound.write(Path("a.wav").read_bytes())
    closed.close()
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.writestr("a.wav", b"sound")
    damaged = zipfile.ZipFile(io.BytesIO(Path("a.zip").read_bytes().replace(b"sound", b"noise")))
    bad = {
        "Bad CRC": damaged.open("a.wav"),
        "it is empty": b"",
        "seek(0)": unwound,
        "closed file": closed,
        "Invalid data": Decoder(None),
        "only None": {"bytes": None, "path": None},
        "is a manifest": "a.jsonl",
    }
    *failed, good = asr.transcribe([*bad.values(), "a.wav"])
    assert [reason for reason, each in zip(bad, failed, strict=True) if reason not in each.error] == []
    assert good == asr.transcribe("a.wav")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can open a file that has no name")
def test_a_kill_would_leave_no_audio_behind(asr):
    def left_by_a_kill():
        return [path for path in Path("tmp").glob("newaconf-*") if not path.is_symlink()]

    class Watched(Pipe):
        def read(self, size):
            seen.extend(left_by_a_kill())
            return super().read(size)

    seen, data = [], Path("a.wav").read_bytes()
    asr.transcribe(data)  # So that whatever is opened once is open.
    opened = len(list(Path("/dev/fd").iterdir()))
    assert asr.transcribe([Watched(data), Watched(data)]) == 2 * [asr.transcribe("a.wav")]
    assert seen == []
    assert len(list(Path("/dev/fd").iterdir())) <= opened


def test_more_clips_may_wait_than_files_can_be_open(asr):
    soundfile.write("b.wav", bursts(RATE // 4), RATE)
    expected, limits = asr.transcribe("b.wav"), resource.getrlimit(resource.RLIMIT_NOFILE)
    most = 2 * len(list(Path("/dev/fd").iterdir())) + 20
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, limits[1]))
    try:
        assert asr.transcribe(most * [Path("b.wav").read_bytes()]) == most * [expected]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_mistake_in_the_program_says_what_to_give(asr):
    for call, message in [
        (lambda: asr.transcribe(io.StringIO("a")), "mode 'rb'"),
        (lambda: asr.transcribe({"audio": {}, "path": "a.wav"}), r"row\['audio'\]"),
        (lambda: list(asr.transcribe_each(b"RIFF")), "For one clip"),
        (lambda: asr.transcribe((RATE, noise(RATE))), r"\(array, rate\)"),
        (lambda: asr.transcribe({"array": [0, -900, 900], "sampling_rate": RATE}), "astype"),
        (lambda: asr.log_probs(["a.wav"]), "takes one clip"),
        (lambda: newaconf.transcribe(asr, noise(RATE)), r"load\(model\).transcribe"),
        (lambda: newaconf.transcribe(asr, ["a.wav", "-"]), "the only input"),
        (lambda: newaconf.transcribe(asr, "-", "out/"), "Give -o a file"),
        (lambda: newaconf.transcribe("model", "-", nproc=2), "--nproc"),
    ]:
        with pytest.raises(newaconf.UserError, match=message):
            call()


def test_a_manifest_and_any_iterable_give_a_list(asr):
    manifest = tone_corpus(Path("corpus"), 3)
    paths = sorted(map(str, Path("corpus").glob("*.wav")))
    expected = newaconf.transcribe(asr, manifest).text.splitlines()
    for clips in (manifest, str(manifest), iter(paths), dict.fromkeys(paths).keys(), np.array(paths)):
        assert [each.text for each in asr.transcribe(clips)] == expected
    assert [each.text for each in asr.transcribe_each(manifest)] == expected


@pytest.mark.parametrize("is_silent", [False, True])
def test_an_endless_generator_is_read_only_a_pool_ahead(asr, monkeypatch, is_silent):
    monkeypatch.setattr(batches, "POOL_SECONDS", 4)
    monkeypatch.setattr(batches, "_POOL_ITEMS", 16)
    soundfile.write("b.wav", bursts(RATE) * (not is_silent), RATE)
    taken = itertools.count()
    transcripts = asr.transcribe_each(Path("b.wav").read_bytes() for _ in taken)
    for _ in range(40):
        assert next(transcripts).error is None
        assert len(os.listdir("tmp")) < 30  # noqa: PTH208
    transcripts.close()
    assert next(taken) < 70


def test_a_generator_may_fill_its_array_again(asr):
    clips = [bursts(RATE, seed) for seed in range(6)]

    def refilled(buffer):
        for clip in clips:
            buffer[:] = clip
            yield buffer

    assert asr.transcribe(refilled(np.zeros(RATE, np.float32)), RATE) == asr.transcribe(clips, RATE)


@pytest.mark.parametrize("size", [0xFFFFFFFF, 0x7FFFF000, 0], ids=["ffmpeg", "sox", "zero"])
def test_standard_input_may_not_know_its_length(asr, cli, monkeypatch, size):
    asr.model.save("model")
    data = bytearray(Path("a.wav").read_bytes())
    data[4:8], data[40:44] = struct.pack("<I", min(size + 36, 0xFFFFFFFF)), struct.pack("<I", size)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))
    piped = cli("transcribe", "model", "-", "--format", "textgrid")
    assert (piped.status, piped.out) == (0, cli("transcribe", "model", "a.wav", "--format", "textgrid").out)
    assert piped.err == "" or size == 0


def test_other_sound_on_standard_input_does_not_pass_for_the_last(asr, cli):
    data = Path("a.wav").read_bytes()
    assert newaconf.transcribe(asr, data, "a.srt").written == [Path("a.srt")]
    assert newaconf.transcribe(asr, io.BytesIO(data), "a.srt").written == []
    with pytest.raises(newaconf.UserError, match="were others"):
        newaconf.transcribe(asr, data[:-2] + b"\1\1", "a.srt")
    asr.model.save("model")
    Path("-").write_bytes(data)
    assert cli("transcribe", "model", "./-").out == asr.transcribe(data).to_text()
