import io
import json
import shutil
import sys
import zipfile

import numpy as np
import pytest
import soundfile
import torch

from newaconf.model import load_model, save_model
from newaconf.scoring import score
from newaconf.train import CtcTask, Progress, RunFolder, Trainer, checkpoints, dataset
from tests.helpers import (
    DEVICES,
    RATE,
    file_size_limit,
    network_files,
    noise,
    read_jsonl,
    snapshot,
    tiny_model,
    tone_corpus,
    write_jsonl,
)


def assert_same_run(first, second):
    assert snapshot(first / "model") == snapshot(second / "model")
    logs = ([row | {"minutes": 0} for row in read_jsonl(run / "metrics.jsonl")] for run in (first, second))
    assert next(logs) == next(logs)


@pytest.mark.parametrize("device", DEVICES)
def test_it_learns_and_its_dev_cer_is_what_score_gives(train, cli, work, device):
    tone_corpus(work / "data", 60)
    save_model(tiny_model(), work / "start")
    settings = ["--set", "epochs=12", "--set", "batch_seconds=4"]
    assert train("--init", "start", *settings, config="default", device=device).status == 0
    cli("transcribe", "exp/model", "data/dev.jsonl", "-o", "hyp.jsonl")
    cer = json.loads(cli("score", "hyp.jsonl", "--json").out)["cer"]
    assert cer == pytest.approx(
        min(row["dev_cer"] for row in read_jsonl(work / "exp/metrics.jsonl")), abs=1e-4
    )
    assert cer < 10


def test_the_model_is_the_best_epoch_and_not_the_last(train, work, monkeypatch):
    heads, answers = [], iter(["", "क", ""])

    def score_dev(self, task):
        heads.append(task.model.ctc_head.bias.tolist())
        return {"ctc": score(["क"], [next(answers)])}

    monkeypatch.setattr(Trainer, "score_dev", score_dev)
    train()
    assert load_model(work / "exp/model").ctc_head.bias.tolist() == heads[1] != heads[2]


def test_a_run_stopped_at_every_step_and_moved_ends_as_an_unbroken_one(train, work, tmp_path, monkeypatch):
    with (work / "tiny.yaml").open("a") as settings:
        settings.write("augmentation: {dynamic: true, speed_change: 0.1, noisy_share: 0.5}")
    train(out=tmp_path / "unbroken")
    assert "Stopped at the time limit, at step 1 of" in train("--max-hours", 0).err
    assert load_model(work / "exp/model").config.encoder.width == 32
    moved = shutil.move(work, tmp_path / "moved")
    monkeypatch.chdir(moved)
    for path in (*(moved / "data").iterdir(), moved / "data"):
        path.chmod(0o555)
    inputs = snapshot(moved / "data")
    for _ in range(read_jsonl(tmp_path / "unbroken/metrics.jsonl")[-1]["step"] - 1):
        assert "Resuming" in train("--max-hours", 0).err
    assert_same_run(moved / "exp", tmp_path / "unbroken")
    assert "already finished" in train().err
    assert snapshot(moved / "data") == inputs


@pytest.mark.parametrize("saves_before_the_kill", [0, 1, 2])
def test_a_run_killed_before_a_save_resumes_to_the_same_end(train, work, monkeypatch, saves_before_the_kill):
    train(out="unbroken")
    save = RunFolder.save
    monkeypatch.setattr(checkpoints, "_MAX_SECONDS_BETWEEN_SAVES", 0)

    def save_or_die(self, progress, state):
        if len(progress.epochs) > saves_before_the_kill:
            raise KeyboardInterrupt
        save(self, progress, state)

    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "save", save_or_die)
        assert train().status != 0
    assert not (work / "exp/model").exists()
    litter = work / f"exp/checkpoints/.{'0' * 32}.partial"
    litter.parent.mkdir(exist_ok=True)
    litter.touch()
    train()
    assert not litter.exists()
    assert_same_run(work / "exp", work / "unbroken")


@pytest.mark.parametrize("change", ["optimiser.beta1", "training clips", "dev clips"])
def test_another_run_in_the_same_folder_is_refused_until_asked(train, work, change):
    train()
    before = snapshot(work / "exp")
    options = ["--set", "optimiser.beta1=0.5"] if change == "optimiser.beta1" else []
    if change == "training clips":
        soundfile.write(work / "data/train0.wav", noise(RATE), RATE)
    if change == "dev clips":
        write_jsonl(work / "data/dev.jsonl", read_jsonl(work / "data/dev.jsonl")[1:])
    assert f"differs from this one in: {change}" in train(*options).err
    assert snapshot(work / "exp") == before
    assert "Epoch 1/3" in train(*options, "--overwrite").err


def test_a_model_of_unknown_origin_is_kept_and_so_is_the_one_that_a_run_starts_from(train, work):
    save_model(tiny_model(), work / "exp/model")
    before = snapshot(work / "exp/model")
    assert "unknown origin" in train().err
    assert "which it starts from" in train("--init", "exp/model", "--overwrite", config="default").err
    assert snapshot(work / "exp/model") == before


def test_a_run_whose_state_was_deleted_does_not_start_again_over_its_best_model(train, work):
    train()
    shutil.rmtree(work / "exp/model")
    (work / "exp/checkpoints/last.pt").unlink()
    before = snapshot(work / "exp")
    assert "last.pt is missing" in train().err
    assert snapshot(work / "exp") == before


def test_the_saved_state_of_another_model_is_refused(train, work):
    train("--max-hours", 0)
    RunFolder(work / "exp").save(Progress(), {"model": {"weight": torch.ones(1)}})
    assert "last.pt is another run's" in train().err


def test_a_saved_state_that_is_damaged_or_would_unpack_to_more_than_its_size_is_one_message(train, work):
    train("--max-hours", 0)
    last, packed = work / "exp/checkpoints/last.pt", io.BytesIO()
    whole = last.read_bytes()
    with zipfile.ZipFile(last) as source, zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in source.namelist():
            archive.writestr(name, source.read(name))
        archive.writestr("archive/data/zeros", bytes(10 * len(whole)))
    for content in (b"", whole[: len(whole) // 2], packed.getvalue()):
        last.write_bytes(content)
        outcome = train()
        assert (outcome.status, outcome.err.count("error:")) == (1, 1)
        assert "last.pt is damaged" in outcome.err


def test_two_runs_cannot_share_a_folder(train, work):
    with RunFolder(work / "exp").locked():
        assert "Another run is training" in train().err


def test_clips_that_cannot_be_used_are_listed_with_their_reasons(train, work):
    soundfile.write(work / "data/nan.wav", np.full(RATE, np.nan), RATE, "FLOAT")
    soundfile.write(work / "data/long.wav", noise(31 * RATE), RATE)
    (work / "data/cut.wav").write_bytes((work / "data/long.wav").read_bytes()[:RATE])
    bad = {
        "cut off": {"audio_filepath": "cut.wav", "text": "क"},
        "ends 2.0 s after": {"audio_filepath": "long.wav", "offset": 30, "duration": 3, "text": "क"},
        "No such file": {"audio_filepath": "gone.wav", "text": "क"},
        "NaN": {"audio_filepath": "nan.wav", "text": "क"},
        "max_clip_seconds": {"audio_filepath": "long.wav", "text": "क"},
        "too short for its text": {"audio_filepath": "train0.wav", "text": "क " * 40},
        "empty": {"audio_filepath": "train0.wav", "text": "।"},
    }
    write_jsonl(work / "data/train.jsonl", [*read_jsonl(work / "data/train.jsonl"), *bad.values()])
    assert train().status == 3
    for (reason, row), listed in zip(bad.items(), read_jsonl(work / "exp/unused.jsonl"), strict=True):
        assert reason in listed.pop("error")
        assert listed == row | {"split": "train", "audio_filepath": f"../data/{row['audio_filepath']}"}
    assert {row["skipped_steps"] for row in read_jsonl(work / "exp/metrics.jsonl")} == {0}


def test_a_run_that_diverges_stops_and_leaves_no_model(train, work):
    outcome = train("--set", "optimiser.learning_rate=1e30", "--set", "epochs=20")
    assert outcome.status == 1
    assert "not finite" in outcome.err
    assert not (work / "exp/model").exists()


def test_a_run_that_fails_before_its_first_save_does_not_cost_the_one_it_was_to_overwrite(train, work):
    train()
    before = snapshot(work / "exp")
    outcome = train(
        "--set",
        "optimiser.learning_rate=1e30",
        "--set",
        "batch_clips=1",
        "--set",
        "augmentation.static=true",
        "--overwrite",
    )
    assert ("not finite" in outcome.err, "has been learnt" in outcome.err) == (True, False)
    assert snapshot(work / "exp") == before


def test_a_new_transducer_learns_beside_ctc_and_goes_on_alone(train, cli, work):
    tone_corpus(work / "data", 60)
    save_model(tiny_model(), work / "start")
    (work / "new.yaml").write_text(
        "{epochs: 20, batch_seconds: 4, optimiser: {name: muon}, spec_augment: {frequency_masks: 0},"
        " transducer: {predictor_width: 16, joint_width: 64}}"
    )
    train("--init", "start", "--head", "hybrid", config="new.yaml")
    train("--init", "exp/model", "--head", "rnnt", "--set", "epochs=5", config="new.yaml", out="alone")
    assert load_model(work / "alone/model").config.heads == ["rnnt"]
    for model, head in (("exp/model", "ctc"), ("exp/model", "rnnt"), ("alone/model", "rnnt")):
        cli("transcribe", model, "data/dev.jsonl", "--head", head, "-o", "hyp.jsonl", "--overwrite")
        assert json.loads(cli("score", "hyp.jsonl", "--json").out)["cer"] < 15


def test_a_hybrid_is_chosen_on_both_heads_and_decodes_with_the_better(train, work, monkeypatch):
    answers = iter([("कखगम", ""), ("कखग", "कख"), ("क", "कखग")])
    scores = ({"ctc": score(["कखगम"], [ctc]), "rnnt": score(["कखगम"], [rnnt])} for ctc, rnnt in answers)
    monkeypatch.setattr(Trainer, "score_dev", lambda *_: next(scores))
    assert "epoch 2, dev CER 37.50" in train("--head", "hybrid").err
    assert load_model(work / "exp/model").config.default_head == "ctc"


def test_without_torchaudio_only_a_transducer_is_refused_and_it_says_what_to_install(train, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchaudio.functional", None)
    assert "pip install" in train("--head", "hybrid").err
    assert train().status == 0


def test_a_run_whose_plan_has_shrunk_below_its_step_still_ends(train, work, monkeypatch):
    """Releases differ in which clips they can use."""
    rows = read_jsonl(work / "data/train.jsonl")
    overlong = [row | {"text": "क"} for row in rows[:6]]
    write_jsonl(work / "data/train.jsonl", rows[6:] + overlong)
    options = ["--set", "batch_clips=1", "--set", "epochs=2"]
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_stop_or_save", lambda self, _: self.progress.step == 20)
        assert "at step 20 of 24" in train(*options).err
    monkeypatch.setattr(
        CtcTask, "why_untrainable", lambda _, samples, targets: "no" if len(targets) < 3 else None
    )
    outcome = train(*options)
    assert (outcome.status, "Other clips can be used" in outcome.err) == (3, True)
    assert json.loads((work / "exp/summary.json").read_bytes())["finished"]


def test_a_run_whose_dev_has_changed_is_refused_with_the_cure(train, work, monkeypatch):
    train("--max-hours", 0)
    before = snapshot(work / "exp")
    monkeypatch.setattr(
        CtcTask, "why_untranscribable", lambda _, samples: "no" if samples < 0.8 * RATE else None
    )
    outcome = train()
    assert (outcome.status, "train in a new folder from exp/model" in outcome.err) == (1, True)
    assert snapshot(work / "exp") == before
    assert "Epoch 1/3" in train("--overwrite").err


def test_saves_follow_the_clock_and_a_kill_between_two_files_loses_no_best_epoch(train, work, monkeypatch):
    saves, save = [], RunFolder.save

    def score_dev(self, task):
        return {"ctc": score(["क"], ["क" if len(self.progress.epochs) == 2 else ""])}

    def save_and_die(self, progress, state):
        save(self, progress, state)
        saves.append(len(progress.epochs))
        if self.path.name == "exp" and len(progress.epochs) == 6:
            raise KeyboardInterrupt

    monkeypatch.setattr(Trainer, "score_dev", score_dev)
    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "save", save_and_die)
        assert "epoch 3" in train("--set", "epochs=6", out="unbroken").err
        assert saves == [1, 6]
        train("--set", "epochs=6")
    train("--set", "epochs=6")
    assert_same_run(work / "exp", work / "unbroken")


@pytest.mark.parametrize(
    "options", [[], ["--tokenizer", "new.model"], ["--head", "hybrid"], ["--max-hours", 0]]
)
def test_a_start_that_no_epoch_beats_is_delivered_as_it_was(train, cli, work, shared, options):
    data = shared / "data/slr43"
    for split, count in (("train", 8), ("dev", 4)):
        rows = read_jsonl(data / f"{split}.jsonl")[:count]
        moved = [row | {"audio_filepath": str(data / row["audio_filepath"])} for row in rows]
        write_jsonl(work / f"data/{split}.jsonl", moved)
    cli("tokenizer", "data/train.jsonl", "new.model")
    cli("convert", source := shared / "checkpoints/nemo3/small.nemo", "start")
    harm = ["--set", "optimiser.learning_rate=0.1", "--set", "epochs=2", "--set", "batch_clips=4"]
    outcome = train("--init", source, *harm, *options, config="default")
    assert network_files(work / "exp/model") == network_files(work / "start")
    assert "No epoch beat" in outcome.err or "--max-hours" in options
    cli("transcribe", "start", "data/dev.jsonl", "-o", "hyp.jsonl")
    summary = json.loads((work / "exp/summary.json").read_bytes())
    assert summary["best_epoch"] == 0
    assert summary["dev_cer"] == pytest.approx(
        json.loads(cli("score", "hyp.jsonl", "--json").out)["cer"], abs=1e-3
    )


def test_audio_of_dev_is_left_out_of_training_under_any_name(train, work):
    soundfile.write(work / "data/tape.wav", np.stack([noise(4 * RATE, 1), noise(4 * RATE, 2)], 1), RATE)
    shutil.copy(work / "data/dev1.wav", work / "data/copy.wav")
    soundfile.write(work / "data/again.flac", *soundfile.read(work / "data/dev2.wav", dtype="int16"))
    tape = {"audio_filepath": "tape.wav", "duration": 1, "audio_channel": 1, "text": "क"}
    leaks = [{"audio_filepath": name, "text": "क"} for name in ("dev0.wav", "copy.wav", "again.flac")]
    leaks.append(tape | {"offset": 0.5})
    apart = [tape | {"offset": 2}, tape | {"offset": 1, "audio_channel": 2}]
    write_jsonl(work / "data/dev.jsonl", [*read_jsonl(work / "data/dev.jsonl"), tape | {"offset": 1}])
    write_jsonl(work / "data/train.jsonl", [*read_jsonl(work / "data/train.jsonl"), *leaks, *apart])
    outcome = train()
    assert "Leaving out 4 training clips" in outcome.err
    assert "on 14 clips" in outcome.err
    assert [row["audio_filepath"] for row in read_jsonl(work / "exp/unused.jsonl")] == [
        f"../data/{row['audio_filepath']}" for row in leaks
    ]
    shutil.copy(work / "data/dev.jsonl", work / "data/train.jsonl")
    assert train(out="same").status == 1


def test_several_manifests_train_as_one(train, work):
    rows = read_jsonl(work / "data/train.jsonl")
    train(out="whole")
    write_jsonl(work / "data/train.jsonl", rows[:5])
    (work / "more").mkdir()
    moved = [row | {"audio_filepath": f"../data/{row['audio_filepath']}"} for row in rows[5:]]
    train(
        "--train",
        write_jsonl(work / "more/rest.jsonl", moved),
        "--train",
        write_jsonl(work / "none.jsonl", []),
    )
    assert_same_run(work / "exp", work / "whole")


def test_clips_beyond_the_store_are_read_again_and_train_alike(train, work, monkeypatch):
    train(out="stored")
    monkeypatch.setattr(dataset, "_MAX_STORED_BYTES", 200_000)
    train()
    assert_same_run(work / "exp", work / "stored")


def test_a_store_that_fills_its_disk_is_given_up_and_the_run_ends_alike(train, work):
    train(out="stored")
    largest = max(map(len, snapshot(work / "stored").values()))
    with file_size_limit(largest + 1000):
        outcome = train()
    assert (outcome.status, outcome.err.count("Set TMPDIR")) == (0, 1)
    assert_same_run(work / "exp", work / "stored")


def test_augmentation_reaches_training_clips_and_never_dev(train, work, monkeypatch):
    transcripts, transcribe = [], CtcTask.transcribe
    monkeypatch.setattr(
        CtcTask,
        "transcribe",
        lambda self, clips, cached: transcripts.append(clips) or transcribe(self, clips),
    )
    (work / "noises").mkdir()
    soundfile.write(work / "noises/hiss.wav", noise(RATE), RATE)
    options = ["--set", "augmentation={static: true, dynamic: true}", "--set", "epochs=1"]
    assert "on 60 clips" in train(*options, "--noise", "noises").err
    dev = [soundfile.read(work / f"data/dev{number}.wav", dtype="float32")[0] for number in range(6)]
    assert [clip.numpy().tobytes() for clip in transcripts[0]] == [clip.tobytes() for clip in dev]
    assert "differs from this one in: noise" in train(*options).err
    train(*options, out="gaussian")
    assert snapshot(work / "gaussian/model") != snapshot(work / "exp/model")


def test_a_clip_that_a_higher_speed_would_leave_too_short_is_used_as_it_is(train, work):
    soundfile.write(work / "data/tight.wav", noise(RATE), RATE)
    write_jsonl(work / "data/train.jsonl", [{"audio_filepath": "tight.wav", "text": "कखगम" * 6}])
    save_model(tiny_model(), work / "start")
    train("--init", "start", "--set", "augmentation.static=true", "--set", "epochs=1", config="default")
    assert read_jsonl(work / "exp/metrics.jsonl")[0]["skipped_steps"] == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--set", "freeze.encoder=true"], "Give --init"),
        (["--set", "freeze.except_top_layers=1"], "Nothing is frozen"),
        (["--set", "whisper_seconds=5"], "needs a Whisper"),
        (["--noise", "data", "--set", "augmentation.room_share=0"], "No setting would add the noise"),
        (["--noise", "gone", "--set", "augmentation.static=true"], "gone: No such file"),
    ],
)
def test_settings_that_could_have_no_effect_are_refused(train, options, message):
    outcome = train(*options)
    assert outcome.status == 1
    assert message in outcome.err
