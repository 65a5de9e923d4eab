"""A student learns from a teacher's labels and hidden states, and never from dev or test."""

import shutil

import numpy as np
import pytest
import soundfile
import torch

import newaconf
from newaconf.audio import Clip, Noise, read_audio
from newaconf.data import overlapping_record, read_manifest, record_clips
from newaconf.model import load_model, padding_mask
from newaconf.train import Batch, Trainer, load_config
from newaconf.train.dataset import AudioStore, Example, TrainingData
from newaconf.train.student import DistillationTask, StudentDataset
from newaconf.train.teacher import Teacher, TeacherStates
from newaconf.train.voices import frames_at, vary_voices
from tests.helpers import RATE, TONES, bursts, read_jsonl, tiny_model, tone_corpus, write_jsonl
from tests.w2v_berts import tiny_w2v_bert
from tests.whispers import tiny_whisper

ONLY_THE_TEACHERS = "घ"


@pytest.fixture
def distill(train, cli, work):
    """`newaconf distill` on the corpus of tones, with a folder of clips and of one long recording."""
    tone_corpus(work / "raw", 4, seed=2, name="new").unlink()
    soundfile.write(work / "raw/long.flac", bursts(35 * RATE), RATE)
    teacher = tiny_model(("<unk>", "<s>", "▁", *TONES, ONLY_THE_TEACHERS), width=16, subsampling_factor=2)
    teacher.ctc_head.bias.data[[0, -1]] = -100  # It writes something for any sound.
    teacher.ctc_head.bias.data[-2] = 100
    teacher.save(work / "teacher")

    def run(*options, teacher="teacher", recordings="raw", out="exp", config="tiny.yaml"):
        inputs = ["--train", "data/train.jsonl", "--dev", "data/dev.jsonl", "--config", config]
        return cli("distill", teacher, recordings, *inputs, "--out", out, "--device", "cpu", *options)

    return run


def was_trained_on(model, *clips):
    return overlapping_record(clips, load_model(model).trained_on)


def test_the_student_learns_from_all_but_what_is_held_out(distill, work):
    write_jsonl(
        work / "data/test.jsonl", [{"audio_filepath": "../raw/long.flac", "offset": 3, "duration": 1}]
    )
    write_jsonl(work / "private.jsonl", [{"audio_filepath": "raw/new0.wav"}])
    shutil.copy(work / "data/dev0.wav", work / "raw/copy of dev.wav")
    (work / "raw/broken.wav").write_bytes(b"RIFF")
    soundfile.write(work / "raw/silent.wav", np.zeros(RATE), RATE)
    teacher = load_model("teacher")
    teacher.trained_on = record_clips([Clip("data/dev1.wav")])
    teacher.save("teacher", overwrite=True)

    done = distill("--exclude", "private.jsonl", "--set", "epochs=1")

    assert done.status == 3
    assert done.err.count("broken.wav: not an audio file") == done.err.count("dev1.wav: the model") == 1
    assert "No speech was found in raw/silent.wav" in done.err
    unused = {(row["split"], row["audio_filepath"]) for row in read_jsonl(work / "exp/unused.jsonl")}
    assert unused == {("train", "../raw/broken.wav"), ("dev", "../data/dev1.wav")}
    learnt = (
        Clip("data/train0.wav"),
        Clip("raw/new1.wav"),
        Clip("raw/long.flac", 28, 2),
        Clip("data/dev1.wav"),
    )
    assert all(was_trained_on("exp/model", *learnt))
    held_out = Clip("data/dev0.wav"), Clip("raw/new0.wav"), Clip("raw/long.flac", 3, 1)
    assert not any(was_trained_on("exp/model", *held_out))
    assert set(load_model("exp/model").tokenizer.pieces) == {"<unk>", "▁", *TONES, ONLY_THE_TEACHERS}


def test_recordings_that_are_missing_or_hold_nothing_new_are_not_passed_over(distill, work):
    assert "Cannot find rwa" in distill(recordings="rwa").err
    assert not (work / "exp").exists()
    done = distill("--set", "epochs=1", recordings="data")
    assert done.status == 0
    assert "only from the transcribed clips" in done.err


def test_the_student_may_be_of_another_family(distill, work):
    """The frames of a w2v-BERT are not as wide as its encoder."""
    tiny_w2v_bert(work / "released")
    options = "--init", "released", "--set", "epochs=1"
    assert "cannot train from a cache" in distill(*options, config="default").err
    done = distill(*options, "--set", "cache.enabled=false", recordings="raw/new0.wav", config="default")
    assert done.status == 0
    assert (
        "needs a Conformer"
        in distill(*options, "--set=cache.enabled=false", "--set=vary_voices=true", config="default").err
    )


def test_the_language_goes_to_whichever_model_is_not_loaded_yet(distill, monkeypatch):
    languages = []

    def load(source, language, **options):
        languages.append(language)
        raise InterruptedError

    monkeypatch.setattr("newaconf.train.teacher.load", load)
    loaded, rest = (
        newaconf.load("teacher", device="cpu"),
        ("raw", "data/train.jsonl", "data/dev.jsonl", "exp"),
    )
    for teacher, init in (("teacher", loaded), (loaded, "teacher")):
        with pytest.raises(InterruptedError):
            newaconf.distill(teacher, *rest, init=init, language="ne")
    assert languages == ["ne", None]


def test_a_run_that_is_stopped_twice_hears_nothing_again_and_ends_the_same(distill, work, monkeypatch):
    for name in ("long.flac", "new2.wav", "new3.wav"):
        (work / "raw" / name).unlink()
    assert distill(out="whole").status == 0
    stored, store, heard, hear = [], Teacher._store, [], Teacher._hear
    monkeypatch.setattr(
        Teacher, "_hear", lambda self, batch: heard.extend(batch.lengths) or hear(self, batch)
    )
    monkeypatch.setattr(
        Teacher, "_store", lambda self, path, *rest: (stored.append(path), store(self, path, *rest))
    )

    assert "before the teacher had finished" in distill("--max-hours", "0").err
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_stop_or_save", lambda self, _: self.progress.step == 5)
        assert "at step 5" in distill().err
    assert len(heard) == len(stored) == len(set(stored)) == 14
    stored[-1].write_bytes(stored[-1].read_bytes()[:-9])
    assert distill().status == 0

    assert stored[14:] == stored[13:14]
    whole, resumed = (torch.load(f"{run}/checkpoints/last.pt")["model"] for run in ("whole", "exp"))
    assert "task.projection.weight" in whole
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


def test_each_run_that_is_out_of_time_stores_something_though_a_recording_is_broken(
    distill, work, monkeypatch
):
    monkeypatch.setattr("newaconf.train.teacher._SECONDS_AT_ONCE", 0)
    (work / "raw/broken.wav").write_bytes(b"RIFF")
    write_jsonl(work / "data/train.jsonl", read_jsonl(work / "data/train.jsonl")[:1])
    for count in (1, 2, 3):
        assert "before the teacher had finished" in distill("--max-hours", "0").err
        assert len(list(work.glob("exp/teacher/*"))) == count


def test_the_teacher_uses_its_own_language_model_unless_told_otherwise(distill, work):
    (work / "raw/long.flac").unlink()
    assert distill().status == 0
    newaconf.bundle("teacher", lm=newaconf.build_lm("data/train.jsonl", "words.arpa").path)
    assert "teacher or its language model" in distill().err
    assert "already finished" in distill("--no-lm").err


def test_another_teacher_or_none_is_another_run(distill, train, work):
    (work / "raw/long.flac").unlink()
    assert distill().status == 0
    tiny_model(seed=1).save("other")
    assert "differs from this one in: teacher" in distill(teacher="other").err
    assert "teacher" in train().err
    assert "would replace exp/model" in distill(teacher="exp/model").err
    tiny_whisper(work / "whisper")
    assert "Teaching needs a model with a CTC or RNN-T head" in distill(teacher="whisper", out="new").err


def test_the_stored_states_are_the_teachers_own_and_the_student_comes_to_predict_them(
    distill, work, monkeypatch
):
    (work / "raw/long.flac").unlink()
    errors, tasks, losses = [], [], DistillationTask.losses

    def watched(self, batch, *rest):
        terms = losses(self, batch, *rest)
        tasks.append(self)
        of_the_mean = batch.teacher_states.square().mean(-1).sum()  # The states' mean is zero.
        errors.append(terms["teacher"].item() / self.config.teacher_weight / of_the_mean)
        return terms

    monkeypatch.setattr(DistillationTask, "losses", watched)
    teacher = newaconf.load("teacher", device="cpu")
    newaconf.distill(
        teacher, "raw", "data/train.jsonl", "data/dev.jsonl", "exp", "tiny.yaml", changes="epochs=20"
    )

    assert errors[-1] < 0.9 < 1 < errors[0]
    clip = read_manifest("data/train.jsonl")[3].clip
    samples = torch.from_numpy(read_audio(clip, RATE))
    encoded = teacher.model(samples[None], torch.tensor([len(samples)]))
    states = torch.cat([encoded.intermediate, encoded.frames], -1)[0, : encoded.lengths[0]].detach()
    standardised = ((states - states.mean(0)) / states.std(0)).clamp(-127 / 24, 127 / 24)
    np.testing.assert_allclose(tasks[0].states.read(clip), standardised, atol=0.5 / 24 + 1e-3)


@pytest.mark.parametrize("teacher_frame_seconds", [0.02, 0.04, 0.08])
def test_the_states_follow_the_audio_through_its_augmentation(tmp_path, teacher_frame_seconds):
    """The teacher's state is the time itself, and the audio has a click at 2 s."""
    audio = np.zeros(3 * RATE)
    audio[2 * RATE] = 1
    soundfile.write(tmp_path / "click.wav", audio, RATE)

    class Clock(TeacherStates):
        def read(self, clip):
            return ((np.arange(int(3 / self.frame_seconds)) + 0.5) * self.frame_seconds)[:, None].astype("f4")

    changes = ["augmentation.static=true", "augmentation.speed_change=0.3", "augmentation.room_share=0.6"]
    config = load_config(assignments=changes, fine_tuning=False)
    task = DistillationTask(tiny_model(), config, Clock(1, teacher_frame_seconds, {}))
    with AudioStore(RATE) as store:
        example = Example(Clip(tmp_path / "click.wav"), 3.0, task.targets("क"))
        dataset = StudentDataset(TrainingData(store, Noise([], RATE), [example]), task)
        batches = [dataset.batch(range(5), epoch, torch.device("cpu")) for epoch in range(4)]

    paused = 0
    for batch in batches:
        for samples, states in zip(batch.inputs, batch.teacher_states[..., 0], strict=True):
            frame = samples.abs().argmax().item() / RATE / task.model.frame_seconds - 0.5
            assert np.interp(frame, np.arange(len(states)), states) == pytest.approx(2, abs=1e-3)
            paused += bool(states[0] == 0)
    assert 5 < paused < 18  # The teacher has not heard the pauses that a room adds.


@pytest.mark.parametrize("seed", range(3))
def test_varied_voices_keep_their_lengths_and_the_order_of_their_frames(seed):
    torch.manual_seed(seed)
    lengths = torch.tensor([400, 251, 2, 1, 0])
    padding = padding_mask(lengths, 400)
    features = torch.randn(5, 400, 80).masked_fill(padding[..., None], 0)
    varied, times = vary_voices(features, lengths)
    assert varied.isfinite().all()
    assert not varied[padding].any()
    assert (times.diff() > 0).all()
    assert not times[:, 0].any()
    assert [times[0, 399].item(), times[1, 250].item()] == pytest.approx([399, 250])
    for row, time in zip(features[:2], times, strict=False):
        expected = np.interp(time, np.arange(400), row[:, 7])
        np.testing.assert_allclose(frames_at(row[None], time[None])[0, :, 7], expected, atol=1e-3)


def test_the_states_follow_the_features_through_their_drifts_in_tempo(monkeypatch):
    """The teacher's state is the number of its frame, and the audio has a beep in frame 50."""
    audio = 1e-3 * torch.randn(1, 4 * RATE)
    audio[0, 2 * RATE - 200 : 2 * RATE + 200] += torch.randn(400)
    changes = ["vary_voices=true", "spec_augment.time_masks=0"]
    task = DistillationTask(
        tiny_model(), load_config("default", changes, fine_tuning=False), TeacherStates(1, 0.04, {})
    )
    frames, heard, beeps = task.model.frame_count(4 * RATE), [], set()
    task.model.encoder.register_forward_pre_hook(lambda _, inputs: heard.append(inputs[0]))
    monkeypatch.setattr(task, "losses", lambda batch, *_: batch.teacher_states[0, :, 0])
    clock = torch.arange(float(frames))[None, :, None]
    batch = Batch(audio, torch.tensor([4 * RATE]), None, None, teacher_states=clock)
    for seed in range(6):
        torch.manual_seed(seed)
        states = task(batch)
        beeps.add(beep := heard[-1][0].sum(1).argmax().item() / 4)
        assert np.interp(beep, np.arange(frames), states) == pytest.approx(50, abs=0.4)
    assert max(beeps) - min(beeps) > 4
