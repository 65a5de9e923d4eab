"""What `newaconf align` keeps of right and of faulty transcripts, on short clips joined into one recording.

Run: python benchmarks/alignment.py [--model M] [--clips MANIFEST] [--pauses 0.2 1.5] [--snr 30]
With --hours 3 it measures, on Linux, the command's time and peak memory instead.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from joined import RATE, write_joined
from slr43 import SHARED

import newaconf
from newaconf.audio.levels import FRAME_RATE, frame_levels
from newaconf.audio.read import Clip, read_audio
from newaconf.data.manifest import Utterance, read_manifest, read_rows, read_sentences
from newaconf.decode.alignment.clips import Hearing, align_words
from newaconf.decode.alignment.hearing import listen
from newaconf.experiments.align import MIN_SCORE, Aligned, Row, judge
from newaconf.formats.timed import Segment
from newaconf.text.passage import split_words

FAULTS = ("swapped", "changed", "added", "removed")
FAULTY_WORDS = 2
ROUNDS = 3  # Each spoils every third line, so that a faulty line has right ones on both sides.
SOUND_DB = 30  # A clip's sound is what comes within this of its peak.


@dataclass(frozen=True)
class Recording:
    """`sounds` [clips, 2] is where each clip's sound begins and ends, inside the silence at its edges."""

    hearing: Hearing
    segments: list[Segment]
    sounds: np.ndarray

    @property
    def lines(self) -> list[str]:
        return [segment.text for segment in self.segments]

    def align(self, lines: Sequence[str]) -> Aligned:
        words = [word for number, line in enumerate(lines, 1) for word in split_words(line, number)]
        return judge(align_words(self.hearing, words, max_seconds=15), {}, MIN_SCORE)

    def verdict(self, row: Row) -> str:
        """`right` if the clip holds whole sentences, all of their sound and none of any other."""
        start, end = row["offset"], row["offset"] + row["duration"]
        touched = np.flatnonzero((self.sounds[:, 0] < end) & (self.sounds[:, 1] > start))
        spoken, text = " ".join(self.segments[each].text for each in touched), row["text"].replace("।", "")
        whole = len(touched) and start <= self.sounds[touched[0], 0] and end >= self.sounds[touched[-1], 1]
        if text == spoken:
            return "right" if whole else "wrong"
        # The true times of words are unknown, so a cut inside a sentence cannot be checked.
        return "part" if text in spoken and not whole else "wrong"


def find_sounds(utterances: Sequence[Utterance], segments: Sequence[Segment]) -> np.ndarray:
    sounds = []
    for utterance, segment in zip(utterances, segments, strict=True):
        levels = frame_levels([read_audio(utterance.clip, RATE)])
        loud = np.flatnonzero(levels > levels.max() - SOUND_DB)
        sounds.append(segment.start + np.array([loud[0], loud[-1]]) / FRAME_RATE)
    return np.array(sounds)


def transcripts(lines: list[str], others: list[str]) -> dict[str, tuple[list[str], list[str]]]:
    """Each kind of transcript, and the lines of it that were spoken."""
    third = len(lines) // 3
    page = others[:200]
    paragraphs = ["। ".join(lines[start : start + 10]) + "।" for start in range(0, len(lines), 10)]
    headed = [
        each
        for number, line in enumerate(lines)
        for each in (" ".join(page[number % len(page)].split()[:2]), line)
    ]
    skipping = [*lines[:third], *page, *lines[third:]]
    answers = [line for number, line in enumerate(lines) if number % 3]
    return {
        "a sentence on each line": (lines, lines),
        "paragraphs with dandas": (paragraphs, lines),
        "one line, no punctuation": ([" ".join(lines)], lines),
        "first third not transcribed": (lines[third:], lines[third:]),
        "every third sentence not transcribed": (answers, answers),
        "the same, in one line": ([" ".join(answers)], answers),
        "a heading before each line": (headed, lines),
        f"{len(page)} lines never spoken": (skipping, lines),
        "the same, in one line ": ([" ".join(skipping)], lines),
        "wholly wrong": (others[: len(lines)], []),
        "the same, in one line  ": ([" ".join(others[: len(lines)])], []),
    }


def report_transcripts(recording: Recording, others: list[str]) -> None:
    print("| Transcript | Spoken words kept, % | Clips | Cut in a sentence | Wrong |\n|---|---|---|---|---|")
    for name, (lines, spoken) in transcripts(recording.lines, others).items():
        kept = recording.align(lines).kept
        verdicts = [recording.verdict(row) for row in kept]
        words = sum(
            len(row["text"].split())
            for row, verdict in zip(kept, verdicts, strict=True)
            if verdict != "wrong"
        )
        share = f"{100 * words / len(' '.join(spoken).split()):.1f}" if spoken else ""
        print(
            f"| {name.strip()} | {share} | {len(kept)} | {verdicts.count('part')} | {verdicts.count('wrong')} |"
        )


def report_edges(recording: Recording) -> None:
    kept = recording.align(recording.lines).kept
    errors = []
    for row in kept:
        segment = recording.segments[row["line"] - 1]
        if row["text"] == segment.text:
            errors += [row["offset"] - segment.start, row["offset"] + row["duration"] - segment.end]
    median, high, worst = 1000 * np.percentile(np.abs(errors), (50, 95, 100))
    print(f"\nKept whole: {len(errors) // 2} of {len(recording.segments)} sentences.")
    print(f"Edge error: median {median:.0f} ms, 95th percentile {high:.0f} ms, worst {worst:.0f} ms.")
    print(f"Median score: {np.median([row['score'] for row in kept]):.2f}.\n")


def corrupt(text: str, fault: str, others: list[str], random: np.random.Generator) -> str:
    """Another sentence, or this one with a few neighbouring words changed, added or removed."""
    words, other = text.split(), others[random.integers(len(others))].split()
    if fault == "swapped":
        return " ".join(other)
    count = min(FAULTY_WORDS, len(words) - 1, len(other))
    taken = random.integers(len(other) - count + 1)
    new = [] if fault == "removed" else other[taken : taken + count]
    lost = 0 if fault == "added" else count
    place = random.integers(len(words) - lost + 1)
    return " ".join([*words[:place], *new, *words[place + lost :]])


def report_faults(recording: Recording, others: list[str]) -> None:
    """AUC is the chance that a right line outscores a faulty one."""
    print("| Fault | Faulty lines kept, % | Right lines kept, % | AUC |\n|---|---|---|---|")
    random = np.random.default_rng(0)
    for fault in FAULTS:
        outcomes: dict[bool, list[tuple[bool, float]]] = {True: [], False: []}
        for turn in range(ROUNDS):
            lines = recording.lines
            lines[turn::ROUNDS] = [corrupt(line, fault, others, random) for line in lines[turn::ROUNDS]]
            aligned = recording.align(lines)
            kept = {row["line"] for row in aligned.kept}
            scores = {row.get("line"): row["score"] for row in aligned.dropped + aligned.kept}
            for index in range(len(lines)):
                outcomes[index % ROUNDS == turn].append((index + 1 in kept, scores[index + 1]))
        faulty, right = np.array(outcomes[True]), np.array(outcomes[False])
        area = (1 + np.sign(right[:, 1, None] - faulty[:, 1]).mean()) / 2
        print(f"| {fault} | {100 * faulty[:, 0].mean():.1f} | {100 * right[:, 0].mean():.1f} | {area:.3f} |")


def report_cost(model: str, audio: Path, segments: list[Segment]) -> None:
    """The command runs in a process of its own, whose peak memory is then its alone."""
    text, output = audio.with_suffix(".txt"), audio.with_suffix(".jsonl")
    text.write_text("".join(f"{segment.text}\n" for segment in segments), encoding="utf-8")
    command = [sys.executable, "-m", "newaconf", "align", model, audio, text, "-o", output, "--device", "cpu"]
    start = time.perf_counter()
    _, _, usage = os.wait4(os.posix_spawn(sys.executable, list(map(str, command)), os.environ), 0)
    print(
        f"{segments[-1].end / 3600:.2f} hours: {time.perf_counter() - start:.0f} s, "
        f"{usage.ru_utime + usage.ru_stime:.0f} CPU s, {usage.ru_maxrss * 1024 / 1e9:.2f} GB"
    )
    pairs = [(row, segments[row["line"] - 1]) for _, row in read_rows(output)]
    astray = sum(not true.start < row["offset"] + row["duration"] / 2 < true.end for row, true in pairs)
    print(f"{len(pairs):,} clips kept from {len(segments):,} lines, {astray} of them in the wrong place")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=str(SHARED / "checkpoints/nepconformer/small.ckpt"))
    parser.add_argument("--clips", type=Path, default=SHARED / "data/slr43/test.jsonl")
    parser.add_argument("--others", type=Path, default=SHARED / "data/slr43/train.jsonl", help="Wrong text.")
    parser.add_argument("--pauses", type=float, nargs=2, default=(0.2, 1.5))
    parser.add_argument("--snr", type=float, default=30)
    parser.add_argument("--hours", type=float)
    options = parser.parse_args()
    utterances = read_manifest(options.clips)
    with tempfile.TemporaryDirectory() as folder:
        audio = Path(folder, "joined.wav")
        segments = write_joined(
            audio, utterances, pauses=options.pauses, snr=options.snr, hours=options.hours
        )
        if options.hours:
            report_cost(options.model, audio, segments)
            return
        hearing = listen(newaconf.load(options.model), Clip(audio))
    recording = Recording(hearing, segments, find_sounds(utterances, segments))
    spoken = set(recording.lines)
    others = [line for line in read_sentences(options.others) if line not in spoken]
    report_transcripts(recording, others)
    report_edges(recording)
    report_faults(recording, others)


if __name__ == "__main__":
    main()
