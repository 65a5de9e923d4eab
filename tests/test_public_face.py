"""The Python that the docs show, run as it stands there."""

import shutil
import subprocess
import sys
from pkgutil import resolve_name

import pytest
import torch

import newaconf
from newaconf.audio import Clip
from newaconf.data import build_tokenizer
from newaconf.experiments.benchmark import run_benchmark
from newaconf.experiments.results import write_results
from newaconf.formats import WRITERS, Writer
from newaconf.inference import Recognizer
from newaconf.model import FAMILIES, save_model
from newaconf.text import Tokenizer
from newaconf.train import write_pseudo_labels
from tests.helpers import ROOT, TONES, python_blocks, tiny_model, tone_corpus, write_jsonl

# Released docs showed these, so they stay where they are.
DOCUMENTED = [
    "audio.read:Clip",
    "data.manifest:read_manifest",
    "data.prepare:prepare",
    "experiments.align:align",
    "formats.subtitles:to_srt",
    "lm.arpa_writer:write_arpa",
    "lm.estimate:estimate",
    "model.folder:save_model",
    "scoring.rates:score",
    "train.config:load_config",
    "train.run:train",
]


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, (name, count) in enumerate({"train": 24, "dev": 4, "test": 4}.items()):
        tone_corpus(tmp_path / "my-corpus", count, seed, name)
    shutil.copy("my-corpus/test0.wav", "clip.wav")


@pytest.mark.parametrize("name", DOCUMENTED)
def test_a_documented_name_is_defined_where_the_docs_showed_it(name):
    assert resolve_name(f"newaconf.{name}").__module__ == f"newaconf.{name.partition(':')[0]}"


def test_importing_the_library_and_asking_for_help_load_no_torch():
    code = "import sys, newaconf.cli; newaconf.prepare, newaconf.score; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


@pytest.mark.usefixtures("corpus")
def test_the_page_on_python_runs(cli, tmp_path):
    save_model(tiny_model(), "pretrained")
    names = {}
    for block in python_blocks("docs/python.md"):
        exec(block, names)
    assert (tmp_path / "exp/report.html").is_file()
    pieces = names["model"].tokenizer.encode("ककख")
    for log_probs in names["log_probs"].detach(), torch.zeros(len(pieces) + 2, names["model"].blank + 1):
        lengths, blank = ([len(log_probs)], [len(pieces)]), names["model"].blank
        expected = torch.nn.functional.ctc_loss(
            log_probs[:, None], torch.tensor([pieces]), *lengths, blank, "sum"
        )
        torch.testing.assert_close(names["plain_ctc"](log_probs, pieces, blank), expected)
    assert all(each.grad.isfinite().all() for each in names["model"].encoder.parameters())
    assert newaconf.score("exp/test-hyp.jsonl").utterances == len(names["test"]) == 4
    cli("transcribe", "exp/model", "data/test.jsonl", "--lm", "exp/words.arpa", "-o", "exp/by-command.jsonl")
    assert (tmp_path / "exp/by-command.jsonl").read_bytes() == (tmp_path / "exp/test-hyp.jsonl").read_bytes()


@pytest.mark.usefixtures("corpus")
def test_the_family_and_the_format_of_the_page_on_architecture_work(cli, tmp_path, monkeypatch, request):
    names = {"__name__": __name__}
    for block in python_blocks("docs/architecture.md"):
        exec(block, names)
    FAMILIES.append(names["ToyModel"])
    request.addfinalizer(FAMILIES.pop)
    assert cli("transcribe", "toy", "clip.wav", "--format", "audacity").status == 2
    monkeypatch.setitem(WRITERS, "audacity", Writer(".labels", names["to_labels"]))

    names["ToyModel"](names["ToyConfig"](), Tokenizer.from_pieces(["<unk>", "▁", *TONES])).save("toy")
    changes = ["epochs=5", "optimiser.learning_rate=0.03", "batch_seconds=2"]
    trained = newaconf.finetune(
        "my-corpus/train.jsonl", "my-corpus/dev.jsonl", "exp", init="toy", changes=changes
    )
    assert trained.best_epoch > 0
    (segment,) = newaconf.load(trained.model).transcribe("clip.wav").segments
    assert cli("transcribe", trained.model, "clip.wav", "-o", "a.labels").status == 0
    assert cli("transcribe", trained.model, "clip.wav", "--format", "audacity", "-o", "drafts").status == 0
    for name in ("a.labels", "drafts/clip.labels"):
        assert (tmp_path / name).read_text("utf-8") == f"{segment.start}\t{segment.end}\t{segment.text}\n"


@pytest.mark.usefixtures("corpus")
def test_one_string_is_one_path_and_not_its_letters():
    asr = Recognizer(tiny_model(), "cpu")
    report = write_pseudo_labels(asr, "my-corpus/dev.jsonl", "labels.jsonl", exclude="my-corpus/dev.jsonl")
    assert report.input.clips == report.dropped["excluded"].clips == 4
    save_model(asr.model, "model")
    assert [system.name for system in run_benchmark("my-corpus/dev.jsonl", ["model"], "board").ranked] == [
        "model"
    ]


@pytest.mark.usefixtures("corpus")
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Clip("clip.wav", duration=-1), "cannot be negative"),
        (lambda: build_tokenizer("my-corpus/dev.jsonl", "a.model", kind="chars"), "bpe, unigram or char"),
        (lambda: newaconf.finetune("a.jsonl", "b.jsonl", "exp", log_to="tb"), "tensorboard or wandb"),
    ],
)
def test_a_wrong_value_says_which_are_right(call, message):
    with pytest.raises(newaconf.UserError, match=message):
        call()


@pytest.mark.parametrize(
    ("marked", "last"), [(1, "Test CER 0.00, WER 0.00"), (2, "**There is no test score**")]
)
def test_results_never_give_trained_clips_as_the_test_score(tmp_path, marked, last):
    rows = [{"text": "क", "pred_text": text} for text in "खक"]
    (tmp_path / "decode/model/ctc").mkdir(parents=True)
    for split in ("train", "dev", "test"):
        tone_corpus(tmp_path / "data", 2, name=split)
    write_jsonl(tmp_path / "decode/model/ctc/dev.jsonl", rows)
    rows[:marked] = [row | {"trained_on": True} for row in rows[:marked]]
    write_jsonl(tmp_path / "decode/model/ctc/test.jsonl", rows)
    text = write_results(tmp_path)
    assert text.splitlines()[-1].startswith(last)
    assert "had been trained on" in text
    assert "| test | 50.00" not in text
