import json
import os
import signal
import subprocess
import sys

import pytest
import torch

from newaconf.train import run_in_processes
from tests.helpers import ROOT, noise, read_jsonl, tiny_model, tone_corpus, write_jsonl
from tests.train.steps import CPU, first_gradient, make_batches, make_merged, make_train_step

CLIPS = [(noise(size, size), [2 + size % 3, 5]) for size in (9001, 4000, 6002, 3000, 7000, 5001, 8000)]
# Uneven, in clips and in frames, so that a mean of the processes' means would differ.
BATCHES = (CLIPS[:5], CLIPS[5:])


def after_one_step(processes=None):
    model = tiny_model()
    parts = (processes.my_part(batch) if processes else batch for batch in BATCHES)
    step = make_batches(*parts)._replace(total_clips=len(CLIPS))
    pairs = (processes.my_part(batch) if processes else batch for batch in (CLIPS[:2], CLIPS[2:4]))
    merged = make_merged(*pairs)._replace(total_clips=4)
    return [
        first_gradient(make_train_step(model, processes=processes), step),
        *model.encoder.buffers(),
        first_gradient(make_train_step(tiny_model(), processes=processes), merged),
    ]


def test_two_processes_give_the_gradient_and_statistics_of_one_with_the_doubled_batch(tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run([*command, __file__, tmp_path], env=environment, capture_output=True, text=True)
    assert (done.returncode, "UserWarning" in done.stderr) == (0, False), done.stderr
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), after_one_step())


def test_a_run_in_two_processes_is_that_of_one_and_counts_each_dev_clip_once(train, cli, work, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "no-such-network")  # The workers must keep to loopback.
    tone_corpus(work / "data", 15)
    dev = tone_corpus(work / "data", 7, seed=1, name="dev")
    write_jsonl(dev, [*read_jsonl(dev), {"audio_filepath": "gone.wav", "text": "कखग"}])
    plain = ["dropout=0", "spec_augment={frequency_masks: 0, time_masks: 0}", "batch_seconds=99"]
    options = [each for setting in plain for each in ("--set", setting)]
    train(*options, "--set", "batch_clips=4", out="one")
    outcome = train(*options, "--set", "batch_clips=2", "--nproc", 2)
    assert (outcome.status, outcome.err.count("Epoch 1/3")) == (3, 1)

    one, two = (read_jsonl(work / run / "metrics.jsonl") for run in ("one", "exp"))
    assert [row["loss"] for row in two] == pytest.approx([row["loss"] for row in one], rel=1e-3)
    cli("transcribe", "exp/model", dev, "-o", "hyp.jsonl")
    assert json.loads(cli("score", "hyp.jsonl", "--json").out)["cer"] == pytest.approx(
        min(row["dev_cer"] for row in two), abs=1e-4
    )
    assert "number of processes" in train(*options, "--set", "batch_clips=2").err


def test_a_mistake_in_two_processes_is_one_message(train):
    train()
    inputs = ["--train", "data/train.jsonl", "--dev", "data/dev.jsonl", "--out", "exp", "--device", "cpu"]
    command = [sys.executable, "-m", "newaconf", "train", *inputs, "--nproc", "2"]
    done = subprocess.run(command, capture_output=True, encoding="utf-8")
    assert done.returncode == 1
    assert [line.split()[0] for line in done.stderr.splitlines()] == ["error:"]
    assert "holds a run that differs" in done.stderr


@pytest.mark.usefixtures("train")
def test_the_workers_end_with_a_killed_command_even_if_it_ignores_interrupts(work):
    inputs = ["--train", "data/train.jsonl", "--dev", "data/dev.jsonl", "--out", "exp", "--device", "cpu"]
    # One long epoch, so that the workers send nothing which would show them that their parent has gone.
    write_jsonl(work / "data/train.jsonl", read_jsonl(work / "data/train.jsonl") * 200)
    inputs += ["--set", "epochs=1", "--set", "batch_clips=1", "--nproc", "2"]
    command = ["sh", "-c", 'trap "" INT; exec "$@"', "sh", sys.executable, "-m", "newaconf", "train", *inputs]
    environment = os.environ | {"TMPDIR": str(work)}
    with subprocess.Popen(command, stderr=subprocess.PIPE, env=environment, start_new_session=True) as parent:
        next(line for line in parent.stderr if line.startswith(b"Training "))
        (store,) = work.glob("*/store")
        parent.kill()
        try:
            parent.communicate(timeout=10)  # The pipe stays open for as long as any worker lives.
        except subprocess.TimeoutExpired:
            os.killpg(parent.pid, signal.SIGKILL)
            raise
    assert not store.parent.exists()


if __name__ == "__main__":
    gradients = run_in_processes(after_one_step, CPU, 2)
    torch.save(gradients, f"{sys.argv[1]}/{os.environ['RANK']}.pt")
    os._exit(0)  # gloo's threads can abort Python's own shutdown.
