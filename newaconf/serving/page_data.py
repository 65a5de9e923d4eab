"""What the page gets for a recording: its transcript, the files to download, and each segment's sound.

The page holds all of it, so the server keeps nothing. It also plays whatever format newaconf can read.
"""

import base64
import io
from pathlib import Path
from typing import Any

import soundfile

from newaconf.audio import Samples
from newaconf.audio.segmentation import Window, read_windows
from newaconf.formats import Segment, to_eaf, to_srt
from newaconf.serving.worker import Result
from newaconf.utils.progress import track

DOUBTFUL = 0.5  # A word with less confidence than this is marked.
_SOUND_RATE = 16_000


def page_messages(result: Result) -> list[dict[str, Any]]:
    """A message for each segment, and a last one with the files."""
    segments = result.transcript.segments
    windows = [Window(each.start, each.start, each.end, each.end) for each in segments]
    sounds = track(read_windows(result.recording, _SOUND_RATE, windows), "Preparing playback", len(windows))
    messages = [{"segment": _segment(*each)} for each in zip(segments, sounds, strict=True)]
    return [*messages, {"done": {"files": _files(result), "warnings": result.warnings}}]


def _segment(segment: Segment, samples: Samples) -> dict[str, Any]:
    """Every browser plays FLAC, and it takes a twentieth of MP3's time to encode."""
    sound = io.BytesIO()
    soundfile.write(sound, samples, _SOUND_RATE, format="FLAC")
    words = [(word.text, word.confidence < DOUBTFUL) for word in segment.words] or [(segment.text, False)]
    encoded = base64.b64encode(sound.getvalue()).decode()
    return {"start": segment.start, "speaker": segment.speaker, "words": words, "sound": encoded}


def _files(result: Result) -> dict[str, dict[str, str]]:
    segments, recording = result.transcript.segments, Path("/", result.recording.name)
    eaf = to_eaf(segments, recording, "/")  # With both in the root folder, the link is the name alone.
    contents = {".txt": result.transcript.to_text(), ".srt": to_srt(segments), ".eaf": eaf}
    return {suffix: {"name": recording.stem + suffix, "content": text} for suffix, text in contents.items()}
