"""A model records the clips that it was trained on, and a later run keeps those out of its dev set."""

import json
import shutil

import pytest

from newaconf.model import load_model
from newaconf.train import Trainer
from tests.helpers import read_jsonl, snapshot, tiny_model, tone_corpus, write_jsonl
from tests.whispers import tiny_whisper

FAMILIES = ["conformer", "whisper"]
LEFT_OUT = "the model to fine-tune or learn from was trained on it"


@pytest.fixture
def fine_tune(cli, tmp_path, monkeypatch):
    """`newaconf train` in a folder with a model of each family. Every epoch beats the model before it."""
    monkeypatch.chdir(tmp_path)
    rows = read_jsonl(tone_corpus(tmp_path / "data", 10, name="clip"))
    for name, part in {"first": rows[:4], "second": rows[4:8], "dev": rows[8:]}.items():
        write_jsonl(tmp_path / f"data/{name}.jsonl", part)
    tiny_model().save("conformer")
    tiny_whisper(tmp_path / "whisper", max_label_length=20)
    monkeypatch.setattr(
        "newaconf.train.Progress.best", lambda self, _: self.epochs[-1] if self.epochs else None
    )
    monkeypatch.setattr(Trainer, "_score_baseline", lambda _: None)

    def run(init, train, dev, out, *options):
        manifests = ["--train", f"data/{train}.jsonl", "--dev", f"data/{dev}.jsonl"]
        settings = ["--set", "epochs=1", "--set", "batch_clips=2", "--set", "accumulate=1"]
        return cli("train", "--init", init, *manifests, "--out", out, *settings, *options)

    return run


def mixed_dev(folder, *names):
    """A dev manifest with the first clip of each of these manifests."""
    write_jsonl(folder / "data/mixed.jsonl", [read_jsonl(folder / f"data/{name}.jsonl")[0] for name in names])


def left_out(run):
    rows = read_jsonl(run / "unused.jsonl")
    assert all(row["split"] == "dev" and LEFT_OUT in row["error"] for row in rows)
    return [row["audio_filepath"].rpartition("/")[2] for row in rows]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_moved_training_clip_is_neither_in_dev_nor_counted_as_deleted(fine_tune, tmp_path, family):
    assert fine_tune(family, "first", "dev", "one").status == 0
    rows = read_jsonl(tmp_path / "data/first.jsonl")
    for row in rows:
        old_name, row["audio_filepath"] = row["audio_filepath"], f"moved-{row['audio_filepath']}"
        shutil.move(tmp_path / "data" / old_name, tmp_path / "data" / row["audio_filepath"])
    write_jsonl(tmp_path / "data/moved.jsonl", rows)
    write_jsonl(tmp_path / "data/mixed.jsonl", [rows[0], *read_jsonl(tmp_path / "data/dev.jsonl")])

    assert fine_tune("one/model", "second", "mixed", "mixed").status == 3
    assert left_out(tmp_path / "mixed") == ["moved-clip0.wav"]
    fine_tune("one/model", "second", "dev", "clean")
    mixed, clean = (read_jsonl(tmp_path / name / "metrics.jsonl")[0] for name in ("mixed", "clean"))
    assert mixed | {"minutes": 0} == clean | {"minutes": 0}

    refused = fine_tune("one/model", "second", "moved", "refused")
    assert (refused.status, "was trained on all of data/moved.jsonl" in refused.err) == (1, True)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_record_lasts_through_a_second_run_its_resuming_and_convert(fine_tune, cli, tmp_path, family):
    fine_tune(family, "first", "dev", "one")
    mixed_dev(tmp_path, "first", "dev")
    fine_tune("one/model", "second", "mixed", "unbroken")
    fine_tune("one/model", "second", "mixed", "two", "--max-hours", 0)
    resumed = fine_tune("one/model", "second", "mixed", "two")
    assert (resumed.status, "Resuming at step 1" in resumed.err) == (3, True)
    assert left_out(tmp_path / "two") == ["clip0.wav"]
    assert snapshot(tmp_path / "two/model") == snapshot(tmp_path / "unbroken/model")

    assert cli("convert", "two/model", "converted").status == 0
    mixed_dev(tmp_path, "first", "second", "dev")
    fine_tune("converted", "first", "mixed", "three")
    assert left_out(tmp_path / "three") == ["clip0.wav", "clip4.wav"]


def test_a_danda_head_keeps_the_record(fine_tune, cli, tmp_path):
    fine_tune("conformer", "first", "dev", "one")
    for name in ("second", "dev"):
        first, *others = read_jsonl(tmp_path / f"data/{name}.jsonl")
        write_jsonl(tmp_path / f"data/{name}.jsonl", [first | {"text": "क।"}, *others])
    manifests = ["--train", "data/second.jsonl", "--dev", "data/dev.jsonl"]
    assert cli("danda", "one/model", *manifests, "--out", "danda").status == 0
    assert "was trained on all of" in fine_tune("danda", "second", "first", "two").err


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_that_is_delivered_unchanged_records_no_new_clips(fine_tune, tmp_path, family):
    fine_tune(family, "first", "dev", "one", "--max-hours", 0)
    assert not json.loads((tmp_path / "one/summary.json").read_bytes())["epochs"]
    assert not load_model("one/model").trained_on
