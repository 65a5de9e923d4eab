"""Time and peak memory of `newaconf lm`, and of getting its result ready for a search, beside kenlm.

Words are drawn independently by Zipf's law, so fewer n-grams repeat than in real text and an unpruned
model is larger. Run on Linux: python benchmarks/lm_size.py [--words 10000000] [--prune 0,0,1] [--arpa FILE]
"""

import argparse
import multiprocessing
import os
import re
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

VOCABULARY_SIZE = 500_000
SENTENCE_WORDS = 12
SYLLABLES = [consonant + vowel for consonant in "कखगचजतदनपबमयरलसह" for vowel in ("", *"ािीुेो")]


def write_zipfian_text(path: Path, words: int, seed: int) -> None:
    shape = [len(SYLLABLES)] * 3
    spellings = np.column_stack(np.unravel_index(np.arange(VOCABULARY_SIZE), shape))
    vocabulary = ["".join(SYLLABLES[index] for index in spelling) for spelling in spellings]
    weights = 1 / np.arange(1, VOCABULARY_SIZE + 1)
    size = (words // SENTENCE_WORDS, SENTENCE_WORDS)
    sentences = np.random.default_rng(seed).choice(VOCABULARY_SIZE, size, p=weights / weights.sum())
    with path.open("w", encoding="utf-8") as stream:
        stream.writelines(" ".join(vocabulary[word] for word in words) + "।\n" for words in sentences)


def estimate_arpa(folder: Path, words: int, prune: str) -> Path:
    """Run `newaconf lm` in a process of its own, whose peak memory is then that of this step alone."""
    text, dev, arpa = folder / "text.txt", folder / "dev.txt", folder / "lm.arpa"
    write_zipfian_text(text, words, seed=0)
    write_zipfian_text(dev, 10_000, seed=1)
    command = [sys.executable, "-m", "newaconf", "lm", text, "-o", arpa, "--prune", prune, "--dev", dev]
    start = time.perf_counter()
    _, status, usage = os.wait4(os.posix_spawn(sys.executable, list(map(str, command)), os.environ), 0)
    if status:
        sys.exit("newaconf lm failed.")
    report(
        "newaconf lm", time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024
    )
    return arpa


def load(label: str, arpa: Path) -> None:
    """Load the model as `transcribe --lm` does, or with kenlm. The memory is what that adds."""
    if label == "kenlm":
        import kenlm

        config = kenlm.Config()
        config.show_progress, config.arpa_complain = False, kenlm.ARPALoadComplain.NONE
        work = partial(kenlm.Model, str(arpa), config)
    else:
        from slr43 import load_model

        work = partial(load_model("cpu").beam_search, arpa)
    before, start, cpu_start = memory("VmRSS"), time.perf_counter(), time.process_time()
    work()
    report(label, time.perf_counter() - start, time.process_time() - cpu_start, memory("VmHWM") - before)
    print(f"  The process held {before / 1e9:.2f} GB before.", flush=True)


def memory(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def report(label: str, seconds: float, cpu_seconds: float, peak_bytes: int) -> None:
    print(f"{label}: {seconds:.1f} s, {cpu_seconds:.1f} CPU s, {peak_bytes / 1e9:.2f} GB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--words", type=int, default=10_000_000)
    parser.add_argument("--prune", default="0,0,1")
    parser.add_argument("--arpa", type=Path, help="Load this model of Devanagari words, and estimate none.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        arpa = options.arpa or estimate_arpa(Path(folder), options.words, options.prune)
        print(f"ARPA file: {arpa.stat().st_size / 1e6:,.0f} MB", flush=True)
        for label in ("kenlm", "newaconf, the first time", "newaconf, from the cache"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh_process:
                fresh_process.submit(load, label, arpa).result()
        cached = sum(path.stat().st_size for path in Path(folder).rglob("*.tables"))
        print(f"Cache: {cached / 1e6:,.0f} MB")


if __name__ == "__main__":
    main()
