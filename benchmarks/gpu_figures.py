"""The measurements that gpu_run.py gathers, each of which can also be run alone. They need no NeMo.

python benchmarks/gpu_figures.py training --device cuda
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
import time
from itertools import accumulate, cycle, islice
from pathlib import Path
from statistics import fmean

import torch
from beam_search import fastest, run_peers
from gpu_run import print_figure
from slr43 import SHARED, estimate_lm, load_model, load_split
from training_speed import CHECKPOINT, CLIP_SECONDS, PAPERS_HOURS, write_wavs

import newaconf
from newaconf.audio import read_audio
from newaconf.data import read_manifest, read_rows
from newaconf.inference import Recognizer
from newaconf.lm.arpa_writer import write_arpa
from newaconf.model import ConformerConfig, ConformerModel
from newaconf.port import open_model
from newaconf.scoring import score
from newaconf.utils.files import to_json_lines

SMALL = 4  # The clips of a rehearsal.
EPOCHS, TIMED_EPOCHS = 100, 6
_DEV_SHARE = 1 / 8  # Of the training audio, as in a split of 80, 10 and 10.


def ctc_search(folder: Path, options: argparse.Namespace) -> None:
    """The untuned rows of beam_search.py."""
    torch.set_num_threads(1)
    asr = load_model(options.device)
    test = load_split(asr, "test", options.clips)
    write_arpa(estimate_lm(), folder / "lm.arpa")
    search = asr.beam_search(folder / "lm.arpa")
    audio_seconds = sum(map(len, test.audio)) / asr.sample_rate
    seconds, texts = fastest(lambda: test.decode(search))
    print_figure("CTC search with a 5-gram", _describe(audio_seconds / seconds, test.texts, texts))
    if options.peers:
        theirs, texts = run_peers(options.peers, folder, search, test)["pyctcdecode"]
        print_figure("pyctcdecode, on one core", _describe(audio_seconds / theirs, test.texts, texts))
        print_figure("CTC search against pyctcdecode", f"{theirs / seconds:.1f}x", "100x")


def rnnt_search(folder: Path, options: argparse.Namespace) -> None:
    """The small IndicConformer, from samples to text."""
    asr = newaconf.load(
        SHARED / "checkpoints/indicconformer/small.nemo", language="ne", device=options.device
    )
    test = read_manifest(SHARED / "data/slr43/test.jsonl")[: options.clips]
    audio = [(read_audio(each.clip, asr.sample_rate), asr.sample_rate) for each in test]
    write_arpa(estimate_lm(), folder / "lm.arpa")
    searches = {"Greedy RNN-T": None, "RNN-T with a 5-gram": asr.beam_search(folder / "lm.arpa", head="rnnt")}
    for name, search in searches.items():
        seconds, found = fastest(lambda search=search: asr.transcribe(audio, head="rnnt", search=search))
        speed = sum(each.duration for each in test) / seconds
        print_figure(name, _describe(speed, [each.text for each in test], [each.text for each in found]))


def transcribing(folder: Path, options: argparse.Namespace) -> None:
    """The full-size NepConformer with random weights, from WAV files to text."""
    utterances = read_manifest(SHARED / "data/slr43/train.jsonl")[: options.clips]
    write_wavs(folder, utterances)
    clips = [each.clip for each in read_manifest(folder / "train.jsonl")]
    asr = Recognizer(ConformerModel(ConformerConfig(), open_model(CHECKPOINT).tokenizer), options.device)
    for name in ("Transcribing, the first time", "Transcribing again"):
        start = time.perf_counter()
        asr.transcribe(clips)
        speed = sum(each.duration for each in utterances[:-1]) / (time.perf_counter() - start)
        print_figure(name, f"RTFx {speed:,.0f}")


def training(folder: Path, options: argparse.Namespace) -> None:
    """Begin the paper's whole run, since a short one would not compile, and extend its first epochs."""
    hours = _write_corpus_like_the_papers(folder, options.clips)
    (folder / "tokenizer.model").write_bytes(open_model(CHECKPOINT).tokenizer.serialised)
    command = [sys.executable, "-m", "newaconf", "train", "--config=paper", "--set=precision=auto"]
    command += ["--train=train.jsonl", "--dev=dev.jsonl", "--tokenizer=tokenizer.model", "--out=exp"]
    metrics, start, ends = folder / "exp/metrics.jsonl", time.monotonic(), []
    with subprocess.Popen([*command, f"--device={options.device}"], cwd=folder) as process:
        try:
            while len(ends) < (2 if options.clips else TIMED_EPOCHS):
                if process.poll() is not None:
                    sys.exit("Training has stopped.")
                time.sleep(0.02)
                rows = map(json.loads, metrics.read_bytes().splitlines()) if metrics.exists() else ()
                if sum(row["epoch"] > 0 for row in rows) > len(ends):
                    ends.append(time.monotonic() - start)
                    _print_training_figures(ends, hours)
        finally:
            process.kill()


def _print_training_figures(ends: list[float], hours: float) -> None:
    print_figure("Training: starting, and the first epoch", f"{ends[0]:.0f} s")
    if len(ends) > 1:
        later = ends[1:] if len(ends) > 2 else ends  # The second epoch holds a save, which few others do.
        epoch = (later[-1] - later[0]) / (len(later) - 1)
        minutes = (ends[-1] + (EPOCHS - len(ends)) * epoch) / 60
        print_figure("Training: a later epoch, with its dev score", f"{epoch:.1f} s")
        print_figure(
            f"Training: {EPOCHS} epochs of {hours:.2f} h",
            f"{minutes:.1f} min, projected from {len(ends)} epochs",
            "10 min",
        )


def _write_corpus_like_the_papers(folder: Path, limit: int | None) -> float:
    """Repeat slr43's shortest clips, whose mean length is the paper's. Return the hours for training."""
    clips = sorted(read_manifest(SHARED / "data/slr43/train.jsonl"), key=lambda each: each.duration)
    totals = accumulate(each.duration for each in clips)
    count = sum(total / number <= CLIP_SECONDS for number, total in enumerate(totals, 1))
    dev = read_manifest(SHARED / "data/slr43/dev.jsonl")
    hours = 0.005 if limit else PAPERS_HOURS / EPOCHS
    for name, own, share in (("train", clips[:count], 1), ("dev", dev, _DEV_SHARE)):
        (folder / name).mkdir()
        write_wavs(folder / name, own[:limit])
        rows = [row for _, row in read_rows(folder / name / "train.jsonl")]
        repeated = islice(
            cycle(rows), math.ceil(3600 * hours * share / fmean(row["duration"] for row in rows))
        )
        (folder / f"{name}.jsonl").write_text(to_json_lines(repeated), "utf-8")
    return hours


def _describe(speed: float, references: list[str], texts: list[str]) -> str:
    return f"RTFx {speed:,.0f}, WER {score(references, texts).wer:.2f}"


def main() -> None:
    measurements = {each.__name__: each for each in (ctc_search, rnnt_search, transcribing, training)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measurement", choices=measurements)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--small", dest="clips", action="store_const", const=SMALL, help="only a few clips")
    parser.add_argument("--peers", help="the Python of an environment that has pyctcdecode")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        measurements[options.measurement](Path(folder), options)


if __name__ == "__main__":
    main()
