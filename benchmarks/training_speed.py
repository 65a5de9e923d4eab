"""Training the full-size NepConformer with AdamW, against NeMo: on identical batches, and for a whole epoch.

NeMo needs an environment of its own:
    python -m venv peers && peers/bin/pip install 'nemo_toolkit[asr]'
    python benchmarks/training_speed.py --peers peers/bin/python [--device cuda --clips 1677 --epochs 4]
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import starmap
from pathlib import Path

import soundfile
import torch
from slr43 import SHARED

from newaconf.audio import read_audio
from newaconf.data import Utterance, read_manifest, read_rows
from newaconf.model import choose_device, describe_device, pad
from newaconf.port import open_model
from newaconf.text import Tokenizer
from newaconf.train import Batch, MicroBatches, Processes, TrainStep, load_config, starting_task
from newaconf.utils.files import to_json_lines

CHECKPOINT = SHARED / "checkpoints/nemo3/small.nemo"  # It lends both sides its tokenizer.
RATE, BATCHES, CLIPS_IN_A_BATCH, CLIP_SECONDS = 16_000, 6, 16, 3.4
SETTINGS = ["batch_clips=none", "accumulate=1", "batch_seconds=60", "precision=auto"]
PAPERS_HOURS = 100 * 4.31


def make_batches(clips: list[Utterance], tokenizer: Tokenizer) -> list[Batch]:
    nearest = sorted(clips, key=lambda each: abs(each.duration - CLIP_SECONDS))[: BATCHES * CLIPS_IN_A_BATCH]
    host, batches = torch.device("cpu"), []
    for start in range(BATCHES):
        audio = [torch.from_numpy(read_audio(each.clip, RATE)) for each in nearest[start::BATCHES]]
        pieces = [torch.tensor(tokenizer.encode(each.text)) for each in nearest[start::BATCHES]]
        batches.append(Batch(*pad(audio, host), *pad(pieces, host)))
    return batches


def time_steps(folder: Path, device: torch.device, optimizer: str) -> float:
    """The seconds for all batches but the first, which warms up."""
    config = load_config("paper", [*SETTINGS, f"optimiser.name={optimizer}"], fine_tuning=False)
    task = starting_task([], config, None, folder / "tokenizer.model").to(device)
    assert task.model.parameter_count() == 30_538_625
    train_step, ends = TrainStep(task, Processes(device)), []
    for batch in starmap(Batch, torch.load(folder / "batches.pt")):
        assert train_step(MicroBatches([batch], len(batch.inputs)), 1e-5).isfinite()
        ends.append(time.perf_counter())
    return ends[-1] - ends[0]


def time_epoch(folder: Path, device: torch.device, epochs: int) -> float:
    """The seconds of the last epoch of `newaconf train`, with scoring one clip and saving the model."""
    command = [sys.executable, "-m", "newaconf", "train", "--config", "paper", "--device", str(device)]
    command += ["--train=train.jsonl", "--dev=dev.jsonl", "--tokenizer=tokenizer.model", "--out=exp"]
    command += [f"--set={each}" for each in (*SETTINGS, f"epochs={epochs}")]
    subprocess.run(command, cwd=folder, check=True)
    minutes = [0, *(row["minutes"] for _, row in read_rows(folder / "exp/metrics.jsonl"))]
    return 60 * (minutes[-1] - minutes[-2])


def write_wavs(folder: Path, clips: list[Utterance]) -> None:
    """The last clip is for dev, and the others for training."""
    rows = []
    for number, each in enumerate(clips):
        soundfile.write(path := folder / f"{number}.wav", read_audio(each.clip, RATE), RATE)
        rows.append({"audio_filepath": str(path), "text": each.text, "duration": each.duration})
    (folder / "train.jsonl").write_text(to_json_lines(rows[:-1]), "utf-8")
    (folder / "dev.jsonl").write_text(to_json_lines(rows[-1:]), "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--peers", help="the python of an environment that has NeMo")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--clips", type=int, default=96, help="the clips in an epoch")
    parser.add_argument("--epochs", type=int, default=1, help="the last is timed")
    options = parser.parse_args()
    device, clips = choose_device(options.device), read_manifest(SHARED / "data/slr43/train.jsonl")
    some, tokenizer = clips[:: len(clips) // options.clips][: options.clips], open_model(CHECKPOINT).tokenizer
    batches = make_batches(clips, tokenizer)
    audio_seconds = {"batches": sum(int(each.lengths.sum()) for each in batches[1:]) / RATE}
    audio_seconds["epoch"] = sum(each.duration for each in some)

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "tokenizer.model").write_bytes(tokenizer.serialised)
        write_wavs(folder, [*some, read_manifest(SHARED / "data/slr43/dev.jsonl")[0]])
        torch.save([batch[:4] for batch in batches], folder / "batches.pt")
        peer = {}
        if options.peers:
            script = Path(__file__).with_name("training_speed_peer.py")
            subprocess.run(
                [options.peers, script, CHECKPOINT, folder, str(device), str(options.epochs)], check=True
            )
            peer = json.loads((folder / "peer.json").read_text())
        # Each side runs as it ships. Our command sets this, and torch reads it only as it starts.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            ours = [
                ("batches", name, fresh.submit(time_steps, folder, device, name).result())
                for name in ("adamw", "muon")
            ]
        ours.append(("epoch", "adamw", time_epoch(folder, device, options.epochs)))

    print(f"Audio seconds per second on {describe_device(device)}\n\n| Work | newaconf | NeMo | Ratio |")
    for work, optimizer, seconds in ours:
        theirs = f"{audio_seconds[work] / peer[work]:.1f} | {peer[work] / seconds:.2f}" if peer else " | "
        print(f"| {work}, {optimizer} | {audio_seconds[work] / seconds:.1f} | {theirs} |")
    minutes = 60 * PAPERS_HOURS * ours[-1][2] / audio_seconds["epoch"]
    print(f"\nThe paper's 100 epochs would take {minutes:.0f} minutes.")


if __name__ == "__main__":
    main()
