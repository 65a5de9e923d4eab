import gzip
import io
import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import sentencepiece
from huggingface_hub import ModelCard

import newaconf
from newaconf.text import Tokenizer
from tests.helpers import snapshot, tiny_model, tone_corpus
from tests.hub_ctcs import tiny_ctc
from tests.hubs import local_hub
from tests.w2v_berts import tiny_w2v_bert
from tests.whispers import tiny_whisper

OWN = {"README.md", "config.json", "model.safetensors", "newaconf.json", "tokenizer.model"}
README = Path("model/README.md")


@pytest.fixture
def hub(bundled, monkeypatch):
    with local_hub(monkeypatch, Path("cache").resolve()) as hub:
        hub.exists = False
        yield hub


def text(model, **options):
    return newaconf.load(model).transcribe("test.wav", **options).text


def card_on(hub):
    return ModelCard(hub.files["README.md"].decode())


def leaks(hub, *secrets):
    contents = {
        name: gzip.decompress(each) if name.endswith(".gz") else each for name, each in hub.files.items()
    }
    return [
        name
        for name in contents
        if any(each.encode() in contents[name] + hub.files[name] for each in secrets)
    ]


def test_by_default_only_the_models_own_files_go_to_a_private_repository(cli, hub):
    for name in ("test.wav", "dev.jsonl", "words.arpa"):
        shutil.copy(name, "model")
    Path("model/vocab.json").write_text("{}")
    before, dry = snapshot(Path("model")), cli("push", "model", "owner/name", "--dry-run")
    assert (dry.status, hub.received, hub.exists) == (0, [], False)

    done = cli("push", "model", "owner/name")
    assert (done.out, hub.private, set(hub.files)) == (f"{hub.url}/owner/name\n", True, OWN)
    listed = {name: int(size.replace(",", "")) for size, name in map(str.split, dry.out.splitlines()[1:])}
    assert listed == {name: len(content) for name, content in hub.files.items()}
    assert dry.out in done.err
    assert leaks(hub, "Sunita", "मखक", "arpa") == []
    assert [each.metric_name for each in card_on(hub).data.eval_results[:2]] == [
        "CER (ctc, greedy)",
        "WER (ctc, greedy)",
    ]
    assert "newaconf transcribe owner/name" in card_on(hub).text
    assert text("owner/name") == text("plain") != text("model")
    assert (cli("push", "model", "owner/name").status, snapshot(Path("model"))) == (0, before)


def test_the_language_model_goes_when_asked_and_a_later_push_takes_it_away(cli, hub):
    newaconf.push(newaconf.load("model"), "owner/name", with_lm=True)
    assert text("owner/name") == text("model")
    assert text("owner/name", lm=False) == text("plain")
    hub.files |= {"notes.txt": b"theirs", "old.nemo": b"", "vocab.json": b"{}"}
    before = dict(hub.files)
    assert ("--overwrite" in cli("push", "model", "owner/name").err, hub.files) == (True, before)
    assert "history" in cli("push", "model", "owner/name", "--overwrite").err
    assert set(hub.files) == {*OWN, "notes.txt", "old.nemo"}
    assert text("owner/name") == text("plain")
    assert "no language model" in cli("push", "plain", "owner/name", "--with-lm").err


@pytest.mark.parametrize(
    ("exists", "private", "options", "status", "ends_private"),
    [
        (True, False, ["--overwrite"], 1, False),
        (True, False, ["--public"], 0, False),
        (True, True, ["--public"], 0, True),
        (False, None, ["--public"], 0, False),
    ],
)
def test_nothing_becomes_public_unless_told(cli, hub, exists, private, options, status, ends_private):
    hub.exists, hub.private = exists, private
    assert cli("push", "model", "owner/name", *options).status == status
    assert (hub.private, bool(hub.received)) == (ends_private, status == 0)


def test_notes_and_edits_are_sent_but_no_other_readme_and_no_stale_one(cli, hub):
    def sent(readme):
        README.write_text(readme, "utf-8")
        outcome = cli("push", "model", "owner/name", "--overwrite")
        return outcome.err if outcome.status else hub.files["README.md"].decode()

    written = README.read_text("utf-8")
    assert "Sunita" not in sent("Recorded at Sunita's house")
    assert sent(written + "Ask first.\n").endswith("Ask first.\n")
    README.write_text(written + "Ask first.\n", "utf-16")
    assert "Save it as UTF-8" in cli("push", "model", "owner/name", "--overwrite").err
    edited = written.replace("language:", "tags: [newari]\nlanguage:")
    assert sent(edited) == edited
    tiny_model(seed=1).save("model", overwrite=True)
    assert "out of date" in sent(edited)


def test_words_among_the_pieces_are_named_before_anything_is_sent(cli, hub):
    tiny_model(["<unk>", "<blank>", "▁", "क", "▁कख", "▁सुनिता"]).save("pieces")
    assert "from its text: सुनिता." in cli("push", "pieces", "owner/name", "--dry-run").err


def test_what_other_tools_recorded_in_the_files_stays_behind(hub):
    home = Path.cwd()
    Path("text.txt").write_text("कख गम मखक\nगम मखक कख\n" * 9, "utf-8")
    options = {"model_type": "char", "self_test_sample_size": 2, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(input=home / "text.txt", model_prefix=home / "spm", **options)
    model = tiny_model((tokenizer := Tokenizer.load("spm.model")).pieces)
    model.tokenizer = tokenizer
    model.save("ported")
    safetensors.torch.save_file(model.state_dict(), "ported/model.safetensors", {"from": str(home)})
    with gzip.GzipFile("Sunita.arpa", "wb", fileobj=(packed := io.BytesIO())) as stream:
        stream.write(f"# Input file: {home}/text.txt\n".encode() + Path("other.arpa").read_bytes())
    Path("other.arpa.gz").write_bytes(packed.getvalue())
    newaconf.bundle("ported", lm="other.arpa.gz")
    assert all(each.encode() in tokenizer.serialised for each in ("Sunita", "मखक"))

    newaconf.push("ported", "owner/name", with_lm=True)
    assert leaks(hub, "Sunita", "मखक") == []
    assert gzip.decompress(hub.files["language_model.arpa.gz"]) == Path("other.arpa").read_bytes()
    assert Tokenizer(hub.files["tokenizer.model"]).encode("गम कख") == tokenizer.encode("गम कख")
    assert text("owner/name") == text("ported")


@pytest.mark.parametrize("write", [tiny_whisper, tiny_ctc])
def test_a_transformers_model_arrives_whole_and_without_its_paths(hub, write):
    write(folder := Path("theirs").resolve())
    for path in folder.glob("*config.json"):
        paths = {"_name_or_path": "Sunita/run", "name_or_path": str(folder), "corpus": str(folder)}
        path.write_text(json.dumps(json.loads(path.read_bytes()) | paths))
    scores = newaconf.bundle(folder, test="test.jsonl").scores
    newaconf.push(folder, "owner/name")
    assert leaks(hub, "Sunita", "/tmp") == []
    assert text("owner/name") == text(folder)
    assert newaconf.load(newaconf.load("owner/name").save("copy")).model.card.scores == scores


def test_a_base_model_is_named_only_by_its_hub_id_and_its_licence_is_not_passed_on(cli, hub):
    tiny_w2v_bert(Path("base"))
    hub.exists, hub.files = True, {str(name): content for name, content in snapshot(Path("base")).items()}
    hub.files["README.md"] = b"---\nlanguage: ne\nlicense: cc-by-4.0\n---\n# Base\n"
    assert cli("convert", "owner/name", "converted").status == 0
    train, dev = tone_corpus(Path("tones"), 4), tone_corpus(Path("tones"), 2, 1, "dev")
    for init, base in {
        "converted": ("owner/name", "cc-by-4.0"),
        Path("base").resolve(): (None, None),
    }.items():
        model = newaconf.finetune(train, dev, "exp", init=init, changes=["epochs=1"]).model
        data = ModelCard.load(model / "README.md").data
        assert (data.base_model, data.get("base_model_license"), data.language, data.license) == (
            *base,
            None,
            None,
        )
        assert not any(b"Sunita" in content or b"tones" in content for content in snapshot(model).values())
        shutil.rmtree("exp")


@pytest.mark.parametrize(("repo", "message"), [("owner/name", "hf auth login"), ("a/b/c", "owner/name")])
def test_a_refusal_is_one_message(cli, hub, repo, message):
    hub.refusal = 403, {}
    outcome = cli("push", "plain", repo)
    assert (outcome.status, message in outcome.err.splitlines()[-1], hub.files) == (1, True, {})
