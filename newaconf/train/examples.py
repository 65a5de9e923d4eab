"""The clips of a run, each read and checked before the first step."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch

from newaconf.audio.read import AudioError, Clip
from newaconf.data.manifest import Utterance
from newaconf.progress import track
from newaconf.read_ahead import read_ahead
from newaconf.text.normalise import normalise
from newaconf.train.audio_store import AudioStore
from newaconf.train.config import TrainConfig
from newaconf.train.task import Targets, Task


@dataclass(frozen=True, slots=True)
class Example:
    clip: Clip
    seconds: float
    targets: Targets


@dataclass
class Corpus:
    """`unheard` are the texts of the dev clips that failed. `skipped` are manifest rows with an `error`."""

    audio: AudioStore
    train: list[Example] = field(default_factory=list)
    dev: list[Utterance] = field(default_factory=list)
    unheard: list[str] = field(default_factory=list)
    skipped: list[dict[str, object]] = field(default_factory=list)

    def skip(self, utterance: Utterance, split: str, error: str) -> None:
        self.skipped.append({**utterance.row, "split": split, "error": error})
        if split == "dev":
            self.unheard.append(utterance.text)


def load_corpus(
    train: Sequence[Utterance], dev: Sequence[Utterance], task: Task, audio: AudioStore
) -> Corpus:
    corpus, config = Corpus(audio), task.config
    for utterance, samples in _measure(train, audio):
        targets = task.targets(normalise(utterance.text, keep_punctuation=config.text.keep_punctuation))
        if isinstance(samples, str):
            corpus.skip(utterance, "train", samples)
        elif fault := _why_left_out(samples / audio.sample_rate, targets, config) or task.why_unfit(
            samples, targets
        ):
            corpus.skip(utterance, "train", f"{utterance.clip}: {fault}")
        else:
            corpus.train.append(Example(utterance.clip, samples / audio.sample_rate, targets))

    for utterance, samples in _measure(dev, audio):
        if isinstance(samples, str):
            corpus.skip(utterance, "dev", samples)
        elif fault := task.why_inaudible(samples):
            corpus.skip(utterance, "dev", f"{utterance.clip}: {fault}")
        else:
            corpus.dev.append(utterance)
    return corpus


def _why_left_out(seconds: float, targets: Targets, config: TrainConfig) -> str | None:
    if not len(targets):
        return "its transcript is empty once normalised"
    if not config.min_clip_seconds <= seconds <= config.max_clip_seconds:
        limits = f"{config.min_clip_seconds:g} to {config.max_clip_seconds:g}"
        return f"it lasts {seconds:.2f} s, and min_clip_seconds and max_clip_seconds allow {limits}"
    return None


def _measure(utterances: Sequence[Utterance], audio: AudioStore) -> Iterator[tuple[Utterance, int | str]]:
    """Each utterance with the number of its samples, or with the reason why it has none."""

    def measure(utterance: Utterance) -> tuple[Utterance, int | str]:
        try:
            return utterance, len(audio.read(utterance.clip))
        except AudioError as error:
            return utterance, str(error)

    return track(read_ahead(measure, utterances, torch.get_num_threads()), "Reading audio", len(utterances))
