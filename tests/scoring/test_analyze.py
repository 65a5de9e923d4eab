import base64
import html
import io
import json
import re
import subprocess
import sys

import numpy as np
import pytest
import soundfile

import newaconf
from newaconf.scoring import report
from newaconf.text import normalise
from tests.helpers import RATE, ROOT, read_jsonl, write_jsonl


@pytest.fixture
def analyze(cli, tmp_path):
    """Analyze rows, and give back the JSON, the page and the warnings."""

    def run(rows, *options):
        page = tmp_path / "report.html"
        outcome = cli("analyze", write_jsonl(tmp_path / "hyp.jsonl", rows), "-o", page, "--json", *options)
        assert outcome.status == 0, outcome.err
        return json.loads(outcome.out), page.read_text(encoding="utf-8"), outcome.err

    return run


def row(text="क", pred_text="ख", **fields):
    return {"text": text, "pred_text": pred_text, **fields}


def write_tones(path, *hertz):
    time = np.arange(RATE) / RATE
    soundfile.write(path, np.concatenate([0.3 * np.sin(2 * np.pi * pitch * time) for pitch in hertz]), RATE)


def test_real_newari_reconciles_with_score(cli, analyze, shared):
    source = shared / "data/scoring/newari-pairs.jsonl"
    rows = read_jsonl(source)
    found, page, _ = analyze(rows)
    assert json.loads(cli("score", source, "--json").out).items() <= found.items()
    published = json.loads((shared / "data/scoring/expected.json").read_text())
    assert round(100 * sum(found["kinds"].values()) / found["words"], 4) == published["wer"]
    assert sum(band["words"] for band in found["lengths"].values()) == found["words"]
    for name, sign in {"halant": "्", "anusvara": "ं", "chandrabindu": "ँ", "visarga": "ः"}.items():
        in_references, in_hypotheses = (
            sum(normalise(entry[key]).count(sign) for entry in rows) for key in ("text", "pred_text")
        )
        counts = found["signs"][name]
        assert (counts["occurrences"], counts["missed"] - counts["added"]) == (
            in_references,
            in_references - in_hypotheses,
        )
    assert page.count("<article>") == 200
    assert not re.search("्</?mark>(<mark>)?[क-ह]|[^> ](</?mark>)+[ा-्ँ-ः]", page)


def test_a_colon_is_a_visarga_and_a_lone_danda_is_no_seen_word(analyze, tmp_path):
    train = write_jsonl(tmp_path / "train.jsonl", [{"text": "घर"}])
    found, _, _ = analyze([row("जित: मा:गु ।", "जितः मागु")], "--train", train)
    assert found["signs"]["visarga"] == {"occurrences": 2, "missed": 1, "added": 0}
    assert found["vocabulary"]["seen"]["words"] == 0


def test_every_split_of_a_small_corpus(analyze, tmp_path):
    train = write_jsonl(tmp_path / "train.jsonl", [{"text": "दइ, नं सिल गाउँ"}])
    rows = [
        row("दइ धका नं सिल हे", "दइ धकाः नं सिल हे", speaker="a"),
        row("गाउँ भक्त।", "गाउं भक्त", speaker=7),
        row("घर हे", "घर हे", error="the clip is damaged"),
    ]
    found, page, _ = analyze(rows, "--train", train)
    assert found["kinds"] == {
        "word_boundary": 0, "halant_cluster": 0, "nasalisation": 1, "lexical": 2, "function_word": 2
    }  # fmt: skip
    assert (found["failed"], found["deleted_words"], found["writing_only"]) == (1, 2, 1)
    assert found["signs"] == {
        "halant": {"occurrences": 1, "missed": 0, "added": 0},
        "anusvara": {"occurrences": 1, "missed": 0, "added": 1},
        "chandrabindu": {"occurrences": 1, "missed": 1, "added": 0},
        "visarga": {"occurrences": 0, "missed": 0, "added": 1},
    }
    assert {"reference": "का", "hypothesis": "काः", "count": 1} in found["confusions"]
    speakers = {name: scores["wer"] for name, scores in found["speakers"].items()}
    assert speakers == {"7": 100, "(not named)": 100, "a": 20}
    assert {name: scores["wer"] for name, scores in found["lengths"].items()} == {"1–3": 100, "4–6": 20}
    assert found["vocabulary"] == {"seen": {"words": 4, "missed": 1}, "unseen": {"words": 5, "missed": 4}}
    assert "hyp.jsonl:3: the clip is damaged" in page
    assert "ध<mark>काः</mark>" in page
    assert "model-written" in page


def test_a_users_function_words_replace_the_built_in_ones(analyze, tmp_path):
    (tmp_path / "words.txt").write_text("घर  # हे\n", encoding="utf-8")
    found, page, _ = analyze([row("घर घर हे", "")], "--function-words", tmp_path / "words.txt")
    assert (found["kinds"]["function_word"], found["kinds"]["lexical"]) == (2, 1)
    assert "model-written" not in page


def test_the_page_holds_the_clip_that_the_manifest_names(analyze, tmp_path):
    (tmp_path / "data").mkdir()
    write_tones(tmp_path / "data/long.wav", 300, 1000, 2000)
    clip = row(audio_filepath="long.wav", offset=1, duration=1)
    _, page, warnings = analyze([clip], "--audio-dir", tmp_path / "data")
    (encoded,) = re.findall('src="data:audio/mpeg;base64,([^"]+)"', page)
    mp3 = base64.b64decode(encoded)
    samples, rate = soundfile.read(io.BytesIO(mp3))
    assert len(samples) / rate == pytest.approx(1, abs=0.15)
    assert np.abs(np.fft.rfft(samples)).argmax() * rate / len(samples) == pytest.approx(1000, abs=5)
    assert len(mp3) < 5000
    assert not warnings


def test_missing_audio_is_said(analyze):
    _, page, warnings = analyze([row(audio_filepath="gone.wav"), row()])
    for output in (page, warnings):
        assert all(phrase in output for phrase in ("gone.wav", "--audio-dir", "name no audio"))


def test_a_clip_that_is_too_short_to_encode_is_said(analyze, tmp_path):
    soundfile.write(tmp_path / "click.wav", np.zeros(1), 48_000)
    assert "click.wav: there are no samples" in analyze([row(audio_filepath="click.wav")])[2]


def test_the_page_says_what_its_limits_left_out(analyze, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "MAX_TOTAL_SECONDS", 1.5)
    for name in report.LIMITS:
        monkeypatch.setitem(report.LIMITS, name, 2)
    write_tones(tmp_path / "long.wav", 300, 400, 500)
    rows = [
        row(text, "", speaker=text, audio_filepath="long.wav", offset=second, duration=1)
        for second, text in enumerate(["क", "ख ग", "घ च छ"])
    ]
    _, page, _ = analyze(rows + [row("", error="damaged")] * 3)
    assert re.findall(r"hyp.jsonl:(\d) · ", page) == ["3", "2"]
    assert (page.count("<audio"), page.count("Audio left out")) == (1, 1)
    assert re.findall(r"Left out: (\d of \d \w+)", page) == [
        "1 of 3 failed", "4 of 6 confusions", "2 of 4 speakers", "1 of 3 utterances", "1 of 3 columns"
    ]  # fmt: skip


def test_users_text_stays_text_and_nothing_is_fetched(analyze):
    markup = '"><i>{{7*7}}&amp;'
    rows = [row(markup, markup + "क", speaker=markup, audio_filepath=markup), row(error=markup)]
    _, page, _ = analyze(rows)
    assert not re.search(r"<i>|<script|<link|src=|href=|url\(|@import", page)
    assert f"speaker {markup}" in html.unescape(page)


@pytest.mark.parametrize("rows", [[row("", "")], [row("", "क")], [row("क", "क")]])
def test_nothing_to_count_is_no_fault(analyze, rows):
    assert analyze(rows)[0]["word_errors"] == (rows[0]["text"] != rows[0]["pred_text"])


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([], [], "no rows"),
        ([{"text": "क"}], [], 'hyp.jsonl:1: "pred_text" is missing'),
        ([row(audio_filepath="a.wav", offset="soon")], [], 'hyp.jsonl:1: "offset"'),
        ([row()], ["-o", "hyp.jsonl", "--overwrite"], "Name an .html file"),
        ([row()], ["--audio-dir", "hyp.jsonl"], "not a folder"),
        ([row()], ["--train", "gone.jsonl"], "Cannot read gone.jsonl"),
        ([row("")], ["--train", "hyp.jsonl"], "holds no words"),
    ],
)
def test_bad_input_is_one_message(cli, tmp_path, monkeypatch, rows, options, message):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "hyp.jsonl", rows)
    outcome = cli("analyze", "hyp.jsonl", "-o", "report.html", *options)
    assert (outcome.status, outcome.out, outcome.err.count("\n")) == (1, "", 1)
    assert message in outcome.err
    assert [path.name for path in tmp_path.iterdir()] == ["hyp.jsonl"]


def test_a_report_is_replaced_only_when_asked(cli, tmp_path):
    page = tmp_path / "report.html"
    page.write_text("mine")
    command = ("analyze", write_jsonl(tmp_path / "hyp.jsonl", [row()]), "-o", page)
    assert (cli(*command).status, page.read_text()) == (1, "mine")
    assert "1 errors in 1 words" in cli(*command, "--overwrite").out
    assert page.read_bytes().startswith(b"<!doctype html>")


def test_python_takes_strings_and_gives_what_the_command_gives(analyze, tmp_path):
    train = write_jsonl(tmp_path / "train.jsonl", [{"text": "घर"}])
    words = tmp_path / "words.txt"
    words.write_text("घर", "utf-8")
    options = ("--train", train, "--audio-dir", tmp_path, "--function-words", words)
    found, page, _ = analyze([row("घर हे", "हे", audio_filepath="gone.wav")], *options)

    hypotheses, output = str(tmp_path / "hyp.jsonl"), tmp_path / "again.html"
    analysis = newaconf.analyze(
        hypotheses, str(output), train=str(train), audio_dir=str(tmp_path), function_words=str(words)
    )
    assert (analysis.as_dict(), output.read_text("utf-8")) == (found, page)
    assert newaconf.analyze(hypotheses).scores == analysis.scores == newaconf.score(hypotheses)


def test_clips_that_the_model_was_trained_on_are_left_out_of_every_figure(analyze, tmp_path):
    rows = [row("क ख", "क", speaker="new"), row("घर", "पर", speaker="old", trained_on=True)]
    found, page, warnings = analyze(rows)
    assert (found["word_errors"], found["trained_on"], list(found["speakers"])) == (1, 1, ["new"])
    assert ("trained on: 1." in page, "hyp.jsonl:2" in page, "Leaving out" in warnings) == (True, False, True)
    assert "left out 1 clips" in newaconf.analyze(tmp_path / "hyp.jsonl").table()

    found, page, _ = analyze(rows[1:], "--overwrite")
    assert (found["word_errors"], found["only_trained_on"]) == (1, True)
    assert "not a score on new speech" in page


def test_torch_is_not_imported(tmp_path):
    script = "import sys; sys.modules['torch'] = None; from newaconf.cli import main; main()"
    arguments = ["analyze", write_jsonl(tmp_path / "hyp.jsonl", [row()]), "-o", tmp_path / "report.html"]
    subprocess.run([sys.executable, "-c", script, *arguments], cwd=ROOT, check=True)
