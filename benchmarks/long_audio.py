"""Transcribing long recordings, made of slr43's clips.

`accuracy` compares a recording with its clips, cut at their true ends. `scale` gives the time and peak
memory of the command, on Linux, for a model of NepConformer's size with random weights.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from joined import write_joined
from slr43 import SHARED

import newaconf
from newaconf.audio.read import Clip
from newaconf.data.manifest import read_manifest
from newaconf.model.config import ModelConfig
from newaconf.model.folder import save_model
from newaconf.model.network import Model
from newaconf.port.source import open_model
from newaconf.scoring.rates import score

CHECKPOINT = SHARED / "checkpoints/nemo3/small.nemo"
CONDITIONS = {
    "pauses of 0.2 to 1.5 s, noise at 30 dB": {"pauses": (0.2, 1.5), "snr": 30},
    "the same, noise at 15 dB": {"pauses": (0.2, 1.5), "snr": 15},
    "no pauses added, noise at 30 dB": {"pauses": (0, 0), "snr": 30},
}


def accuracy(folder: Path, model: Path, split: str) -> None:
    asr, path = newaconf.load(model, device="cpu"), folder / "joined.wav"
    print("| Recording | CER of its clips | CER | Words of its clips | Words |")
    for name, condition in CONDITIONS.items():
        truth = write_joined(path, read_manifest(SHARED / f"data/slr43/{split}.jsonl"), **condition)
        clips = asr.transcribe([Clip(path, each.start, each.end - each.start) for each in truth])
        texts = " ".join(each.text for each in clips), asr.transcribe(path).text
        rates = [f"{score([' '.join(each.text for each in truth)], [text]).cer:.2f}" for text in texts]
        print(f"| {name} | {' | '.join([*rates, *(str(len(text.split())) for text in texts)])} |", flush=True)


def scale(folder: Path) -> None:
    save_model(Model(ModelConfig(), open_model(CHECKPOINT).tokenizer), folder / "model")
    print("| Hours | Seconds | Peak, GB |")
    for hours in (0.3, 3):
        write_joined(folder / "joined.flac", read_manifest(SHARED / "data/slr43/train.jsonl"), hours=hours)
        command = [sys.executable, "-m", "newaconf", "transcribe", "model", "joined.flac", "--device", "cpu"]
        start = time.perf_counter()
        _, status, usage = os.wait4(subprocess.Popen([*command, "-o", f"{hours}.eaf"], cwd=folder).pid, 0)
        assert status == 0
        print(f"| {hours} | {time.perf_counter() - start:.0f} | {usage.ru_maxrss / 1e6:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("which", choices=["accuracy", "scale"])
    parser.add_argument("--model", type=Path, default=CHECKPOINT)
    parser.add_argument("--split", default="test")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if options.which == "accuracy":
            accuracy(Path(scratch), options.model, options.split)
        else:
            scale(Path(scratch))


if __name__ == "__main__":
    main()
