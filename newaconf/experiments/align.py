"""A training manifest from a long recording and its transcript, and an account of what did not match."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from newaconf.audio.read import Clip
from newaconf.data.manifest import audio_filepath, check_manifest_output, is_manifest
from newaconf.decode.alignment.clips import AlignedClip, align_words
from newaconf.experiments.listen import listen
from newaconf.experiments.pseudo_label import dropped_path
from newaconf.files import check_writable, to_json_lines, write_outputs
from newaconf.progress import progress_bar
from newaconf.recognizer import MAX_CLIP_SECONDS, Recognizer
from newaconf.settings import require
from newaconf.text.passage import read_words

MIN_SCORE = 0.1
REASONS = ("low_score", "words_not_found", "unchecked", "too_long", "untranscribed")

Row = dict[str, Any]


@dataclass(frozen=True)
class Aligned:
    """The rows of the manifest, and those of the file beside it, each with one of `REASONS`."""

    kept: list[Row]
    dropped: list[Row]

    @property
    def lost_text(self) -> bool:
        return any(row["text"] for row in self.dropped)

    def table(self) -> str:
        groups = {"Kept": self.kept} | {
            reason.replace("_", " ").capitalize(): [row for row in self.dropped if row["reason"] == reason]
            for reason in REASONS
        }
        lines = [f"{'Rows':>25}{'Words':>9}{'Hours':>9}\n"]
        for name, rows in groups.items():
            words = sum(len(row["text"].split()) for row in rows)
            hours = math.fsum(row.get("duration", 0) for row in rows) / 3600
            lines.append(f"{name:<16}{len(rows):>9,}{words:>9,}{hours:>9.3f}\n")
        return "".join(lines)


def align(
    recognizer: Recognizer,
    audio: str | PathLike[str],
    text: str | PathLike[str],
    output: str | PathLike[str],
    *,
    max_seconds: float = 15.0,
    min_score: float = MIN_SCORE,
    overwrite: bool = False,
) -> Aligned:
    """Write the clips that match their text to `output`, and all else to `dropped_path(output)`."""
    audio, text, output = Path(audio), Path(text), Path(output)
    require(
        1 <= max_seconds <= MAX_CLIP_SECONDS,
        f"'max_seconds' must be from 1 to {MAX_CLIP_SECONDS:g}, not {max_seconds:g}.",
    )
    require(0 <= min_score <= 1, f"'min_score' must be from 0 to 1, such as {MIN_SCORE}, not {min_score:g}.")
    require(not is_manifest(text), f"{text} is a manifest. Give the transcript as plain text.")
    check_manifest_output(output, overwrite=overwrite)
    check_writable(dropped_path(output), overwrite=overwrite)
    words = read_words(text)
    require(bool(words), f"{text} has no words to align.")

    hearing = listen(recognizer, Clip(audio))
    with progress_bar("Aligning", None):
        clips = align_words(hearing, words, max_seconds)
    aligned = judge(clips, audio_filepath(audio, output.parent), min_score)
    files = {dropped_path(output): aligned.dropped, output: aligned.kept}
    contents = {path: to_json_lines(rows).encode(errors="surrogateescape") for path, rows in files.items()}
    write_outputs(contents, overwrite=overwrite)
    return aligned


def judge(clips: Iterable[AlignedClip], filepath: str, min_score: float) -> Aligned:
    kept, dropped = [], []
    for clip in clips:
        row = _row(clip, filepath)
        if reason := clip.fault or ("low_score" if row["score"] < min_score else None):
            dropped.append(row | {"reason": reason})
        else:
            kept.append(row)
    return Aligned(kept, dropped)


def _row(clip: AlignedClip, filepath: str) -> Row:
    """Text that has no place names no audio, or else a reader would take it for the whole recording's."""
    row: Row = {}
    if clip.span:
        start, end = (round(time, 3) for time in clip.span)
        row = {"audio_filepath": filepath, "offset": start, "duration": round(end - start, 3)}
    return row | {"text": clip.text, "score": round(clip.score, 3)} | ({"line": clip.line} if clip.line else {})
