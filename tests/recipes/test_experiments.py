import json
import re
import shutil

import jiwer
import numpy as np
import pytest
import soundfile

from newaconf.card import read_card
from newaconf.experiments import results
from newaconf.model import load_model, save_model
from tests.helpers import RATE, bursts, noise, read_jsonl, snapshot, tiny_model, tone_corpus, write_jsonl
from tests.recipes.conftest import put_in_bin
from tests.w2v_berts import tiny_w2v_bert
from tests.whispers import tiny_whisper

OPTIONS = ["--corpus", "corpus", "--pretrained", "source", "--exp-dir", "my exp", "--config", "short.yaml"]
ROWS = {
    "zero-shot": "Zero-shot",
    "fine-tuned": "Fine-tuned",
    "fused": "Fine-tuned, with 5-gram",
    "frozen": "Encoder frozen",
    "augmented": "Static augmentation",
    "semi-supervised": "With pseudo-labels",
    "whisper": "Whisper",
    "whisper-augmented": "Whisper, dynamic augmentation",
    "w2v-bert": "w2v-BERT",
}


def table(report):
    lines = [line.strip("|").split("|") for line in report.splitlines() if line.startswith("| ")]
    header, _rule, *rows = ([cell.strip() for cell in line] for line in lines)
    return {row[0]: dict(zip(header, row, strict=True)) for row in rows}


def spaced(manifest):
    """Each tone as a word, since a pseudo-label needs two."""
    return write_jsonl(manifest, [row | {"text": " ".join(row["text"])} for row in read_jsonl(manifest)])


@pytest.fixture(scope="module")
def finished(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("experiments")
    for seed, (split, count) in enumerate({"train": 40, "dev": 6, "test": 6}.items()):
        spaced(tone_corpus(folder / "corpus", count, seed, split))
    clips = read_jsonl(tone_corpus(folder / "unused", 18, seed=9))
    tones = [soundfile.read(folder / "unused" / row["audio_filepath"])[0] for row in clips]
    # The VAD passes no tones, unless someone speaks under them.
    parts = [each for clip in tones for each in (clip + bursts(len(clip)) / 10, 0.05 * noise(2 * RATE))]
    (folder / "raw").mkdir()
    soundfile.write(folder / "raw/radio.wav", np.concatenate(parts), RATE)
    shutil.copy(folder / "corpus/test0.wav", folder / "raw/leaked.wav")
    save_model(tiny_model(), folder / "source")
    tiny_whisper(folder / "whisper")
    tiny_w2v_bert(folder / "w2v")
    (folder / "short.yaml").write_text(
        "{epochs: 12, batch_seconds: 3, dropout: 0, optimiser: {learning_rate: 6.0e-3},"
        " spec_augment: {frequency_masks: 0, time_masks: 0}, augmentation: {speed_change: 0}}"
    )
    learning = ["--experiments", "zero-shot,fused,frozen,semi-supervised", "--unlabelled", "raw"]
    run("newari", *OPTIONS, *learning, cwd=folder).final_cer()
    # No test needs these to learn, so one epoch is enough.
    brief = ["--experiments", "augmented,whisper,whisper-augmented,w2v-bert", "--set", "epochs=1"]
    brief += ["--whisper", "whisper", "--w2v-bert", "w2v", "--stage", 3]
    run("newari", *OPTIONS, *brief, cwd=folder).final_cer()
    return folder


@pytest.fixture
def work(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "moved")


def test_every_row_has_its_own_folder_its_report_and_the_score_that_jiwer_gives(finished):
    report = (finished / "my exp/RESULTS.md").read_text("utf-8")
    rows = table(report)
    assert list(rows) == list(ROWS.values())
    for name, title in ROWS.items():
        transcripts = read_jsonl(finished / "my exp/experiments" / name / "test.jsonl")
        cer = jiwer.cer([row["text"] for row in transcripts], [row["pred_text"] for row in transcripts])
        assert rows[title]["Test CER"] == f"{100 * cer:.2f}"
        assert (finished / "my exp" / rows[title]["Errors"].partition("(")[2][:-1]).is_file()
    assert float(rows["Fine-tuned"]["Test CER"]) < 20 < float(rows["Zero-shot"]["Test CER"])
    assert "Paper's CER" not in report


def test_each_models_card_has_its_rows_greedy_score(finished):
    rows = table((finished / "my exp/RESULTS.md").read_text())
    for name in ("fine-tuned", "frozen", "whisper", "w2v-bert"):
        scores = read_card(finished / "my exp/experiments" / name / "model").scores
        (greedy,) = (each for each in scores if each.split == "test" and not each.with_lm)
        assert f"{greedy.cer:.2f}" == rows[ROWS[name]]["Test CER"]


def test_paper_stands_for_these_experiments(run, tmp_path):
    put_in_bin(tmp_path, "newaconf", "exit 0")
    done = run("newari", *OPTIONS, "--experiments", "paper", cwd=tmp_path)
    assert (done.status, re.findall(r"Experiment (\S+)", done.err)) == (0, list(ROWS))


def test_each_experiment_trains_as_its_name_says(finished):
    folder = finished / "my exp/experiments"
    runs = {path.parent.name: json.loads(path.read_bytes())["settings"] for path in folder.glob("*/run.json")}
    assert {name for name, run in runs.items() if run["augmentation"]["static"]} == {"augmented"}
    assert {name for name, run in runs.items() if run["augmentation"]["dynamic"]} == {"whisper-augmented"}
    source = load_model(finished / "source").encoder.state_dict()
    frozen = load_model(folder / "frozen/model").encoder.state_dict()
    assert all(frozen[name].equal(tensor) for name, tensor in source.items())


def test_pseudo_labels_join_the_training_set_but_a_copy_of_a_test_clip_does_not(finished):
    folder = finished / "my exp/experiments"
    kept = read_jsonl(folder / "semi-supervised/labels/pseudo.jsonl")
    assert {row["audio_filepath"].rpartition("/")[2] for row in kept} == {"radio.wav"}
    steps = [
        read_jsonl(folder / name / "metrics.jsonl")[-1]["step"] for name in ("fine-tuned", "semi-supervised")
    ]
    assert steps[0] < steps[1]
    assert f"- {len(kept)} pseudo-labelled clips" in (finished / "my exp/RESULTS.md").read_text("utf-8")


def test_experiments_chosen_by_name_join_the_table_and_whisper_is_skipped_offline(run, work):
    for name in ("experiments/whisper", "pretrained-whisper"):
        shutil.rmtree(work / "my exp" / name)
    before = snapshot(work / "my exp/experiments/augmented")
    options = ["--stage", 3, "--experiments", "frozen-top,frozen-rnnt,whisper", "--top-layers", 1]
    options += ["--set", "epochs=1", "--set", "freeze.encoder=false"]
    done = run("newari", *OPTIONS, *options, cwd=work)
    rows = table(done.out)
    assert len(rows) == 11
    assert rows["Whisper"]["Dev CER"] == "skipped"
    assert "Whisper was skipped: openai/whisper-small could not be downloaded" in done.out
    assert load_model(work / "my exp/experiments/frozen-rnnt/model").config.heads == ["rnnt"]
    assert snapshot(work / "my exp/experiments/augmented") == before
    # --set reaches an experiment, but does not undo what the experiment itself sets.
    settings = json.loads((work / "my exp/experiments/frozen-top/run.json").read_bytes())["settings"]
    assert (settings["epochs"], settings["freeze"]["encoder"]) == (1, True)


def test_a_default_whisper_that_fails_for_another_reason_is_not_blamed_on_the_network(run, work):
    shutil.rmtree(work / "my exp/pretrained-whisper")
    (work / "openai/whisper-small").mkdir(parents=True)  # A folder of this name is read in place of the Hub.
    done = run("newari", *OPTIONS, "--stage", 3, "--experiments", "whisper", cwd=work)
    assert done.status == 1
    assert "holds no .nemo or .ckpt file" in done.err.splitlines()[-1]


def test_running_out_of_time_stops_before_what_builds_on_the_model_and_hides_what_did(run, work):
    shutil.rmtree(work / "my exp/experiments/fine-tuned")
    done = run("newari", *OPTIONS, "--stage", 3, "--experiments", "fused", "--max-hours", 0, cwd=work)
    stale = {title for title, row in table(done.out).items() if row["Dev CER"] == "out of date"}
    assert stale == {"Fine-tuned, with 5-gram", "With pseudo-labels"}
    assert "Fine-tuned is **unfinished**" in done.out


def test_changed_test_audio_leaves_no_row_standing(cli, work):
    soundfile.write(work / "corpus/test1.wav", np.zeros(RATE), RATE)
    assert {row["Dev CER"] for row in table(cli("results", work / "my exp").out).values()} == {"out of date"}


def test_the_papers_figures_need_its_corpus_and_its_base_model(cli, work, monkeypatch):
    def shown():
        rows = table(cli("results", work / "my exp").out)
        return {title: row["Paper's CER"] for title, row in rows.items() if row.get("Paper's CER")}

    def claim_zero_shot_cer(cer):
        index = work / "my exp/experiments/index.tsv"
        index.write_text(re.sub(r"(?<=Zero-shot\t).*", str(cer), index.read_text()))

    zero_shot = float(table(cli("results", work / "my exp").out)["Zero-shot"]["Test CER"])
    monkeypatch.setattr(results, "NEPCONFORMER_PARAMETERS", load_model(work / "source").parameter_count())
    claim_zero_shot_cer(zero_shot)
    assert shown() == {}
    texts = [row["text"] for path in (work / "corpus").glob("*.jsonl") for row in read_jsonl(path)]
    monkeypatch.setattr(results, "PAPER_CLIPS", (40, 6, 6))
    monkeypatch.setattr(results, "PAPER_WORDS", len(" ".join(texts).split()))
    assert (len(shown()), shown()["Static augmentation"]) == (6, "17.59")
    claim_zero_shot_cer(zero_shot + 5)
    assert shown() == {}
    monkeypatch.setattr(results, "WHISPER_SMALL_PARAMETERS", load_model(work / "whisper").parameter_count())
    assert shown() == {"Whisper": "18.76", "Whisper, dynamic augmentation": "17.88"}


def test_a_second_run_keeps_its_pseudo_labels_and_refuses_other_settings(run, work):
    options = [*OPTIONS, "--stage", 3, "--unlabelled", "raw"]
    before = (work / "my exp/RESULTS.md").read_text("utf-8")
    done = run("newari", *options, cwd=work)
    assert (done.out, done.err.count("already finished")) == (before, 2)
    assert "differs from this one in: seed" in run("newari", *options, "--set", "seed=1", cwd=work).err
    assert (work / "my exp/RESULTS.md").read_text("utf-8") == before


def test_a_whisper_is_refused_as_the_pretrained_model(run, work):
    done = run("newari", "--corpus", "corpus", "--pretrained", "whisper", cwd=work)
    assert (done.status, done.err.splitlines()[-1]) == (
        1,
        "error: For a Whisper, use --experiments whisper --whisper whisper.",
    )
