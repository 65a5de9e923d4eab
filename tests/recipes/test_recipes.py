import json
import re
import shutil

import pytest
import soundfile

from newaconf.model import load_model, save_model
from newaconf.scoring import score
from newaconf.text import Tokenizer
from tests.helpers import RATE, network_files, read_jsonl, snapshot, tiny_model, tone_corpus, write_jsonl
from tests.recipes.conftest import put_in_bin

CORPUS, EXP = "मेरो corpus $(x)", "my exp"
OPTIONS = ["--corpus", CORPUS, "--pretrained", "source", "--exp-dir", EXP, "--config", "short.yaml"]


@pytest.fixture(scope="module")
def finished(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipe")
    for seed, split in enumerate(("train", "dev", "test")):
        manifest = tone_corpus(folder / CORPUS, 8, seed, split)
    write_jsonl(manifest, [*read_jsonl(manifest), {"audio_filepath": "gone.wav", "text": "क"}])
    save_model(tiny_model(), folder / "source")
    (folder / "short.yaml").write_text("epochs: 2\n")
    run("nepali", *OPTIONS, cwd=folder).final_cer()
    return folder


@pytest.fixture
def work(finished, tmp_path):
    """A finished experiment and its inputs, moved to another folder."""
    return shutil.copytree(finished, tmp_path / "moved")


def test_it_goes_on_past_a_failed_clip_and_counts_it(finished):
    assert re.search(
        r"\| trained \| ctc \| test \|.*\| 9 \| 1 \|", (finished / EXP / "RESULTS.md").read_text()
    )
    assert "data:audio/mpeg" in (finished / EXP / "report.html").read_text("utf-8")
    assert {path.name for path in finished.iterdir()} == {CORPUS, EXP, "source", "short.yaml"}


@pytest.mark.parametrize("options", [OPTIONS, [*OPTIONS[4:], "--stage=3"]])
def test_a_second_run_gives_the_same_results_without_training_again(run, work, options):
    before = (work / EXP / "RESULTS.md").read_text()
    done = run("nepali", *options, cwd=work)
    assert "already finished" in done.err
    assert done.out.endswith(before)


def change_corpus(work):
    write_jsonl(work / CORPUS / "train.jsonl", read_jsonl(work / CORPUS / "train.jsonl")[1:])


def change_pretrained(work):
    save_model(tiny_model(seed=1), work / "source", overwrite=True)


def change_test_audio(work):
    soundfile.write(work / CORPUS / "test0.wav", -soundfile.read(work / CORPUS / "test0.wav")[0], RATE)


def damage_record(work):
    (work / EXP / "stages/4.json").write_text("{")


def change_tuning(work):
    (work / EXP / "lm/words.arpa.tuned.json").write_text("{}")


def change_config(work):
    (work / "short.yaml").write_text("epochs: 3\n")


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (change_corpus, [], "already exists"),
        (change_corpus, ["--stage", 3], "--stage 0 first"),
        (change_pretrained, ["--stage", 3], "--stage 2 first"),
        (change_config, ["--stage", 3], "differs from this one in: epochs"),
        (change_test_audio, ["--stage", 6], "--stage 4 first"),
        (damage_record, ["--stage", 5], "Stage 4 did not finish"),
        (change_tuning, ["--stage", 6], "--stage 5 first"),
        (change_config, ["--stage", 5], "--stage 3 first"),
        (None, ["--stage", 3, "--pretrained", "none"], "--stage 2 first"),
        (None, ["--stage", 2, "--pretrained", "none"], "began from a pretrained model"),
        (None, ["--stage", 5, "--lm-text", "short.yaml"], "without --lm-text"),
        (None, ["--stage", 3, "--tokenizer-size", 9], "--stage 1 first"),
        (None, ["--stage", 3, "--set", "epochs=3"], "differs from this one in: epochs"),
        (None, ["--stage", 4, "--set", "epochs=3"], "without --set. Run the recipe with --stage 3 first"),
    ],
)
def test_changed_inputs_get_no_stale_answer_and_cost_no_work(run, work, change, options, message):
    if change:
        change(work)
    before = snapshot(work / EXP)
    done = run("nepali", *OPTIONS, *options, cwd=work)
    assert (done.status, done.out) == (1, "")
    assert message in done.err
    assert snapshot(work / EXP) == before


@pytest.mark.parametrize(("command", "stage"), [("tune", 4), ("transcribe", 5)])
def test_nothing_builds_on_a_stage_that_was_killed(run, work, command, stage):
    put_in_bin(work, "newaconf", f'[[ $1 != {command} ]] || exit 137\nPATH=${{PATH#*:}} exec newaconf "$@"')
    assert run("nepali", *OPTIONS, "--stage", stage, cwd=work).status == 137
    assert f"Stage {stage} did not finish" in run("nepali", *OPTIONS, "--stage", stage + 1, cwd=work).err
    assert not (work / EXP / "RESULTS.md").exists()


def test_the_results_command_writes_what_the_recipe_did_but_never_for_another_model(cli, work):
    before = (work / EXP / "RESULTS.md").read_text()
    (work / EXP / "RESULTS.md").unlink()
    assert cli("results", work / EXP).out == (work / EXP / "RESULTS.md").read_text() == before
    save_model(tiny_model(seed=1), work / EXP / "model", overwrite=True)
    assert "--stage 5 first" in cli("results", work / EXP).err
    assert "--stage 5 first" in cli("results", work / "nothing").err


def test_the_bookkeeping_and_the_results_load_no_torch(run, work):
    done = run("nepali", *OPTIONS[4:], "--stage", 6, cwd=work, quick=False, PYTHONPROFILEIMPORTTIME="1")
    done.final_cer()
    imported = {line.rpartition("|")[2].strip() for line in done.err.splitlines()}
    assert {"newaconf.experiments.stages", "torch"} & imported == {"newaconf.experiments.stages"}


def test_set_changes_the_training_and_is_remembered_as_is_starting_from_scratch(run, work):
    options = ["--corpus", CORPUS, "--exp-dir", "-small", "--stop-stage", 3]
    changes = ["--set", "epochs=1", "--set=encoder.layers=1", "--set", "optimiser={name: adamw}"]
    assert run("nepali", *options, *changes, cwd=work).status == 0
    settings = json.loads((work / "-small/run.json").read_bytes())["settings"]
    assert (settings["epochs"], settings["encoder"]["layers"], settings["optimiser"]["name"]) == (
        1,
        1,
        "adamw",
    )

    later = [*options, "--stage", 4, "--stop-stage", 4]
    assert "was run with another --set" in run("nepali", *later, *changes[:2], cwd=work).err
    assert run("nepali", *later, cwd=work).status == 0
    # With nothing that asks for a Conformer, only the folder says that no model is to be fetched.
    assert run("nepali", *options, "--stop-stage", 2, cwd=work).status == 0


def test_outputs_that_the_user_made_stand_in_for_their_stages(run, work):
    shutil.copytree(work / EXP / "data", work / "mine/data")
    options = ["--exp-dir", "mine", "--config", "short.yaml", "--stage", 3, "--stop-stage", 3]
    assert "--stage 2 first" in run("nepali", *options, cwd=work).err
    shutil.copytree(work / "source", work / "mine/pretrained")
    assert run("nepali", *options, cwd=work).status == 0
    assert network_files(work / "mine/model") == network_files(work / EXP / "model")


def test_outside_text_joins_the_language_model_but_for_test_sentences(run, work):
    trained = {row["text"] for row in read_jsonl(work / CORPUS / "train.jsonl")}
    secret = next(
        row["text"] for row in read_jsonl(work / CORPUS / "test.jsonl") if row["text"] not in trained
    )
    (work / "more.txt").write_text(f"ममम गग\n{secret}।\n", "utf-8")
    options = ["--stage", 4, "--stop-stage", 4, "--lm-text", "more.txt", "--overwrite", "true"]
    assert run("nepali", *OPTIONS, *options, cwd=work).status == 0
    assert {"ममम", secret} & set((work / EXP / "lm/words.arpa").read_text("utf-8").split()) == {"ममम"}


def test_a_lost_pretrained_model_is_not_replaced_by_scratch(run, work):
    shutil.rmtree(work / EXP / "pretrained")
    assert "--stage 2 first" in run("nepali", *OPTIONS[4:], "--stage", 3, cwd=work).err


def test_an_experiment_that_moved_away_from_its_corpus_resumes_from_stage_0(run, work):
    (work / "far").mkdir()
    options = [*OPTIONS, "--exp-dir", shutil.move(work / EXP, work / "far")]
    assert "--stage 0 first" in run("nepali", *options, "--stage", 5, cwd=work).err
    assert "already finished" in run("nepali", *options, "--stop-stage", 3, cwd=work).err


def test_overwriting_trains_again_and_takes_the_old_results_away(run, work):
    (work / "short.yaml").write_text("epochs: 1\nencoder: {layers: 1}\n")
    options = ["--stage", 2, "--stop_stage", 3, "--pretrained", "none", "--overwrite", "true"]
    assert run("nepali", *OPTIONS, *options, cwd=work).status == 0
    assert load_model(work / EXP / "model").config.encoder.layers == 1
    assert not (work / EXP / "RESULTS.md").exists()


def test_a_pretrained_model_keeps_its_tokenizer_unless_another_is_asked_for(run, work):
    source, trained = (Tokenizer.load(work / each / "tokenizer.model") for each in ("source", f"{EXP}/model"))
    assert trained.pieces[: len(source)] == source.pieces
    longest = []
    for name, options in {"scratch": ["--pretrained", "none"], "asked": ["--tokenizer-size", 20]}.items():
        run("nepali", *OPTIONS, "--stop-stage", 1, "--exp-dir", name, *options, cwd=work)
        longest.append(max(map(len, Tokenizer.load(work / name / "tokenizer.model").pieces[1:])))
    assert longest[0] == 1 < longest[1]


def test_an_experiment_keeps_the_tokenizer_and_the_port_that_an_earlier_release_made(run, work):
    options = [*OPTIONS, "--exp-dir", "old", "--stop-stage", 2]
    run("nepali", *options, "--tokenizer-type", "bpe", cwd=work)
    config = work / "old/pretrained/config.json"
    config.write_text(config.read_text().replace('"normalisation": 2', '"normalisation": 1'))
    before = snapshot(work / "old")
    assert run("nepali", *options, cwd=work).status == 0
    assert snapshot(work / "old") == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--stag", 3], "no option --stag"),
        (["--PATH", "x"], "no option --PATH"),
        (["--stage"], "needs a value"),
        (["--corpus", "--stage", 1], "needs a value"),
        (["--stage", "x[$(touch ran)]"], "a number"),
        (["--stage", 3, "--stop-stage", 1], "comes before"),
        (["--demo", "yes"], "--demo true or --demo false"),
        (["--head", "both"], "ctc, rnnt or hybrid"),
        (["--experiments", "zero-shot,frozn"], "no experiment 'frozn'"),
        (["--experiments", "frozen", "--unlabelled", "."], "for the semi-supervised"),
        (["--unlabelled", "gone"], "gone does not exist"),
        (["--max-hours", "1;system(1)"], "--max-hours takes a number"),
        (["--set", "epochs"], "--set KEY=VALUE"),
        (["--experiments", "frozen", "--pretrained", "none"], "Give --pretrained"),
        (["corpus"], "not an option"),
        (["--stage", 3], "--stage 0 first"),
        ([], "Cannot fetch ilprl-docse/Nwacha_Muna_A_Newari_ASR_Dataset"),
    ],
)
def test_a_mistake_says_what_to_do_and_writes_nothing(run, tmp_path, options, message):
    done = run("newari", *options, cwd=tmp_path)
    assert done.status == 1
    assert message in done.err
    assert not list(tmp_path.iterdir())


def test_help_lists_stages_and_options(run, tmp_path):
    done = run("nepali", "--help", cwd=tmp_path)
    parts = ["3: fine-tune", "frozen-top +Top layers only", "--stop-stage"]
    parts.append(r"--pretrained[^\n]*default: facebook/w2v-bert-2.0")
    assert re.search(".*".join(parts), done.out, re.DOTALL)


def test_slurm_is_asked_for_a_gpu_for_each_process_and_is_given_the_heavy_commands(run, work):
    put_in_bin(work, "srun", 'echo "$*" >> srun.log')
    options = ["--stage", 3, "--stop-stage", 4, "--cmd", "slurm", "--nproc", 2]
    assert run("nepali", *OPTIONS, *options, cwd=work).status == 0
    asked = re.findall(r"--gpus-per-node=(\d).* newaconf (\w+)", (work / "srun.log").read_text())
    assert asked == [("2", "train"), ("1", "tune")]
    assert "--nproc 2" in (work / "srun.log").read_text()


@pytest.mark.slow
def test_fine_tuning_on_real_nepali_beats_the_checkpoint(run, shared, tmp_path):
    checkpoint = shared / "checkpoints/nepconformer/small.ckpt"
    done = run(
        "nepali", "--corpus", shared / "data/slr43", "--pretrained", checkpoint, cwd=tmp_path, quick=False
    )
    assert done.final_cer() < score(tmp_path / "exp/nepali/decode/model/ctc/test.jsonl").cer < 32.66


@pytest.mark.slow
def test_both_heads_of_an_indicconformer_end_better_than_they_began(run, shared, tmp_path):
    (tmp_path / "short.yaml").write_text("epochs: 10\n")
    options = ["--pretrained", shared / "checkpoints/indicconformer/small.nemo", "--head", "hybrid"]
    options += ["--corpus", shared / "data/slr43", "--config", "short.yaml"]
    run("nepali", *options, cwd=tmp_path, quick=False).final_cer()
    for head in ("ctc", "rnnt"):
        decoded = tmp_path / "exp/nepali/decode"
        before, after, fused = (
            score(decoded / name / head / "test.jsonl") for name in ("pretrained", "model", "fused")
        )
        assert fused.cer < after.cer < before.cer
        assert fused.wer < after.wer
