"""`transcribe` run again, over transcripts that people have worked on and recordings that have changed."""

import os
import random
import shutil
from pathlib import Path

import pytest
import soundfile

from newaconf.model import save_model
from tests.annotations import write_eaf
from tests.audio.sounds import encode
from tests.helpers import RATE, ROOT, bursts, read_jsonl, tiny_model, write_jsonl
from tests.inference.folders import visible

SUFFIXES = {"text": "txt", "jsonl": "jsonl", "srt": "srt", "vtt": "vtt", "eaf": "eaf", "textgrid": "TextGrid"}
DRAFTS = Path("drafts")


@pytest.fixture(autouse=True)
def _field(tmp_path, monkeypatch):
    """Works in a folder with two tapes, and the models `old` and `new`, which write different letters."""
    monkeypatch.chdir(tmp_path)
    save_model(tiny_model(), tmp_path / "old")
    save_model(tiny_model(("<unk>", "▁", *"चजतद")), tmp_path / "new")
    Path("tapes").mkdir()
    for seed, name in enumerate("ab"):
        soundfile.write(f"tapes/{name}.wav", bursts(RATE, seed), RATE)


def replace_tape(name, seed=9):
    """With another of the same size and date."""
    before = (path := Path(f"tapes/{name}.wav")).stat()
    soundfile.write(path, bursts(RATE, seed), RATE)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def correct(path, mark=b"\n"):
    """Keeping its date, too."""
    before = path.stat()
    path.write_bytes(content := path.read_bytes() + mark)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    return content


def forget():
    """As 0.3.0 left a folder."""
    for path in DRAFTS.glob(".*"):
        path.unlink()


def is_new(content):
    return any(letter in content.decode() for letter in "चजतद")


@pytest.mark.parametrize("form", SUFFIXES)
def test_overwrite_renews_a_folder_but_for_what_was_corrected(cli, form):
    options, a, b = ("tapes", "--format", form, "-o", "drafts/"), *(f"{n}.{SUFFIXES[form]}" for n in "ab")
    cli("transcribe", "old", *options)
    corrected, before = correct(DRAFTS / a), visible(DRAFTS)
    again = cli("transcribe", "new", *options)
    assert (again.status, f"They are kept: {DRAFTS / b}." in again.err, visible(DRAFTS)) == (0, True, before)

    outcome, after = cli("transcribe", "new", *options, "--overwrite"), visible(DRAFTS)
    assert (outcome.status, a in outcome.err) == (0, True)
    assert (after.keys(), after[a], is_new(after[b])) == ({a, b}, corrected, True)


@pytest.mark.parametrize("suffix", SUFFIXES.values())
def test_one_file_is_kept_if_nothing_is_new_and_its_corrections_outlive_overwrite(cli, suffix):
    path = DRAFTS / f"a.{suffix}"
    options = "tapes/a.wav", "-o", path
    assert [cli("transcribe", model, *options).status for model in ("old", "old", "new")] == [0, 0, 1]
    assert cli("transcribe", "old", "tapes/b.wav", "-o", path).status == 1
    assert cli("transcribe", "old", *options, "--beam", 2).status == 1
    assert cli("transcribe", "new", *options, "--overwrite").status == 0
    assert (visible(DRAFTS).keys(), is_new(path.read_bytes())) == ({path.name}, True)

    for number in (1, 2):
        corrected = correct(path, b"\n" * number)
        assert cli("transcribe", "new", *options).status == 0
        assert f"a.kept{number}.{suffix}" in cli("transcribe", "new", *options, "--overwrite").err
        assert visible(DRAFTS)[f"a.kept{number}.{suffix}"] == corrected != path.read_bytes()
    replace_tape("a")
    assert "have changed" in cli("transcribe", "new", *options).err


@pytest.mark.parametrize("output", ["drafts/", "drafts/a.eaf"])
def test_a_draft_of_which_there_is_no_record_may_have_been_corrected(cli, output):
    options = "tapes/a.wav", "--format", "eaf", "-o", output
    cli("transcribe", "old", *options)
    corrected = correct(DRAFTS / "a.eaf")
    forget()
    assert cli("transcribe", "old", "tapes/b.wav", "-o", "drafts/a.eaf").status == 1
    assert [cli("transcribe", "old", *options).status for _ in range(2)] == [0, 0]
    replace_tape("a")
    outcome = cli("transcribe", "old", *options)
    assert (outcome.status > 0, "changed" in outcome.err, visible(DRAFTS)) == (
        True,
        True,
        {"a.eaf": corrected},
    )

    assert [cli("transcribe", "new", *options, "--overwrite").status for _ in range(2)] == [0, 0]
    after = visible(DRAFTS)
    assert (after.pop("a.kept1.eaf"), is_new(after.pop("a.eaf")), after) == (corrected, True, {})


def test_a_replaced_recording_is_noticed_in_a_copy_of_the_folders_and_a_new_date_is_not(cli, monkeypatch):
    options = "tapes", "--format", "srt", "-o", "drafts/"
    cli("transcribe", "old", *options)
    corrected, before = correct(DRAFTS / "a.srt"), visible(DRAFTS)
    for name in ("tapes", "drafts", "old", "new"):
        shutil.copytree(name, f"usb/{name}", copy_function=shutil.copyfile)
    monkeypatch.chdir("usb")
    outcome = cli("transcribe", "old", *options)
    assert (outcome.status, "warning" in outcome.err, visible(DRAFTS)) == (0, False, before)

    replace_tape("a")
    replace_tape("b")
    for _ in range(2):
        outcome, after = cli("transcribe", "new", *options), visible(DRAFTS)
        assert (outcome.status, "Out of date" in outcome.err, "a.srt" in outcome.err) == (3, True, True)
        assert is_new(after.pop("b.srt"))
        assert after == {"a.srt": corrected, "b.kept1.srt": before["b.srt"]}
    assert cli("transcribe", "new", *options, "--overwrite").status == 0
    assert (visible(DRAFTS)["a.kept1.srt"], is_new(visible(DRAFTS)["a.srt"])) == (corrected, True)


@pytest.mark.parametrize("suffix", ["srt", "jsonl"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("greedy", ()),
        ("beam", ("--beam", 2)),
        ("fused", ("--lm", "words.arpa")),
        ("weighted", ("--lm", "words.arpa", "--head", "ctc", "--lm-weight", 1, "--word-bonus", -2)),
        ("tuned", ("--lm", "tuned.arpa")),
    ],
)
def test_what_an_earlier_release_wrote_is_up_to_date(cli, monkeypatch, name, options, suffix):
    """Never write these files again. Their ledger pins its digests, and so the repr of `SearchSettings`."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/inference/format_1", "stored"))
    command = (
        "transcribe",
        ROOT / "tests/model/format_1/hybrid",
        "tape.wav",
        "-o",
        f"{name}.{suffix}",
        *options,
    )
    outcome = cli(*command)
    assert (outcome.status, "Nothing is new" in outcome.err) == (0, True)
    assert "other options" in cli(*command, "--blank-penalty", 3).err


def test_a_wav_made_for_praat_does_not_outdate_the_corrected_draft(cli):
    encode(Path("tapes/c.m4a"), [bursts(RATE)], RATE)
    command = "transcribe", "old", "tapes", "--format", "textgrid", "-o", "drafts/"
    cli(*command)
    correct(DRAFTS / "c.TextGrid")
    soundfile.write("tapes/c.wav", bursts(RATE), RATE)
    assert cli(*command).status == 0


def test_new_rows_and_new_segments_are_something_new(cli):
    rows = [{"audio_filepath": "tapes/a.wav", "text": "क"}, {"audio_filepath": "gone.wav", "text": "ख"}]
    command = "transcribe", "old", write_jsonl(Path("t.jsonl"), rows), "-o", "h.jsonl"
    assert [cli(*command).status for _ in range(2)] == [3, 3]
    write_jsonl(Path("t.jsonl"), [rows[0] | {"text": "ग"}, rows[1]])
    assert (cli(*command).status, read_jsonl(Path("h.jsonl"))[0]["text"]) == (1, "क")

    for end in (500, 900):
        source = write_eaf(Path("tapes/a.eaf"), {"A": [(0, end, "")]})
        assert cli("transcribe", "old", source, "-o", "drafts/").status == 0
        assert f'TIME_VALUE="{end}"' in (DRAFTS / "a.eaf").read_text("utf-8")


@pytest.mark.parametrize("seed", range(3))
def test_whatever_happens_no_correction_is_lost_and_no_stale_draft_passes(cli, seed):
    chance, marks, stale = random.Random(seed), [], {}
    cli("transcribe", "old", "tapes", "-o", "drafts/")
    for step in range(14):
        name, event = chance.choice("ab"), chance.choice(["correct", "correct", "replace", "tear", "none"])
        draft = DRAFTS / f"{name}.txt"
        if event == "correct":
            marks.append(f"<{step}>".encode())
            correct(draft, marks[-1])
        elif event == "replace":
            replace_tape(name, seed=100 + step)
            stale[name] = True
        elif event == "tear":
            correct(next(DRAFTS.glob(".*")), b'\n{"name": "a.t\xe0')
        model, overwrite = chance.choice(["old", "new"]), chance.random() < 0.4
        outcome = cli("transcribe", model, "tapes", "-o", "drafts/", *["--overwrite"] * overwrite)
        stale = {name: True for name in stale if b">" in (DRAFTS / f"{name}.txt").read_bytes()}
        assert outcome.status == (3 if stale else 0), outcome.err
        assert all(mark in b"".join(visible(DRAFTS).values()) for mark in marks)
