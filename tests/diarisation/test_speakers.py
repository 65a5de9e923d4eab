"""`transcribe --speakers`, on a conversation that is joined from two real voices."""

import os
from pathlib import Path

import numpy as np
import pympi
import pytest
import soundfile
import srt

import newaconf
from newaconf.audio import Clip, read_audio
from newaconf.model import save_model
from tests.annotations import read_with_praat
from tests.helpers import RATE, noise, read_jsonl, tiny_model, write_jsonl

# The speakers change after a pause, and twice with none. The last two turns overlap only on two microphones.
TURNS = [(0.5, 5.0, 0), (5.4, 9.0, 1), (9.0, 11.0, 0), (11.0, 15.0, 1), (15.3, 19.0, 0)]
OVERLAP = (17.0, 22.0, 1)
NAMES = ["speaker 1", "speaker 2"]
RTTM = "".join(
    f"SPEAKER talk 1 {start} {end - start:.1f} <NA> <NA> {('राम', 'Sita')[who]} <NA> <NA>\n"
    for start, end, who in TURNS
)


@pytest.fixture(scope="module")
def voices(shared):
    """Two speakers at one level, without their pauses."""
    found = []
    for speaker in ("1688", "1998"):
        paths = sorted((shared / "data/librispeech/test-other" / speaker).rglob("*.flac"))[:3]
        samples = np.concatenate([read_audio(Clip(path), RATE) for path in paths])
        frames = samples[: len(samples) // 800 * 800].reshape(-1, 800)
        found.append(frames[frames.std(1) > samples.std() / 5].ravel() * 0.05 / samples.std())
    return found


def tracks(voices, turns):
    """[speakers, time]"""
    result, used = np.zeros((2, 22 * RATE), np.float32), [0, 0]
    for start, end, who in turns:
        length = round((end - start) * RATE)
        result[who, round(start * RATE) :][:length] = voices[who][used[who] :][:length]
        used[who] += length
    return result


def lapels(voices, turns, gains=(1, 1)):
    """[time, channels], with the neighbour 12 dB down and 3 ms late."""
    own = tracks(voices, turns)
    heard = own + np.roll(own[::-1], 48, 1) / 4 + noise(own.size).reshape(own.shape) / 200
    return heard.T * np.float32(gains)


def assert_follows(segments, turns, names=NAMES, tolerance=0.35, least=1):
    """Each turn is covered by its speaker's segments, and no segment strays from its speaker's turns."""
    time = np.arange(0, 22, 0.01)
    for who, name in enumerate(names):
        inner, outer, found = np.zeros((3, len(time)), bool)
        for start, end, _ in (turn for turn in turns if turn[2] == who):
            inner |= (start + tolerance < time) & (time < end - tolerance)
            outer |= (start - tolerance < time) & (time < end + tolerance)
        for each in (segment for segment in segments if segment.speaker == name):
            found |= (each.start <= time) & (time < each.end)
        assert found[inner].sum() >= least * inner.sum()
        assert not found[~outer].any()
    assert {segment.speaker for segment in segments} <= set(names)


@pytest.fixture
def asr(tmp_path, monkeypatch, voices):
    """Works in a folder with `model`, `talk.wav`, and its true turns in `talk.rttm`."""
    monkeypatch.chdir(tmp_path)
    save_model(tiny_model(), tmp_path / "model")
    soundfile.write("talk.wav", tracks(voices, TURNS).sum(0), RATE)
    Path("talk.rttm").write_text(RTTM, "utf-8")
    return newaconf.load("model")


@pytest.mark.parametrize("speakers", [2, "auto"])
def test_voices_are_told_apart_with_or_without_a_pause(asr, speakers):
    transcript = asr.transcribe("talk.wav", speakers=speakers)
    assert_follows(transcript.segments, TURNS)
    assert transcript.text == " ".join(segment.text for segment in transcript.segments)


def test_one_voice_is_one_speaker_and_scraps_do_no_harm(asr, voices):
    clips = [voices[1][: 15 * RATE], voices[0][: RATE // 2], np.zeros(RATE), voices[0][:10]]
    for speakers in ("auto", 1):
        found = asr.transcribe(clips, RATE, speakers=speakers)
        assert [{each.speaker for each in one.segments} for one in found] == [{NAMES[0]}] * 2 + [set()] * 2
    assert not any(each.error for each in asr.transcribe(clips[1:], RATE, speakers=20))


def test_telling_speakers_apart_drops_nothing_that_plain_transcribing_keeps(asr, shared):
    samples, time = read_audio(Clip(shared / "data/limbu/sogha2.mp3", 0, 90), RATE), np.arange(0, 90, 0.01)

    def covered(speakers):
        segments = asr.transcribe(samples, RATE, speakers=speakers).segments
        return np.any([(each.start <= time) & (time < each.end) for each in segments], 0)

    assert not (covered(None) & ~covered(2)).any()


def test_every_format_names_the_speakers(cli, asr, tmp_path):
    segments = asr.transcribe("talk.wav", speakers="talk.rttm").segments
    assert_follows(segments, TURNS, ["राम", "Sita"], tolerance=0.05)
    for name in ("a.eaf", "a.TextGrid", "a.srt", "a.jsonl", "a.rttm", "a.txt"):
        assert cli("transcribe", "model", "talk.wav", "--speakers", "talk.rttm", "-o", name).status == 0

    own = [(round(1000 * x.start), round(1000 * x.end), x.text) for x in segments if x.speaker == "राम"]
    assert sorted(pympi.Eaf("a.eaf").get_annotation_data_for_tier("transcription@राम")) == own
    assert [each for each in read_with_praat(tmp_path / "a.TextGrid")["transcription@राम"] if each[2]] == own
    cues = srt.parse(Path("a.srt").read_text("utf-8"))
    assert {cue.content.partition(": ")[0] for cue in cues} == {"राम", "Sita"}
    assert Path("a.txt").read_text("utf-8") == "".join(f"{x.speaker}: {x.text}\n" for x in segments)
    (row,) = read_jsonl(tmp_path / "a.jsonl")
    assert [each["speaker"] for each in row["pred_segments"]] == [each.speaker for each in segments]
    fields = [line.split() for line in Path("a.rttm").read_text("utf-8").splitlines()]
    assert [(len(x), x[1], float(x[3]), x[7]) for x in fields] == [
        (10, "talk", each.start, each.speaker) for each in segments
    ]
    plain = newaconf.transcribe(asr, "talk.wav", format="jsonl", timestamps=True).text
    assert "speaker" not in plain
    assert "channel" not in plain


def test_the_clips_of_one_recording_name_its_speakers_alike(asr):
    clips = [Clip("talk.wav", 11, 8), Clip("talk.wav", 0, 11), Clip("talk.wav", 30, 1)]
    late, early, beyond = asr.transcribe(clips, speakers=2)
    assert_follows(early.segments + late.segments, TURNS)
    assert "past the end" in beyond.error


@pytest.mark.parametrize("gains", [(1, 1), (1, 0.1), (0.05, 1)])
def test_bleed_is_not_transcribed_but_overlapping_speech_is(asr, voices, gains):
    segments = asr.transcribe(lapels(voices, [*TURNS, OVERLAP], gains), RATE, speakers="channels").segments
    assert_follows(segments, [*TURNS, OVERLAP], least=0.92)  # A faint word is lost under the other's.
    assert sum(each.start < 17.5 < each.end for each in segments) == 2
    assert {(each.speaker, each.channel) for each in segments} == {("speaker 1", 1), ("speaker 2", 2)}


@pytest.mark.parametrize("hum", [0, 0.005])
def test_the_noise_of_a_faint_channel_does_not_turn_bleed_into_speech(asr, voices, hum):
    own = tracks(voices, TURNS)
    heard = (own + np.roll(own[::-1], 130, 1) / 2).T * [1, 0.1] + noise(own.size).reshape(-1, 2) / 300
    heard[:, 1] += hum * np.sin(np.arange(len(heard)) * 2 * np.pi * 300 / RATE)
    assert_follows(asr.transcribe(heard, RATE, speakers="channels").segments, TURNS, tolerance=1.3)


def test_one_microphone_on_two_channels_is_not_two_speakers(asr, voices, caplog):
    heard = tracks(voices, TURNS).sum(0)[:, None] + noise(2 * 22 * RATE).reshape(-1, 2) / 50
    segments = asr.transcribe(heard, RATE, speakers="channels").segments
    assert {each.speaker for each in segments} == {"speaker 1"}
    assert "give their number instead" in caplog.text


def test_a_channel_with_no_speaker_of_its_own_gets_no_tier(asr, voices, caplog):
    monologue = [turn for turn in TURNS if turn[2] == 0]
    alone = tracks(voices, monologue)[0]
    for channels in (
        lapels(voices, monologue, (0.1, 1)),
        np.stack([alone, alone]),
        np.stack([alone, 0 * alone]),
    ):
        assert_follows(asr.transcribe(channels, RATE, speakers="channels").segments, monologue, tolerance=0.8)
    assert caplog.text.count("1 speaker was found on 2 channels") == 3


def test_drafts_become_clips_of_their_own_speakers_and_channels(cli, asr, voices, tmp_path):
    Path("field").mkdir()
    for number in (1, 2):
        soundfile.write(f"field/{number}.wav", lapels(voices, TURNS)[number * 800 :], RATE)
    cli("transcribe", "model", "field", "--speakers", "channels", "--format", "eaf", "-o", "field/")
    for path in Path("field").glob("*.eaf"):
        path.write_text(path.read_text("utf-8").replace('NT="speaker 2"', 'NT="Sita"'), "utf-8")
    corpus = newaconf.prepare("field", "data")
    rows = [row for path in (corpus.train, corpus.dev, corpus.test) for row in read_jsonl(path)]
    found = {(row["speaker"], row["audio_channel"]) for row in rows}
    assert found == {("1.wav:speaker 1", 1), ("2.wav:speaker 1", 1), ("Sita", 2)}


def test_other_speaker_options_do_not_pass_for_the_same_result(cli, asr):
    def run(*options):
        return cli("transcribe", "model", "talk.wav", "-o", "a.srt", *options)

    assert run("--speakers", "talk.rttm").status == 0
    assert "Nothing is new" in run("--speakers", "talk.rttm").err
    Path("talk.rttm").write_text(RTTM.replace("Sita", "Gita"), "utf-8")
    for options in ([], ["--speakers", "2"], ["--speakers", "talk.rttm"]):
        assert "other options" in run(*options).err


def test_a_folder_does_not_pass_off_drafts_that_were_asked_for_otherwise(cli, asr):
    def is_reported(*options):
        outcome = cli("transcribe", "model", "talk.wav", "-o", "drafts/", *options)
        assert outcome.status == 0
        return "made with other" in outcome.err

    Path("words.txt").write_text("कख\n", "utf-8")
    turns, words = ["--speakers", "talk.rttm"], ["--words", "words.txt"]
    assert not is_reported(*turns)
    Path("talk.rttm").write_text(RTTM + RTTM.replace("talk", "next"), "utf-8")
    assert not is_reported(*turns)
    for options in ([], ["--speakers", "2"], [*turns, *words], [*turns, "--script", "newa"]):
        assert is_reported(*options)
    Path("talk.rttm").write_text(RTTM.replace("Sita", "Gita"), "utf-8")
    assert is_reported(*turns)
    words += ["--beam", 2]
    assert [is_reported(*words, "--overwrite"), is_reported(*words)] == [False, False]
    assert (
        "missing.txt" in cli("transcribe", "model", "talk.wav", "-o", "drafts/", "--words", "missing.txt").err
    )


@pytest.mark.parametrize("label", ["0", "A", "S12", "SPEAKER_A", "spk-1"])
def test_another_tools_label_is_not_one_person_in_two_recordings(asr, voices, label):
    soundfile.write("next.wav", tracks(voices[::-1], TURNS).sum(0), RATE)
    Path("talk.rttm").write_text((RTTM + RTTM.replace("talk", "next")).replace("राम", label), "utf-8")
    newaconf.transcribe(asr, ["talk.wav", "next.wav"], "drafts/", format="eaf", speakers="talk.rttm")
    found = {row["speaker"] for split in newaconf.prepare("drafts", "data").splits.values() for row in split}
    assert (len(found), "Sita" in found) == (3, True)


def test_a_recording_without_turns_or_channels_fails_alone(cli, asr, voices):
    soundfile.write("two mics.wav", lapels(voices, TURNS), RATE)
    for speakers, reason, written in (
        ("talk.rttm", "'two_mics'", "talk"),
        ("channels", "only one", "two mics"),
    ):
        folder = Path(f"{written} drafts")
        result = cli(
            "transcribe", "model", "talk.wav", "two mics.wav", "--speakers", speakers, "-o", f"{folder}/"
        )
        assert (result.status, reason in result.err) == (3, True)
        assert [path.stem for path in folder.glob("*.txt")] == [written]


def test_turns_that_do_not_suit_the_recording_are_reported(cli, asr):
    Path("turns").mkdir()
    lines = RTTM.splitlines()[0] + "\nSPEAKER talk 1 50 2 <NA> <NA> Sita <NA> <NA>"
    Path("turns/a.rttm").write_text(lines.replace("talk", "waveform"), "utf-8")
    result = cli("transcribe", "model", "talk.wav", "--speakers", "turns")
    assert (result.status, result.out.partition(":")[0]) == (0, "राम")
    for words in ("are for 'waveform'", "outside the turns", "go on until 52 s"):
        assert words in " ".join(result.err.split())


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["talk.wav", "--speakers", "0"], "from 1 to 20"),
        (["talk.wav", "--speakers", "-2"], "from 1 to 20"),
        (["talk.wav", "--speakers", "two"], "no file 'two'"),
        (["talk.wav", "--speakers", ""], "no file ''"),
        (["talk.wav", "--speakers", "talk.wav"], "not UTF-8"),
        (["talk.wav", "--speakers", "model"], "no turns"),
        (["talk.wav", "--speakers", "2", "--n-best", "2", "--beam", "2", "-o", "a.jsonl"], "n-best"),
        (["talk.wav", "--speakers", "talk.rttm", "-o", "talk.rttm", "--overwrite"], "one of the inputs"),
        (["two.jsonl", "--speakers", "talk.rttm"], "each by itself"),
        (["talk.eaf", "--speakers", "2"], "Leave out --speakers"),
    ],
)
def test_a_mistake_gets_one_message(cli, asr, arguments, reason):
    write_jsonl(Path("two.jsonl"), [{"audio_filepath": "talk.wav"}, {"audio_filepath": "old/talk.wav"}])
    result = cli("transcribe", "model", *arguments)
    assert (result.status, reason in " ".join(result.err.split())) == (1, True), result.err
    assert Path("talk.rttm").read_text("utf-8") == RTTM


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="there are no named pipes")
def test_a_pipe_is_refused_before_it_is_read(asr):
    os.mkfifo("pipe.wav")
    with pytest.raises(newaconf.UserError, match="save this pipe"):
        asr.transcribe("pipe.wav", speakers=2)
