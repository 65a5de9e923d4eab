import json
import shutil
from pathlib import Path

import jiwer
import pytest
from huggingface_hub import ModelCard

import newaconf
from newaconf.audio import Clip
from newaconf.data import record_clips
from newaconf.experiments.benchmark import run_benchmark
from newaconf.experiments.bundle import bundle_decoded
from newaconf.experiments.stages import Stage
from newaconf.inference import Recognizer, search
from newaconf.model import TransducerConfig
from newaconf.train import fit_danda, write_pseudo_labels
from tests.helpers import network_files, read_jsonl, snapshot, tiny_model, tone_corpus, write_jsonl

pytestmark = pytest.mark.usefixtures("bundled")

README, LM = Path("model/README.md"), Path("model/language_model.arpa")


def text(model, **options):
    return newaconf.load(model).transcribe("test.wav", **options).text


def searched(lm, **options):
    asr = newaconf.load("plain")
    return asr.transcribe("test.wav", search=asr.beam_search(lm, **options)).text


def stated(folder="model"):
    results = ModelCard.load(Path(folder, "README.md")).data.eval_results or ()
    return {(each.dataset_split, each.metric_name): each.metric_value for each in results}


def edit(path, old, new):
    path.write_text(path.read_text("utf-8").replace(old, new), "utf-8")


def test_a_moved_folder_uses_its_tuned_language_model_unless_told_otherwise(cli):
    greedy, fused, other = text("plain"), searched("words.arpa"), searched("other.arpa")
    assert len({greedy, fused, other}) == 3
    for path in Path().glob("words.arpa*"):
        path.unlink()
    shutil.move("model", "moved")
    for lm, flags, expected in [
        (None, [], fused),
        (False, ["--no-lm"], greedy),
        ("other.arpa", ["--lm", "other.arpa"], other),
        ("moved/language_model.arpa", ["--lm", "moved/language_model.arpa"], fused),
    ]:
        assert text("moved", lm=lm) == expected
        assert cli("transcribe", "moved", "test.wav", *flags).out.strip().endswith(expected)
    assert cli("transcribe", "moved", "test.wav", "--no-lm", "--lm", "other.arpa").status == 2


def test_options_of_the_search_go_with_the_folders_language_model(cli):
    asr = newaconf.load("model")
    assert asr.transcribe("test.wav", n_best=2).n_best[0].lm < 0
    assert (asr.beam_search(beam=7).settings.lm_weight, asr.beam_search(False).settings.lm_weight) == (2, 0)
    assert text("model", words=["मगम"]) == searched("words.arpa", words=["मगम"])
    assert text("model", words=["मगम"], lm=False) == searched(None, words=["मगम"])
    assert "weight 1, bonus 9" in cli("transcribe", "model", "test.wav", "--lm-weight", 1).err


def test_a_language_model_is_opened_once_and_again_when_it_changes(monkeypatch):
    opened, load = [], search.load_language_model
    monkeypatch.setattr(search, "load_language_model", lambda path, *rest: opened.append(path) or load(path))
    asr = newaconf.load("model")
    texts = [asr.transcribe("test.wav", lm=lm).text for lm in (None, "other.arpa") * 2]
    assert len(opened) == 2
    shutil.copy("words.arpa.tuned.json", "other.arpa.tuned.json")
    shutil.copy("words.arpa", "other.arpa")
    assert asr.transcribe("test.wav", lm="other.arpa").text == texts[0] != texts[1]


def test_the_ledger_knows_which_language_model_wrote_a_file(cli):
    def run(*options):
        return cli("transcribe", "model", "test.jsonl", "-o", "hyp.jsonl", *options).status

    assert [run(), run(), run("--lm", "words.arpa"), run("--no-lm")] == [0, 0, 0, 1]
    assert "--overwrite" in cli("bundle", "model", "--lm", "other.arpa").err
    assert "not tuned" in cli("bundle", "model", "--lm", "other.arpa", "--overwrite").err
    assert run() == 1
    assert all("greedy" in name for _, name in stated())


def test_a_folder_of_drafts_is_kept_with_a_warning_once_the_model_or_its_search_differs(cli):
    def warns(*options, model="model"):
        outcome = cli("transcribe", model, "test.wav", "-o", "drafts/", *options)
        assert outcome.status == 0
        return "They are kept" in outcome.err

    assert [warns(), warns(), warns("--no-lm"), warns("--beam", 3)] == [False, False, True, True]
    assert [warns("--lm", "other.arpa"), warns("--lm", "words.arpa")] == [True, False]
    assert [warns(model="plain"), warns(model=shutil.copytree("model", "copy"))] == [True, False]
    newaconf.bundle("model", lm="other.arpa", overwrite=True)
    assert [warns(), warns("--lm", "words.arpa", "--overwrite"), warns("--lm", "words.arpa")] == [
        True,
        False,
        False,
    ]
    Path("words.arpa.tuned.json").unlink()
    assert [warns("--lm", "words.arpa"), warns("--no-lm", "--overwrite")] == [True, False]
    tiny_model(seed=1).save("model", overwrite=True)
    assert warns("--no-lm")


def test_a_folder_of_drafts_is_checked_without_loading_the_model_unless_that_is_loaded(monkeypatch, caplog):
    newaconf.transcribe("model", "test.wav", "drafts/")
    with monkeypatch.context() as patch:
        patch.delattr("newaconf.inference.transcriber.as_recognizer")
        newaconf.transcribe("model", "test.wav", "drafts/")
    newaconf.transcribe(asr := newaconf.load("model"), "test.wav", "drafts/")
    assert "They are kept" not in caplog.text
    asr.model.ctc_head.bias.data[2] += 1
    newaconf.transcribe(asr, "test.wav", "drafts/")
    assert "They are kept" in caplog.text


@pytest.mark.parametrize("lm", ["absent.arpa", "", "model", 3])
def test_what_is_no_language_model_is_a_users_error(lm):
    with pytest.raises(newaconf.UserError, match=r"No such file|must be a path"):
        text("model", lm=lm)


def test_the_language_model_is_deleted_when_that_is_asked_for(cli):
    assert cli("bundle", "model", "--no-lm", "--overwrite").status == 0
    assert (text("model"), LM.exists()) == (text("plain"), False)
    assert all("greedy" in name for _, name in stated())


def test_a_copy_with_a_danda_head_keeps_the_search_but_not_the_scores():
    for name, seed in {"train": 0, "dev": 1}.items():
        first, second = read_jsonl(path := tone_corpus(Path("tones"), 2, seed, name))
        write_jsonl(path, [first, second | {"text": "क।"}])
    fit_danda("model", "tones/train.jsonl", "tones/dev.jsonl", "danda")
    assert (text("danda").removesuffix("।"), stated("danda")) == (text("model"), {})


def test_what_is_said_to_be_greedy_stays_greedy():
    write_pseudo_labels("model", "test.jsonl", "labels.jsonl", min_words=1, min_confidence=0)
    run_benchmark("test.jsonl", ["model"], "board")
    (label,), (row,) = read_jsonl(Path("labels.jsonl")), read_jsonl(next(Path("board").rglob("*.run1.jsonl")))
    assert label["text"] == row["hypothesis"] == text("plain")


def test_a_file_that_only_lies_in_an_earlier_releases_folder_is_not_used_or_replaced():
    greedy = text("plain")
    Path("plain/newaconf.json").unlink()
    Path("plain/README.md").write_text("Mine")
    shutil.copy("other.arpa", "plain/language_model.arpa")
    before = snapshot(Path("plain"))
    assert text("plain") == greedy
    with pytest.raises(newaconf.UserError, match="Move it away"):
        newaconf.bundle("plain", lm="words.arpa", overwrite=True)
    assert snapshot(Path("plain")) == before
    tiny_model(seed=1).save("plain", overwrite=True)
    assert Path("plain/README.md").read_text() == "Mine"
    assert Path("plain/language_model.arpa").is_file()


def test_a_language_model_that_is_changed_or_lost_is_never_passed_over_in_silence(cli):
    shutil.copy("other.arpa", LM)
    assert "not the language model that was bundled" in cli("transcribe", "model", "test.wav").err
    assert text("model", lm=False) == text("plain")
    LM.unlink()
    outcome = cli("transcribe", "model", "test.wav")
    assert (outcome.out, "lost its" in outcome.err) == (cli("transcribe", "plain", "test.wav").out, True)


@pytest.mark.parametrize(
    "change",
    [
        lambda card: card["lm"].update(file="../words.arpa"),
        lambda card: card["lm"].update(head="rnnt"),
        lambda card: card["lm"]["settings"]["ctc"].update(beam=10**9),
        lambda card: card.update(based_on={"/home/sunita/model": None}),
        lambda card: card.update(scores=[{}]),
    ],
)
def test_a_damaged_card_gets_one_message(cli, change):
    path = Path("model/newaconf.json")
    change(card := json.loads(path.read_bytes()))
    path.write_text(json.dumps(card))
    outcome = cli("transcribe", "model", "test.wav")
    assert (outcome.status, outcome.err.count("\n"), "newaconf.json" in outcome.err) == (1, 1, True)


def test_a_saved_copy_stands_alone_and_saving_again_changes_nothing(cli):
    README.write_text(README.read_text("utf-8") + "Ask the guthi first.\n", "utf-8")
    before, asr = snapshot(Path("model")), newaconf.load("model")
    assert snapshot(asr.save("copy")) == snapshot(asr.save("copy")) == before
    assert snapshot(asr.save("model", overwrite=True)) == before
    assert (cli("convert", "plain", "model").status, snapshot(Path("model"))) == (0, before)


def test_changed_weights_take_neither_settings_nor_scores_with_them():
    asr = newaconf.load("model")
    asr.model.ctc_head.bias.data[2] += 1
    assert (newaconf.load(asr.save("changed")).model.card.lm, stated("changed")) == (None, {})
    shutil.copy("changed/model.safetensors", "model")
    assert text("model") == text("changed")


@pytest.mark.parametrize("learning_rate", [1e-2, 1e3])
def test_training_from_it_or_over_it_starts_a_new_card(learning_rate):
    train, dev = tone_corpus(Path("tones"), 4), tone_corpus(Path("tones"), 2, 1, "dev")
    shutil.copytree("model", "exp/model")
    Path("exp/model/README.md").write_text(README.read_text("utf-8") + "My notes\n", "utf-8")
    changes = ["epochs=1", f"optimiser.learning_rate={learning_rate}"]
    result = newaconf.finetune(train, dev, "exp", init="model", changes=changes, overwrite=True)
    card = ModelCard.load(result.model / "README.md")
    assert (card.data.language, card.text.endswith("My notes\n")) == (None, True)
    assert set(stated(result.model)) == {("dev", "CER (ctc, greedy)"), ("dev", "WER (ctc, greedy)")}
    assert stated(result.model)["dev", "CER (ctc, greedy)"] == round(result.dev_cer, 2)
    assert not list(result.model.glob("*.arpa"))


def test_an_edited_card_is_kept_and_windows_line_ends_are_no_edit(cli):
    README.write_bytes(b"\xef\xbb\xbf" + README.read_bytes().replace(b"\n", b"\r\n"))
    assert cli("bundle", "model", "--license", "cc-by-nc-4.0").status == 0
    assert ModelCard.load(README).data.license == "cc-by-nc-4.0"
    edit(README, "## Scores", "## Our scores")
    before = README.read_bytes()
    assert "out of date" in cli("convert", "plain", "model", "--overwrite").err
    assert (README.read_bytes(), LM.exists()) == (before, False)


def test_the_card_has_the_hubs_metadata_and_nothing_private(cli):
    cli("bundle", "model", "--base-model", "facebook/w2v-bert-2.0", "--base-license", "mit")
    data = ModelCard.load(README).data
    assert (data.pipeline_tag, data.language, data.license) == ("automatic-speech-recognition", ["new"], None)
    assert (data.base_model, data["base_model_license"]) == ("facebook/w2v-bert-2.0", "mit")
    for method, hypothesis in {"greedy": text("plain"), "with the language model": text("model")}.items():
        assert stated()["test", f"CER (ctc, {method})"] == round(100 * jiwer.cer("कख गम मखक", hypothesis), 2)
    content = README.read_text("utf-8") + Path("model/newaconf.json").read_text("utf-8")
    assert f"newaconf {newaconf.__version__}" in content
    assert content.isascii()
    assert not any(private in content for private in ("Sunita", "words.arpa", str(Path.cwd().parent)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--language", "Newari"], "ISO 639"),
        (["--license", "Ask Sunita"], "name for a licence"),
        (["--base-model", "model/config.json"], "is a path here"),
        (["--base-license", "mit"], "--base-model"),
        (["--lm", "test.jsonl", "--overwrite"], "test.jsonl"),
        (["--lm", "absent.arpa"], "absent.arpa"),
        (["--test", "test.jsonl", "--no-lm"], "--overwrite"),
    ],
)
def test_a_mistake_changes_nothing(cli, options, message):
    before = snapshot(Path("model"))
    outcome = cli("bundle", "model", *options)
    assert (outcome.status, message in outcome.err, snapshot(Path("model"))) == (1, True, before)


def test_clips_that_the_model_was_trained_on_get_no_score(cli):
    model = tiny_model()
    model.trained_on = record_clips([Clip(Path("dev.wav"))])
    model.save("trained")
    assert "trained on all" in cli("bundle", "trained", "--dev", "dev.jsonl").err
    write_jsonl(Path("both.jsonl"), read_jsonl(Path("dev.jsonl")) + read_jsonl(Path("test.jsonl")))
    assert [each.clips for each in newaconf.bundle("trained", test="both.jsonl").scores] == [1]


@pytest.mark.parametrize(("fused", "head"), [({"ctc": "कखग", "rnnt": "कखगम"}, "rnnt"), ({"ctc": "क"}, None)])
def test_a_recipe_bundles_what_is_best_on_dev_and_its_stages_stay_up_to_date(fused, head):
    Recognizer(tiny_model(transducer=TransducerConfig())).save("exp/model")
    for system, by_head in {"greedy": {"ctc": "कख", "rnnt": "क"}, "fused": fused}.items():
        for name, hypothesis in by_head.items():
            Path(system, name).mkdir(parents=True)
            row = {"text": "कखगम", "pred_text": hypothesis}
            write_jsonl(Path(system, name, "dev.jsonl"), [row])
            write_jsonl(Path(system, name, "test.jsonl"), [row | {"trained_on": True}])
    exp, before = Path("exp"), network_files(Path("exp/model"))
    Stage(exp, "0", path_options={"corpus": "openslr43"}).finish()
    (stage := Stage(exp, "4", ["model"])).finish()
    bundle_decoded(exp, exp / "model", Path("greedy"), Path("fused"), Path("words.arpa"), overwrite=False)
    card = newaconf.load("exp/model").model.card
    assert (card.lm and card.lm.head, card.languages) == (head, ["ne"])
    assert {split for split, _ in stated("exp/model")} == {"dev"}
    assert network_files(exp / "model") == before
    for name in ("README.md.bak", "language_model.arpa.tuned.json"):
        (exp / "model" / name).write_text("{}")
    assert stage.is_up_to_date()
