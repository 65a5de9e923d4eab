"""A recogniser from minutes of speech: w2v-BERT with the default settings, on Limbu and on Nepali.

    python benchmarks/few_minutes.py OUT [limbu] [slr43-15min] [slr43]

Each run starts from an empty cache. Its 5-gram has only the training transcripts, and is tuned on dev.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from slr43 import SHARED, read_slr54

from newaconf.files import read_json, to_json, to_json_lines
from newaconf.scoring.rates import score_file

ENCODER = "facebook/w2v-bert-2.0"
# The corpus, the manifest to train on, and those to score.
RUNS = {
    "limbu": ("limbu", "train", ("dev", "test", "other")),
    "slr43-15min": ("slr43", "train-15min", ("dev", "test", "slr54")),
    "slr43": ("slr43", "train", ("dev", "test", "slr54")),
}


def newaconf(*arguments: object, **variables: str) -> float:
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
        peak = newaconf("train", *options, XDG_CACHE_HOME=str(folder / "cache"), HF_HOME=constants.HF_HOME)
        cache = sum(path.stat().st_size for path in (folder / "cache").rglob("*.safetensors")) / 1e9
        record.write_text(to_json({"minutes": (time.monotonic() - start) / 60, "peak": peak, "cache": cache}))
    return read_json(record)


def main(out: Path, names: list[str]) -> None:
    out.mkdir(parents=True, exist_ok=True)
    slr54 = ({"audio_filepath": str(each.clip.path), "text": each.text} for each in read_slr54())
    (out / "slr54.jsonl").write_text(to_json_lines(slr54), "utf-8")
    for name in names:
        corpus, training, splits = RUNS[name]
        folder, data = out / name, SHARED / "data" / corpus
        model, lm, dev = folder / "model", folder / "words.arpa", data / "dev.jsonl"
        cost = train(folder, data / f"{training}.jsonl", dev)
        newaconf("lm", data / f"{training}.jsonl", "--model", model, "--prune", "0,0,1", "-o", lm)
        newaconf("tune", model, "--lm", lm, "--dev", dev)
        print("{name}: {minutes:.1f} min, peak {peak:.2f} GB, cache {cache:.2f} GB".format(name=name, **cost))
        for split in splits:
            manifest = (out if split == "slr54" else data) / f"{split}.jsonl"
            for search, options in {"greedy": [], "5-gram": ["--lm", lm]}.items():
                heard = folder / f"{split}-{search}.jsonl"
                newaconf("transcribe", model, manifest, "-o", heard, "--overwrite", *options)
                scores = score_file(heard).as_dict()
                rates = {key: round(scores[key], 2) for key in ("cer", "wer", "pi_cer", "pi_wer")}
                print(f"  {split}, {search}: {json.dumps(rates)}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), sys.argv[2:] or list(RUNS))
