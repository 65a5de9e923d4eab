"""Transcribing long recordings, made of slr43's clips.

`accuracy` compares a recording with its clips, cut at their true ends, and `short-files` does so for files of
a few sentences. `not-speech` counts the words that are written for noise and music. `coverage` is how much of
real, annotated speech the segments hold. `cost` is what the VAD adds to short clips. `scale` gives the time
and peak memory of the command, on Linux, for a model of NepConformer's size with random weights.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from joined import RATE, at_level, hum, insects, tone, write_joined
from slr43 import SHARED

import newaconf
from newaconf.audio import Clip, Samples, read_audio
from newaconf.audio.segmentation import cut_at_pauses
from newaconf.data import Utterance, read_manifest
from newaconf.decode import Transcript, decode_greedily
from newaconf.inference import Recognizer
from newaconf.model import ConformerConfig, ConformerModel, save_model
from newaconf.port import open_model
from newaconf.scoring import score

CHECKPOINT = SHARED / "checkpoints/nemo3/small.nemo"
NOT_SPEECH = SHARED / "data/not-speech"
LOUD_DB = 20  # Transcribed stretches hold pauses too. What comes within this of a stretch's peak is not one.


def conditions() -> dict[str, dict[str, Any]]:
    def under(sound: Samples, decibels: float) -> dict[str, Any]:
        return {"background": at_level(sound, decibels), "snr": 60}

    def answered(decibels: float, pause: float) -> dict[str, Any]:
        return {"gains": (0, decibels), "pauses": (pause, pause), "snr": 70}

    rain, music = (read_audio(Clip(NOT_SPEECH / f"{name}.opus"), RATE) for name in ("rain", "music-jazz"))
    return {
        "noise at -30 dB": {},
        "noise at -15 dB": {"snr": 15},
        "no pauses added": {"pauses": (0, 0)},
        "a 4 kHz tone at 0 dB": under(tone(4000), 0),
        "a 1 kHz tone at +20 dB": under(tone(1000), 20),
        "insects at 0 dB": under(insects(3500, 6000), 0),
        "50 Hz hum at +6 dB": under(hum(50), 6),
        "60 Hz hum at +15 dB": under(hum(60), 15),
        "rain at -5 dB": under(rain, -5),
        "music at -5 dB": under(music, -5),
        "every other sentence at -30 dB, after 0.3 s": answered(-30, 0.3),
        "every other sentence at -35 dB, after 0.3 s": answered(-35, 0.3),
        "every other sentence at -30 dB, with no pause added": answered(-30, 0),
    }


def uncut(asr: Recognizer, clips: list[Any]) -> list[Transcript]:
    """With no VAD, so that one that is deaf cannot lower the mark."""
    return asr.map_encoded(clips, partial(decode_greedily, asr.model, asr.model.default_head), RATE)


def accuracy(folder: Path, asr: Recognizer, utterances: list[Utterance], only: str) -> None:
    path = folder / "joined.wav"
    print("| Recording | CER of its clips | CER | Words of its clips | Words |")
    for name, condition in conditions().items():
        if not re.search(only, name):
            continue
        truth = write_joined(path, utterances, **condition)
        clips = uncut(asr, [Clip(path, each.start, each.end - each.start) for each in truth])
        texts = " ".join(each.text for each in clips), asr.transcribe(path, lm=False).text
        rates = [f"{score([' '.join(each.text for each in truth)], [text]).cer:.2f}" for text in texts]
        print(f"| {name} | {' | '.join([*rates, *(str(len(text.split())) for text in texts)])} |", flush=True)


def short_files(folder: Path, asr: Recognizer, utterances: list[Utterance]) -> None:
    path = folder / "joined.wav"
    print("| Sentences in a file | Pause | CER of its clips | CER in one piece | CER |")
    for count, pause in ((2, 0.0), (2, 0.3), (3, 1.0), (5, 0.3)):
        references, texts = [], []
        for first in range(0, len(utterances), count):
            truth = write_joined(path, utterances[first : first + count], pauses=(pause, pause))
            whole, *clips = uncut(asr, [path, *(Clip(path, s.start, s.end - s.start) for s in truth)])
            references.append(" ".join(each.text for each in truth))
            texts.append(
                (" ".join(each.text for each in clips), whole.text, asr.transcribe(path, lm=False).text)
            )
        rates = (f"{score(references, hypotheses).cer:.2f}" for hypotheses in zip(*texts, strict=True))
        print(f"| {count} | {pause:g} s | {' | '.join(rates)} |", flush=True)


def not_speech(asr: Recognizer) -> None:
    words = {
        path.stem: len(asr.transcribe(path, lm=False).text.split())
        for path in sorted(NOT_SPEECH.glob("*.opus"))
    }
    print(f"{sum(words.values())} words: {words}")


def coverage() -> None:
    limbu = [each.clip for path in (SHARED / "data/limbu").glob("*.jsonl") for each in read_manifest(path)]
    rttm = (line.split() for line in (SHARED / "data/meetings/turns.rttm").read_text().splitlines())
    turns = [Clip(SHARED / f"data/meetings/{row[1]}.opus", float(row[3]), float(row[4])) for row in rttm]
    print(
        "| Recordings | Stretches | Wholly missed | Their time in segments | Their loud frames in segments |"
    )
    for name, stretches in {"Limbu": limbu, "meetings": turns}.items():
        found, loud = [], []
        for path in {each.path for each in stretches}:
            samples = read_audio(Clip(path), RATE)
            powers = np.square(samples[: len(samples) // 160 * 160]).reshape(-1, 160).mean(1)
            kept = np.zeros(len(powers), bool)
            for segment in cut_at_pauses(Clip(path), 15):
                kept[frames_of(segment)] = True
            for frames in (frames_of(each) for each in stretches if each.path == path):
                found.append(kept[frames])
                loud.append(kept[frames][powers[frames] > powers[frames].max() / 10 ** (LOUD_DB / 10)])
        shares = " | ".join(f"{100 * np.concatenate(each).mean():.1f}" for each in (found, loud))
        print(f"| {name} | {len(found)} | {sum(not each.any() for each in found)} | {shares} |")


def frames_of(clip: Clip) -> slice:
    """Of 10 ms."""
    return slice(round(100 * clip.offset), round(100 * (clip.offset + clip.duration)))


def cost(asr: Recognizer, utterances: list[Utterance]) -> None:
    clips = [each.clip for each in utterances]
    full_size = Recognizer(ConformerModel(ConformerConfig(), asr.model.tokenizer), "cpu", "fp32")
    print("| Model | Clips | CPU seconds with no VAD | With it |")
    for name, model, some in (("small", asr, clips), ("full-size", full_size, clips[:16])):
        seconds = [[], []]
        for _ in range(3):
            for taken, run in zip(seconds, (partial(uncut, model), model.transcribe), strict=True):
                start = time.process_time()
                run(some)
                taken.append(time.process_time() - start)
        print(f"| {name} | {len(some)} | {min(seconds[0]):.2f} | {min(seconds[1]):.2f} |", flush=True)


def scale(folder: Path) -> None:
    save_model(ConformerModel(ConformerConfig(), open_model(CHECKPOINT).tokenizer), folder / "model")
    print("| Hours | Seconds | Peak, GB |")
    for hours in (0.3, 3):
        write_joined(folder / "joined.flac", read_manifest(SHARED / "data/slr43/train.jsonl"), hours=hours)
        command = [sys.executable, "-m", "newaconf", "transcribe", "model", "joined.flac", "--device", "cpu"]
        command += ["--precision", "fp32"]
        start = time.perf_counter()
        _, status, usage = os.wait4(subprocess.Popen([*command, "-o", f"{hours}.eaf"], cwd=folder).pid, 0)
        assert status == 0
        print(f"| {hours} | {time.perf_counter() - start:.0f} | {usage.ru_maxrss / 1e6:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "which", choices=["accuracy", "short-files", "not-speech", "coverage", "cost", "scale"]
    )
    parser.add_argument("--model", type=Path, default=CHECKPOINT)
    parser.add_argument("--split", default="test")
    parser.add_argument("--only", default="", help="A pattern for the names of the recordings.")
    options = parser.parse_args()
    asr = newaconf.load(options.model, language="ne", device="cpu")
    utterances = read_manifest(SHARED / f"data/slr43/{options.split}.jsonl")
    with tempfile.TemporaryDirectory() as scratch:
        {
            "accuracy": partial(accuracy, Path(scratch), asr, utterances, options.only),
            "short-files": partial(short_files, Path(scratch), asr, utterances[::2]),
            "not-speech": partial(not_speech, asr),
            "coverage": coverage,
            "cost": partial(cost, asr, utterances),
            "scale": partial(scale, Path(scratch)),
        }[options.which]()


if __name__ == "__main__":
    main()
