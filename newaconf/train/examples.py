"""The clips of a run, decoded once and checked before the first step."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from newaconf.audio.read import AudioError, Clip, Samples, read_audio
from newaconf.data.manifest import Utterance
from newaconf.model.network import Model
from newaconf.progress import track
from newaconf.recognizer import MAX_CLIP_SECONDS
from newaconf.text.normalise import normalise
from newaconf.train.config import TrainConfig
from newaconf.train.transducer_loss import FEWEST_FRAMES


@dataclass(frozen=True)
class Example:
    samples: Samples
    pieces: list[int]


@dataclass(frozen=True)
class Corpus:
    """`dev_audio` has None for a clip that failed. `skipped` has a manifest row and an `error` for each."""

    train: list[Example]
    dev_audio: list[Samples | None]
    dev_texts: list[str]
    skipped: list[dict[str, object]]


def load_corpus(
    train: Sequence[Utterance], dev: Sequence[Utterance], model: Model, config: TrainConfig
) -> Corpus:
    rate = model.config.frontend.sample_rate
    skipped: list[dict[str, object]] = []

    examples = []
    for utterance, audio in zip(train, _decode_all([each.clip for each in train], rate), strict=True):
        target = normalise(utterance.text, keep_punctuation=config.text.keep_punctuation)
        pieces = model.tokenizer.encode(target)
        if isinstance(audio, AudioError):
            skipped.append({**utterance.row, "split": "train", "error": str(audio)})
        elif fault := _why_untrainable(len(audio), pieces, model, config):
            skipped.append({**utterance.row, "split": "train", "error": f"{utterance.clip}: {fault}"})
        else:
            examples.append(Example(audio, pieces))

    dev_audio: list[Samples | None] = []
    for utterance, audio in zip(dev, _decode_all([each.clip for each in dev], rate), strict=True):
        if isinstance(audio, AudioError):
            skipped.append({**utterance.row, "split": "dev", "error": str(audio)})
        dev_audio.append(None if isinstance(audio, AudioError) else audio)
    return Corpus(examples, dev_audio, [utterance.text for utterance in dev], skipped)


def _why_untrainable(samples: int, pieces: Sequence[int], model: Model, config: TrainConfig) -> str | None:
    seconds = samples / model.config.frontend.sample_rate
    if not pieces:
        return "its transcript is empty once normalised"
    if not config.min_clip_seconds <= seconds <= config.max_clip_seconds:
        limits = f"{config.min_clip_seconds:g} to {config.max_clip_seconds:g}"
        return f"it lasts {seconds:.2f} s, and min_clip_seconds and max_clip_seconds allow {limits}"
    if model.transducer and not model.ctc_head:
        needed = math.ceil(len(pieces) / model.transducer.config.max_symbols)
    else:  # CTC needs a frame for each piece, and one more for a blank between a piece and its repeat.
        needed = len(pieces) + sum(first == second for first, second in pairwise(pieces))
    if model.transducer:
        needed = max(needed, FEWEST_FRAMES)
    if model.frame_count(samples) < needed:
        return f"too short for its text, which needs {needed} frames and has {model.frame_count(samples)}"
    return None


def _decode_all(clips: Sequence[Clip], sample_rate: int) -> Iterator[Samples | AudioError]:
    """Each clip's samples, or why there are none.

    Decoding in every epoch can cost as much as training a small model. So the samples go to a temporary
    file, and are mapped from there: they take no memory that the system cannot reclaim.
    """
    spans: list[slice | AudioError] = []
    end = 0
    with tempfile.TemporaryFile() as store:
        for clip in track(clips, "Reading audio"):
            try:
                samples = read_audio(clip, sample_rate, MAX_CLIP_SECONDS)
            except AudioError as error:
                spans.append(error.with_traceback(None))
                continue
            store.write(samples.tobytes())
            spans.append(slice(end, end := end + len(samples)))
        store.flush()
        stored = np.memmap(store, np.float32, "r+") if end else np.zeros(0, np.float32)
    return (span if isinstance(span, AudioError) else stored[span] for span in spans)
