"""A recogniser from minutes of speech: w2v-BERT with the default settings, on Limbu and on Nepali.

    python benchmarks/few_minutes.py OUT [limbu] [slr43-15min] [slr43]

Each run starts from an empty cache. Its 5-gram has only the training transcripts, and is tuned on dev.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from slr43 import SHARED, read_slr54

import newaconf
from newaconf.data import read_manifest
from newaconf.inference import tuning_path
from newaconf.model import CtcModel
from newaconf.scoring import score
from newaconf.utils.files import read_json, to_json

ENCODER = "facebook/w2v-bert-2.0"
# The corpus, the manifest to train on, and those to score.
RUNS = {
    "limbu": ("limbu", "train", ("dev", "test", "other")),
    "slr43-15min": ("slr43", "train-15min", ("dev", "test", "slr54")),
    "slr43": ("slr43", "train", ("dev", "test", "slr54")),
}


def run(*arguments: object, **variables: str) -> float:
    """Run a command, and return its peak memory in GB."""
    command = [sys.executable, "-m", "newaconf", *map(str, arguments)]
    process = subprocess.Popen(command, env=os.environ | variables, stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) not in (0, 3):
        sys.exit(f"Failed: {' '.join(command)}")
    return usage.ru_maxrss * 1024 / 1e9


def train(folder: Path, train_manifest: Path, dev_manifest: Path) -> dict[str, float]:
    record = folder / "cost.json"
    if not record.exists():
        from huggingface_hub import constants

        shutil.rmtree(folder, ignore_errors=True)
        options = ["--init", ENCODER, "--train", train_manifest, "--dev", dev_manifest, "--out", folder]
        start = time.monotonic()
        peak = run("train", *options, XDG_CACHE_HOME=str(folder / "cache"), HF_HOME=constants.HF_HOME)
        cache = sum(path.stat().st_size for path in (folder / "cache").rglob("*.safetensors")) / 1e9
        record.write_text(to_json({"minutes": (time.monotonic() - start) / 60, "peak": peak, "cache": cache}))
    return read_json(record)


def encode_once(model: CtcModel) -> None:
    """Keep the frozen layers' output for each batch, since each search would spend minutes on it again."""
    encode, known = model.encode_lower, {}

    def remembered(audio, lengths, layers):
        key = hashlib.sha256(audio.numpy().tobytes()).digest()
        if key not in known:
            known[key] = encode(audio, lengths, layers)
        return known[key]

    model.encode_lower = remembered


def main(out: Path, names: list[str]) -> None:
    for name in names:
        corpus, training, splits = RUNS[name]
        folder, data = out / name, SHARED / "data" / corpus
        model, lm, dev = folder / "model", folder / "words.arpa", data / "dev.jsonl"
        cost = train(folder, data / f"{training}.jsonl", dev)
        print("{name}: {minutes:.1f} min, peak {peak:.2f} GB, cache {cache:.2f} GB".format(name=name, **cost))
        run("lm", data / f"{training}.jsonl", "--model", model, "--prune", "0,0,1", "-o", lm)
        asr = newaconf.load(model, device="cpu")
        encode_once(asr.model)
        tuning_path(lm).unlink(missing_ok=True)  # An earlier run's choice would be used.
        untuned = asr.beam_search(lm)
        tuned = untuned.with_settings(newaconf.tune(asr, lm, dev).best)
        for split in splits:
            utterances = read_slr54() if split == "slr54" else read_manifest(data / f"{split}.jsonl")
            for label, search in {"greedy": None, "untuned 5-gram": untuned, "tuned 5-gram": tuned}.items():
                transcripts = asr.transcribe([each.clip for each in utterances], lm=False, search=search)
                scores = score(
                    [each.text for each in utterances], [each.text for each in transcripts]
                ).as_dict()
                rates = ", ".join(f"{key} {scores[key]:.2f}" for key in ("cer", "wer", "pi_cer", "pi_wer"))
                print(f"  {split}, {label}: {rates}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), sys.argv[2:] or list(RUNS))
