"""CPU time and peak memory of the commands, from a tiny input to ten times a usual one.

A usual corpus has 6,000 rows of TEXT's sentences, each with 0.1 s of synthetic noise as its audio, so the
time that real audio takes to decode is left out. The hypotheses are the references with a tenth of their
characters changed. At ten times the size, each further copy of a sentence has its words shuffled, so there
are new n-grams but no new words. With --model and --clip, the commands that run a model are timed as well.
Run on Linux: python benchmarks/scale.py TEXT... [--model CHECKPOINT --clip AUDIO]
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import wave
from collections.abc import Iterable
from pathlib import Path

from newaconf.utils.files import numbered_lines, to_json_lines

ROWS = 6_000
SCALES = (0.01, 1, 10)
SEGMENTS, SEGMENT_SECONDS = 3_000, 0.3
LONG_ROW_WORDS = 9_000  # About an hour of speech.
ROW_WORDS = range(3, 21)
SPEAKERS = 18
ERROR_RATE = 0.1
RATE = 16_000

COMMANDS = {
    "prepare": "prepare corpus data",
    "stats": "stats data",
    "tokenizer": "tokenizer data/train.jsonl tokenizer.model --size 256",
    "score": "score hyp.jsonl",
    "analyze": "analyze hyp.jsonl -o report.html --train data/train.jsonl --audio-dir corpus",
    "lm": "lm data/train.jsonl text.txt -o lm.arpa --dev data/dev.jsonl --exclude data/test.jsonl",
}
OTHER_SHAPES = {
    "`prepare`, one recording": "prepare segments.jsonl data",
    "`prepare`, its boundaries moved": "prepare moved.jsonl data --overwrite",
    "`score`, one long row": "score long.jsonl",
    "`analyze`, one long row": "analyze long.jsonl -o report.html",
}
WITH_A_MODEL = {
    "`convert`": "convert {model} model",
    "`segment`": "segment {clip} -o clip.jsonl",
    "`transcribe`": "transcribe model {clip} -o clip.txt",
    "`align`": "align model {clip} clip.txt -o aligned.jsonl",
    "`search`": "search model {clip} --words clip.txt",
}
# The kernel counts a parent's memory in its child's peak, so each command is started by a small process.
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6)
"""


def resized(sentences: list[str], scale: float, chance: random.Random) -> list[str]:
    if scale < 1:
        return sentences[: round(scale * len(sentences))]
    split = [sentence.split() for sentence in sentences]
    return sentences + [" ".join(chance.sample(words, len(words))) for words in split * round(scale - 1)]


def with_errors(text: str, chance: random.Random) -> str:
    return "".join(
        chance.choice(("", chance.choice(text))) if chance.random() < ERROR_RATE else character
        for character in text
    )


def write_noise(path: Path, seconds: float, chance: random.Random) -> None:
    with wave.open(str(path), "wb") as noise:
        noise.setparams((1, 2, RATE, 0, "NONE", ""))
        noise.writeframes(chance.randbytes(2 * round(RATE * seconds)))


def write_inputs(folder: Path, lines: list[str], scale: float) -> None:
    chance = random.Random(0)
    sentences = chance.sample([line for line in lines if len(line.split()) in ROW_WORDS], ROWS)
    (folder / "corpus").mkdir()
    write_noise(folder / "noise.wav", 0.1, chance)
    rows, audio = [], (folder / "noise.wav").read_bytes()
    for number, text in enumerate(resized(sentences, scale, chance)):
        (folder / f"corpus/{number}.wav").write_bytes(audio)
        rows.append({"audio_filepath": f"{number}.wav", "text": text, "speaker": str(number % SPEAKERS)})
    files = {
        "corpus/all.jsonl": to_json_lines(rows),
        "hyp.jsonl": to_json_lines(row | {"pred_text": with_errors(row["text"], chance)} for row in rows),
        "text.txt": "\n".join(resized(lines, scale, chance)),
    }
    for name, content in files.items():
        (folder / name).write_text(content, "utf-8")


def write_other_shapes(folder: Path, lines: list[str]) -> None:
    """One recording of many segments and speakers, the same with each start moved, and one long row."""
    chance = random.Random(0)
    write_noise(folder / "noise.wav", (SEGMENTS + 1) * SEGMENT_SECONDS, chance)
    for name, shift in (("segments", 0), ("moved", 0.01)):
        rows = (
            {"audio_filepath": "noise.wav", "text": text, "speaker": str(number // 2)}
            | {"offset": round(number * SEGMENT_SECONDS + shift, 2), "duration": SEGMENT_SECONDS}
            for number, text in enumerate(lines[:SEGMENTS])
        )
        (folder / f"{name}.jsonl").write_text(to_json_lines(rows), "utf-8")
    text = " ".join(" ".join(lines).split()[:LONG_ROW_WORDS])
    row = {"text": text, "pred_text": with_errors(text, chance)}
    (folder / "long.jsonl").write_text(to_json_lines([row]), "utf-8")


def measure(command: str, folder: Path, **paths: Path) -> tuple[str, str]:
    """Return the CPU seconds and the megabytes of a command, whose cache is in `folder`."""
    words = [word.format(**paths) for word in command.split()]
    arguments = [sys.executable, "-c", MEASURE, sys.executable, "-m", "newaconf", *words]
    environment = os.environ | {"XDG_CACHE_HOME": str(folder / "cache")}
    done = subprocess.run(arguments, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    seconds, megabytes = map(float, done.stdout.split())
    print(f"{command}: {seconds:.1f} s, {megabytes:,.0f} MB", file=sys.stderr)
    return f"{seconds:.1f}", f"{megabytes:,.0f}"


def print_table(header: list[str], rows: Iterable[Iterable[str]]) -> None:
    print("\n|", " | ".join(header), "|\n|---|" + "--:|" * (len(header) - 1))
    for row in rows:
        print("|", " | ".join(row), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, nargs="+", help="Files with a sentence on each line.")
    parser.add_argument("--model", type=Path, help="A small NeMo checkpoint with a CTC head.")
    parser.add_argument("--clip", type=Path, help="A few seconds of speech in the model's language.")
    options = parser.parse_args()
    if bool(options.model) != bool(options.clip):
        parser.error("--model and --clip go together.")
    lines = [line for path in options.text for _, line in numbered_lines(path)]
    words = sum(len(line.split()) for line in lines)
    print(f"The usual size is {ROWS:,} rows, and {words:,} words of text.")

    by_scale = []
    for scale in SCALES:
        with tempfile.TemporaryDirectory() as folder:
            write_inputs(Path(folder), lines, scale)
            by_scale.append([measure(command, Path(folder)) for command in COMMANDS.values()])
    print_table(
        ["Command", *(f"{unit} at {scale}×" for unit in ("CPU s", "MB") for scale in SCALES)],
        (
            [f"`{name}`", *(each[unit] for unit in (0, 1) for each in figures)]
            for name, *figures in zip(COMMANDS, *by_scale, strict=True)
        ),
    )

    paths = {"model": options.model.resolve(), "clip": options.clip.resolve()} if options.model else {}
    with tempfile.TemporaryDirectory() as folder:
        write_other_shapes(Path(folder), lines)
        commands = OTHER_SHAPES | (WITH_A_MODEL if paths else {})
        rows = [[name, *measure(command, Path(folder), **paths)] for name, command in commands.items()]
    print_table(["Command", "CPU s", "MB"], rows)


if __name__ == "__main__":
    main()
