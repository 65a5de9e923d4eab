"""Two processes that share an archive out write what one process does."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import pytest
import soundfile

import newaconf
from newaconf.audio import Clip
from newaconf.cli import main
from newaconf.inference import LEDGER_FILE, Recognizer, journal, ledger
from newaconf.inference.documents import Request
from newaconf.inference.transcriber import Options, Transcriber
from newaconf.utils.errors import UserError
from tests.helpers import RATE, ROOT, bursts, snapshot, tiny_model, write_jsonl

CLIPS = 8
COMMAND = ["transcribe", "model", "clips.jsonl", "--device", "cpu"]
RUNS = {
    "folder": ["-o", "drafts/", "--format", "jsonl", "--timestamps"],
    "manifest": ["-o", "out/hyp.jsonl", "--timestamps", "--speakers", "1"],
    "stdout": ["--script", "newa"],
}
KILLED = ["-o", "killed/", "--format", "srt"]
RESUMED, SAVED_PARTS = ["-o", "resumed/hyp.jsonl", "--timestamps"], 3


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """Each row claims a quarter of an hour or more of its short file, so there are several parts."""
    folder = tmp_path_factory.mktemp("inputs")
    tiny_model().save(folder / "model")
    for number in set(range(CLIPS)) - {1, 6}:
        soundfile.write(folder / f"{number}.wav", bursts(RATE + 900 * number, number), RATE)
    rows = [{"audio_filepath": f"{n}.wav", "offset": 0, "duration": 900 + 100 * n} for n in range(CLIPS)]
    write_jsonl(folder / "clips.jsonl", rows)
    (folder / "drafts").mkdir()
    (folder / "drafts/3.jsonl").write_text("corrected by hand")
    return folder


@pytest.fixture(scope="module")
def two(inputs, tmp_path_factory):
    """The folder in which torchrun has run this file as a script."""
    folder = shutil.copytree(inputs, tmp_path_factory.mktemp("two"), dirs_exist_ok=True)
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command += ["--nproc-per-node=2", __file__]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=600)
    assert "SIGKILL" in done.stderr, done.stderr
    return folder


@pytest.fixture
def one(inputs, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(inputs, tmp_path / "one"))
    return tmp_path / "one"


def transcripts_in(folder):
    return {path: content for path, content in snapshot(folder).items() if path.name != LEDGER_FILE}


@pytest.mark.parametrize("name", RUNS)
def test_the_output_the_log_and_the_status_are_those_of_one_process(cli, one, two, name):
    expected = cli(*COMMAND, *RUNS[name])
    first, second = (json.loads((two / f"{name}.{rank}").read_text()) for rank in range(2))
    assert (first["status"], first["out"]) == (3, expected.out)
    assert sorted(first["err"].splitlines()) == sorted(expected.err.replace(str(one), str(two)).splitlines())
    assert (second["status"], second["out"], second["err"]) == (0, "", "")
    assert first["clips"]
    assert second["clips"]
    assert not set(first["clips"]) & set(second["clips"])
    if name != "stdout":
        folder = RUNS[name][1].split("/")[0]
        assert transcripts_in(two / folder) == transcripts_in(one / folder)
    assert (two / "drafts/3.jsonl").read_text() == "corrected by hand"


def test_a_run_that_was_killed_goes_on_in_one_process(cli, one, two, monkeypatch):
    cli(*COMMAND, *KILLED)
    monkeypatch.chdir(two)
    (draft,) = Path("killed").glob("*.srt")
    draft.write_text("corrected by hand")
    assert cli(*COMMAND, *KILLED).status == 3
    corrected = {Path(draft.name): b"corrected by hand"}
    assert transcripts_in(two / "killed") == transcripts_in(one / "killed") | corrected


def test_two_processes_do_only_the_parts_that_a_journal_lacks(cli, one, two):
    cli(*COMMAND, *RESUMED)
    stopped, first, second = (
        json.loads((two / name).read_text()) for name in ("stopped.0", "resumed.0", "resumed.1")
    )
    assert (stopped["status"], first["status"]) == (1, 3)
    assert second["clips"]
    assert len(first["clips"] + second["clips"]) == CLIPS - SAVED_PARTS
    assert first["err"].count("No such file") == 2
    assert transcripts_in(two / "resumed") == transcripts_in(one / "resumed")


@pytest.mark.usefixtures("one")
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: Path("0.wav").unlink(), "missing, or of another size: 0.wav"),
        (lambda: shutil.copy("2.wav", "0.wav"), "missing, or of another size: 0.wav"),
        (lambda: tiny_model(seed=1).save("model", overwrite=True), "differ in their model"),
    ],
)
def test_a_machine_that_has_other_files_than_the_first_is_refused(change, message):
    request = Request([], None, None, False, 0, (), None)
    options = Options("model", None, "cpu", "auto", None, None, None, {}, None, 32)
    briefing = Transcriber(request, options, None).briefing(Clip(f"{n}.wav") for n in range(CLIPS))
    Transcriber.like_the_first(request, options, briefing)
    change()
    with pytest.raises(UserError, match=message):
        Transcriber.like_the_first(request, options, briefing)


def test_a_program_under_torchrun_transcribes_alone_unless_it_asks_to_share(one, two):
    assert (two / "alone.txt").read_text("utf-8") == 2 * newaconf.transcribe(
        "model", "0.wav", device="cpu"
    ).text


@pytest.mark.slow
def test_the_command_starts_its_own_processes(cli, one):
    expected, found = cli(*COMMAND), cli(*COMMAND, "--nproc", 2)
    assert (found.status, found.out) == (3, expected.out)
    assert sorted(found.err.splitlines()) == sorted(expected.err.splitlines())


def run_and_record(name, options, rank):
    """Run the command. The first process waits for the second to take a part, which it would else miss."""
    clips, transcribe_each = [], Recognizer.transcribe_each

    def watched(self, part, **options):
        clips.extend(map(str, part))
        Path(f"{name}.began{rank}").touch()
        while not Path(f"{name}.began{1 - rank}").exists():
            time.sleep(0.01)
        return transcribe_each(self, part, **options)

    out, err = (Path(f"{name}.{each}{rank}") for each in ("out", "err"))
    with pytest.MonkeyPatch.context() as patch, out.open("w") as stdout, err.open("w") as stderr:
        patch.setattr(Recognizer, "transcribe_each", watched)
        with redirect_stdout(stdout), redirect_stderr(stderr), pytest.raises(SystemExit) as stop:
            main([*COMMAND, *options])
    record = {
        "status": stop.value.code,
        "out": out.read_text("utf-8"),
        "err": err.read_text(),
        "clips": clips,
    }
    Path(f"{name}.{rank}").write_text(json.dumps(record))


def append_until_the_disk_is_full(path, *arguments, **options):
    if path.exists() and path.read_bytes().count(b"\n") == SAVED_PARTS:
        raise OSError(errno.ENOSPC, "The disk is full")
    ledger.append_line(path, *arguments, **options)


def write_and_die(*arguments, write=ledger.Ledger.write):
    write(*arguments)
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    rank = int(os.environ["RANK"])
    if rank == 1:
        asr = newaconf.load("model", device="cpu")
        text = f"{asr.transcribe('0.wav').text}\n{newaconf.transcribe(asr, '0.wav').text}"
        Path("alone.txt").write_text(text, "utf-8")
    for name, options in RUNS.items():
        run_and_record(name, options, rank)
    journal.append_line = append_until_the_disk_is_full
    run_and_record("stopped", RESUMED, rank)
    journal.append_line = ledger.append_line
    run_and_record("resumed", RESUMED, rank)
    ledger.Ledger.write = write_and_die
    run_and_record("killed", KILLED, rank)
