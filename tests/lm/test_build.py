import gzip
import re
import shutil
import subprocess
import sys

import kenlm
import pytest

import newaconf
from newaconf.lm import HeldOutText, read_arpa
from newaconf.lm.estimate import estimate
from newaconf.model import save_model
from newaconf.text import split_sentences
from tests.helpers import ROOT, tiny_model, write_jsonl
from tests.lm.models import FOUR_SENTENCES, assert_same_model


@pytest.fixture
def out(tmp_path):
    return tmp_path / "lm.arpa"


def manifest(path, *texts):
    rows = [{"audio_filepath": f"{path.stem}{n}.wav", "text": text} for n, text in enumerate(texts)]
    return write_jsonl(path, rows)


def text_file(path, *lines):
    path.write_text("\n".join(lines), "utf-8")
    return path


def assert_learnt_from(out, *sentences):
    assert_same_model(read_arpa(out), estimate(map(str.split, sentences), 5), 0)


@pytest.mark.parametrize(("name", "options"), [("order3", "--order 3"), ("order5-pruned", "--prune 0,0,1")])
def test_equals_lmplz(cli, shared, out, name, options):
    folder = shared / "data/ngram"
    assert cli("lm", folder / "corpus.txt", "-o", out, *options.split()).status == 0
    # lmplz does not normalise, and two words of the corpus have a vowel that was typed in two parts.
    expected = (folder / f"{name}.arpa").read_text("utf-8").replace("अो", "ओ")
    unified = text_file(out.with_name("lmplz.arpa"), expected.replace("\u093e\u0947", "\u094b"))
    assert_same_model(read_arpa(out), read_arpa(unified), 1e-6)


def test_outside_text_is_cleaned_and_transcripts_stay(cli, tmp_path, out):
    train = manifest(tmp_path / "train.jsonl", "क ख।", "ग २। घ", "?")
    outside = text_file(tmp_path / "web.txt", "च छ। क ख। ज १२ झ।", "ट (Tea)", "ठ + ड", "---", "त थ", "द, ध")
    dev, test = manifest(tmp_path / "dev.jsonl", "क ख", "प"), manifest(tmp_path / "test.jsonl", "त थ।")
    result = cli("lm", train, outside, "-o", out, "--dev", dev, "--exclude", test)

    assert_learnt_from(out, "क ख", "ग २ घ", "च छ", "द ध")
    assert (
        "kept 2 of 8 sentences; dropped 2 with a match in dev or test, 1 with digits, "
        "1 with another script, 1 with symbols, 1 with no words."
    ) in result.err
    assert "kept 2 of 3 sentences" in result.err
    assert "Keeping 1 digits" in result.err
    assert f"50.0% of the sentences of {dev}" in result.err
    oracle = kenlm.Model(str(out))
    assert f"Perplexity: {10 ** -((oracle.score('क ख') + oracle.score('प')) / 5):.1f} " in result.out
    assert "Out of vocabulary: 33.33% (1 of 3 words)" in result.out


def test_outside_text_loses_its_matches_as_json_lines_and_when_wrapped(cli, tmp_path, out, monkeypatch):
    monkeypatch.setattr("newaconf.lm.corpus._BLOCK", 2)
    web = write_jsonl(
        tmp_path / "web.jsonl", [{"text": text} for text in ("क ख", "त थ", "द ध", "ग २", "त थ द ध।")]
    )
    cli("lm", web, "-o", out, "--exclude", manifest(tmp_path / "test.jsonl", "त थ द ध"))
    assert_learnt_from(out, "क ख")


TRANSCRIPTS = ["क ख।", "ग घ। च छ?", "प फ ब भ म", "जित: ल", "Good day", "..."]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("क,  ख\u200c", [True]),
        ("य र। क ख। ल व।", [False, True, False]),
        ("च छ। य", [True, False]),
        ("ग घ च छ", [True]),
        ("क। ख। य", [True, True, False]),
        ("य क ख र", [False]),
        ("क ख र", [False]),
        ("य “प फ ब भ म” र। ल", [True, False]),
        ("य। र प फ। ब भ म", [False, True, True]),
        ("प फ ब भ", [False]),
        ("जितः ल", [True]),
        ("good DAY!", [True]),
        ("...", [False]),
    ],
)
def test_which_sentences_match_held_out_text(line, expected):
    assert HeldOutText(TRANSCRIPTS).matches(split_sentences(line)) == expected


def test_raw_web_text_leaves_only_devanagari(cli, shared, tmp_path, out):
    lines = gzip.decompress((shared / "data/text/newari-raw.txt.gz").read_bytes()).decode().split("\n")
    assert cli("lm", text_file(tmp_path / "web.txt", *lines[::5]), "-o", out, "--order", 2).status == 0
    words = read_arpa(out).vocabulary[3:]
    assert len(words) > 10_000
    assert [word for word in words if not re.fullmatch("[\u0900-\u0963\u0971-\u097f]+", word)] == []


def test_a_piece_model_counts_the_tokenizers_pieces(cli, tmp_path, out):
    save_model(tiny_model(("<unk>", "▁", "▁क", "क", "ख")), tmp_path / "model")
    source, dev = text_file(tmp_path / "web.txt", "कख खक"), manifest(tmp_path / "dev.jsonl", "कम")
    result = cli("lm", source, "-o", out, "--model", tmp_path / "model", "--units", "pieces", "--dev", dev)
    assert_learnt_from(out, "▁क ख ▁ ख क")
    assert "(1 of 2 pieces)" in result.out


def test_a_model_of_another_script_keeps_what_it_can_write(cli, tmp_path, out):
    save_model(tiny_model(("<unk>", "▁", *"abc")), tmp_path / "model")
    source = text_file(tmp_path / "web.txt", "A cab.", "a dab", "क")
    result = cli("lm", source, "-o", out, "--model", tmp_path / "model")
    assert_learnt_from(out, "a cab")
    assert "2 with characters that the model cannot write" in result.err


def test_held_out_clips_are_refused_as_input(cli, tmp_path, out):
    train, test = manifest(tmp_path / "train.jsonl", "क"), manifest(tmp_path / "test.jsonl", "ख", "ग")
    (tmp_path / "elsewhere").mkdir()
    copy = shutil.copy(test, tmp_path / "elsewhere/copy.jsonl")
    (tmp_path / "all.jsonl").write_bytes(train.read_bytes() + test.read_bytes())
    for source in (test, copy, tmp_path / "all.jsonl"):
        for option in ("--dev", "--exclude"):
            result = cli("lm", train, source, "-o", out, option, test)
            assert (result.status, out.exists()) == (1, False)
            assert f"{source} holds utterances of {test}" in result.err
    assert "Did you mean --exclude?" in cli("lm", test, "-o", out).err


def test_in_python_it_takes_strings_and_a_loaded_model_and_returns_the_figures(tmp_path, out):
    save_model(tiny_model(("<unk>", "▁", *"abc")), tmp_path / "model")
    source, dev = text_file(tmp_path / "web.txt", "A cab."), text_file(tmp_path / "dev.txt", "cab bac")
    model = newaconf.load(tmp_path / "model")
    summary = newaconf.build_lm(str(source), str(out), order=2, model=model, dev=str(dev))
    assert (summary.path, summary.ngram_counts, summary.dev.oov_rate) == (out, (5, 3), 0.5)
    assert summary.dev.perplexity == pytest.approx(kenlm.Model(str(out)).perplexity("cab bac"), rel=1e-5)
    for mistake in ({"order": 0}, {"units": "letters"}):
        with pytest.raises(newaconf.UserError, match="must be"):
            newaconf.build_lm(source, out, **mistake)


def test_without_a_model_it_loads_no_torch(tmp_path, out):
    source, dev = text_file(tmp_path / "web.txt", *FOUR_SENTENCES), text_file(tmp_path / "dev.txt", "जि वा")
    code = (
        "import newaconf, sys; newaconf.build_lm(*sys.argv[1:3], dev=sys.argv[3]); "
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, source, out, dev], cwd=ROOT, check=True)


def test_running_again(cli, tmp_path, out):
    command = ("lm", text_file(tmp_path / "web.txt", *FOUR_SENTENCES), "-o", out)
    assert [cli(*command).status, cli(*command).status, cli(*command, "--order", 3).status] == [0, 0, 1]
    assert_learnt_from(out, *FOUR_SENTENCES)
    assert cli(*command, "--order", 3, "--overwrite").status == 0
    assert kenlm.Model(str(out)).order == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "no text"),
        ("--prune 0,x", "whole numbers"),
        ("--units pieces", "Give --model"),
        ("--dev empty.txt", "no words"),
        ("--exclude missing.jsonl", "Cannot read missing.jsonl"),
    ],
)
def test_mistakes(cli, tmp_path, monkeypatch, out, options, message):
    monkeypatch.chdir(tmp_path)
    text_file(tmp_path / "empty.txt")
    result = cli("lm", text_file(tmp_path / "web.txt", "English"), "-o", out, *options.split())
    assert (result.status, out.exists()) == (1, False)
    assert message in result.err
