"""A full-size model on slr43's test clips, WAV files in and text out, against NeMo in fp32.

NeMo needs an environment of its own:
    python -m venv peers && peers/bin/pip install 'nemo_toolkit[asr]'
    python benchmarks/transcribing_speed.py --peers peers/bin/python [--size indicconformer] [--device cuda]

NeMo makes the model, with random weights, and newaconf ports it. In fp32, both must give the same
transcripts. NepConformer has a CTC head, and IndicConformer decodes with its RNN-T head.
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
from pathlib import Path

from slr43 import SHARED
from training_speed import CHECKPOINT, write_wavs

import newaconf
from newaconf.data import read_manifest
from newaconf.inference import Recognizer
from newaconf.model import choose_device, describe_device, save_model
from newaconf.port import open_model
from newaconf.scoring import score
from newaconf.utils.tables import markdown_table


def time_transcribing(folder: Path, device: str, runs: int) -> dict[str, tuple[float, list[str]]]:
    """The seconds and the transcripts in the default precision, and then in fp32 if that is another."""
    default = newaconf.load(folder / "model", device=device)
    clips, results = [each.clip for each in read_manifest(folder / "train.jsonl")], {}
    for precision in dict.fromkeys([default.precision, "fp32"]):
        asr, seconds = Recognizer(default.model, device, precision), []
        asr.transcribe(clips[:4])
        for _ in range(runs):
            start = time.perf_counter()
            texts = [each.text for each in asr.transcribe(clips)]
            seconds.append(time.perf_counter() - start)
        results[precision] = min(seconds), texts
    return results


def time_command(folder: Path, device: str, precision: str) -> float:
    start = time.perf_counter()
    command = [sys.executable, "-m", "newaconf", "transcribe", "model", "0.wav", "--device", device]
    subprocess.run([*command, "--precision", precision], cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--peers", required=True, help="the python of an environment that has NeMo")
    parser.add_argument("--size", choices=["nepconformer", "indicconformer"], default="nepconformer")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--every", type=int, default=1, help="take one of every so many clips")
    parser.add_argument("--runs", type=int, default=2, help="the fastest counts")
    options = parser.parse_args()
    device, runs = options.device, options.runs

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_wavs(folder, read_manifest(SHARED / "data/slr43/test.jsonl")[:: options.every])
        clips = read_manifest(folder / "train.jsonl")
        (folder / "tokenizer.model").write_bytes(open_model(CHECKPOINT).tokenizer.serialised)
        script = Path(__file__).with_name("transcribing_speed_peer.py")
        subprocess.run(
            [options.peers, script, CHECKPOINT, folder, options.size, device, str(runs)], check=True
        )
        peer = json.loads((folder / "peer.json").read_text())
        save_model(open_model(folder / "full.nemo"), folder / "model")
        # Each side runs as it ships. Our command sets this, and torch reads it only as it starts.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            ours = fresh.submit(time_transcribing, folder, device, runs).result()
        first = {name: min(time_command(folder, device, name) for _ in range(runs + 1)) for name in ours}

    audio_seconds, best = sum(each.duration for each in clips), min(peer["seconds"].values())
    timings = {f"newaconf, {name}": seconds for name, (seconds, _) in ours.items()}
    timings |= {f"NeMo, {setting}": seconds for setting, seconds in peer["seconds"].items()}
    rows = [[name, f"{audio_seconds / each:.1f}", f"{best / each:.2f}"] for name, each in timings.items()]
    print(f"{len(clips)} clips, {audio_seconds:.0f} s, on {describe_device(choose_device(device))}\n")
    print(markdown_table(["Toolkit", "RTFx", "Speed against NeMo's best"], rows))
    if options.size == "indicconformer":
        print(f"\nThe RNN-T wrote {peer['pieces'] / audio_seconds:.1f} pieces a second.")
    print(f"\nCER of fp32 against NeMo's transcripts: {score(peer['texts'], ours['fp32'][1]).cer:.2f}")
    for name, seconds in first.items():
        print(f"From command to transcript in {name}: {seconds:.1f} s.")


if __name__ == "__main__":
    main()
