"""Make the pictures in the docs from what newaconf writes for the demo's synthetic speech.

It needs `make demo`, and Debian's chromium, praat and fonts-noto-core:
    python docs/images/make.py [exp/demo]
"""

import argparse
import io
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import soundfile
from PIL import Image, ImageOps

from newaconf import load, plot, transcribe
from newaconf.data.manifest import read_manifest

HERE = Path(__file__).resolve().parent
TEST = HERE.parents[1] / "recipes/newari/demo/newari/test.jsonl"
PAUSE_SECONDS = 1.6  # Long enough for each short sentence to be a segment of its own.
SHOWN_SECTIONS = ("Kinds of error", "Utterances")

PRAAT_SCRIPT = """
sound = Read from file: "story.wav"
draft = Read from file: "story.TextGrid"
tiers = Get number of tiers
Helvetica
Font size: 10
Select outer viewport: 0, 12, 0, 3.6
selectObject: sound, draft
Draw: 1.4, 7.4, "yes", "no", "yes"
selectObject: draft
for tier to tiers
    name$ = Get tier name: tier
    Text special: 7.45, "left", -0.75 - tier / 2, "half", "Helvetica", 10, "0", name$
endfor
Select outer viewport: 0, 13, 0, 3.6
Save as 300-dpi PNG file: "draft.png"
"""


def run(folder: Path, *command: str | Path) -> None:
    subprocess.run(command, cwd=folder, check=True)


def newaconf(folder: Path, *arguments: str | Path) -> None:
    run(folder, sys.executable, "-m", "newaconf", *arguments)


def draw_draft(demo: Path, folder: Path) -> Path:
    """Join the test sentences with pauses, transcribe them, and have Praat draw the start of the draft."""
    audio, rate = soundfile.read(TEST.with_suffix(".opus"))
    parts = []
    for utterance in read_manifest(TEST):
        start, length = round(utterance.clip.offset * rate), round(utterance.clip.duration * rate)
        parts += [np.zeros(round(PAUSE_SECONDS * rate)), audio[start : start + length]]
    soundfile.write(folder / "story.wav", np.concatenate(parts), rate)
    language_model = demo / "lm/words.arpa"
    newaconf(
        folder, "transcribe", demo / "model", "story.wav", "--lm", language_model, "-o", "story.TextGrid"
    )
    (folder / "draw.praat").write_text(PRAAT_SCRIPT, encoding="utf-8")
    run(folder, "praat", "--run", "draw.praat")
    return folder / "draft.png"


def photograph_report(demo: Path, folder: Path) -> Path:
    """Take a screenshot of the error report, with only two of its sections and three of its utterances."""
    newaconf(folder, "transcribe", demo / "model", TEST, "-o", "test.jsonl")
    newaconf(folder, "analyze", "test.jsonl", "-o", "report.html")
    heading, *sections = re.split("(?=<h2>)", (folder / "report.html").read_text(encoding="utf-8"))
    shown = [each for each in sections if each.removeprefix("<h2>").startswith(SHOWN_SECTIONS)]
    style = "<style>article:nth-of-type(n + 4) { display: none; }</style>"
    (folder / "shown.html").write_text("".join([heading, style, *shown]), encoding="utf-8")
    # Chromium's sandbox does not start for root, as in a container. The page is the one written above.
    options = ["--headless", "--no-sandbox", "--window-size=860,1500", "--force-device-scale-factor=1.5"]
    run(folder, "chromium", *options, "--screenshot=report.png", "shown.html")
    return folder / "report.png"


def draw_plots(demo: Path, folder: Path) -> Path:
    """Put the spectrogram of a clear test sentence above the demo's training curves and its confusions."""
    asr = load(demo / "model")
    clips = [utterance.clip for utterance in read_manifest(TEST) if len(utterance.text.split()) >= 5]
    clip = max(clips, key=lambda each: asr.transcribe(each).confidence)
    transcribe(asr, TEST, folder / "greedy.jsonl", lm=False)
    figures = [
        plot.spectrogram(clip, asr.transcribe(clip)),
        plot.training_curves(
            {"Nepali, from scratch": demo / "source", "Newari, fine-tuned": demo}, "dev_cer"
        ),
        plot.confusions(folder / "greedy.jsonl", top=6),
    ]
    above, left, right = (Image.open(io.BytesIO(plot.to_png(figure))) for figure in figures)
    top = above.height + 20
    picture = Image.new("RGB", (above.width, top + max(left.height, right.height)), "white")
    for part, corner in ((above, (0, 0)), (left, (0, top)), (right, (above.width - right.width, top))):
        picture.paste(part, corner)
    picture.save(folder / "plots.png")
    return folder / "plots.png"


def save_small(source: Path, name: str, width: int) -> None:
    """Trim the white margins, and save the picture at most this wide and with few colours."""
    picture = Image.open(source).convert("RGB")
    picture = ImageOps.expand(picture.crop(ImageOps.invert(picture).getbbox()), border=24, fill="white")
    picture.thumbnail((width, picture.height), Image.Resampling.LANCZOS)
    picture.quantize(128, Image.Quantize.FASTOCTREE).save(HERE / name, optimize=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("demo", nargs="?", type=Path, default=Path("exp/demo"))
    demo = parser.parse_args().demo.resolve()
    with tempfile.TemporaryDirectory() as folder:
        save_small(draw_draft(demo, Path(folder)), "draft-tiers.png", width=1400)
        save_small(photograph_report(demo, Path(folder)), "error-report.png", width=1000)
        save_small(draw_plots(demo, Path(folder)), "plots.png", width=1100)


if __name__ == "__main__":
    main()
