"""The first half of distillation: a teacher hears each recording once, and its output is kept on disk."""

import json
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from newaconf.audio import AudioError, Clip, estimate_seconds
from newaconf.audio.segmentation import Window
from newaconf.data import (
    Utterance,
    audio_filepath,
    channel_field,
    fingerprint,
    gather_utterances,
    overlapping,
    read_manifest,
    sorted_batches,
)
from newaconf.decode import Decoder, GreedyDecoder
from newaconf.inference import Lm, lm_path, load, map_encoded, map_speech
from newaconf.model import CtcModel, Encoded, pad, standardise
from newaconf.text import TAG, WORD_START
from newaconf.train.dataset import Example, Manifests, SkippedClip, TrainingData, load_training_data
from newaconf.train.distributed import Processes
from newaconf.train.tasks import Task
from newaconf.utils.errors import UserError, first_few, require
from newaconf.utils.files import StrPath, digest, file_sha256, remove_partial_files, write_atomically

logger = logging.getLogger(__name__)

_Label = tuple[float, float, str]  # A segment's start and end in its recording, and its transcript.

_LEVELS_PER_DEVIATION = 24  # States are stored in 8 bits, which then reach five deviations.
_SECONDS_AT_ONCE = 600.0  # Short clips are heard together, and the time limit is checked between such parts.


class _Heard(NamedTuple):
    """A teacher's output for a segment: what its decoder has prepared, and its states [frames, width]."""

    prepared: object
    states: NDArray[np.int8]


@dataclass(frozen=True)
class TeacherStates:
    """A teacher's stored hidden states. `places` has the file of each clip, and the tensor's name in it."""

    width: int
    frame_seconds: float
    places: dict[Clip, tuple[Path, str]]

    def read(self, clip: Clip) -> NDArray[np.float32]:
        """Return [frames, width], standardised over the clip. It has no frames if the teacher failed."""
        if clip not in self.places:
            return np.zeros((0, self.width), np.float32)
        path, name = self.places[clip]
        try:
            with safetensors.safe_open(path, "numpy") as stored:
                return stored.get_tensor(name) / np.float32(_LEVELS_PER_DEVIATION)
        except (OSError, safetensors.SafetensorError):
            raise _has_gone(path) from None


@dataclass(frozen=True)
class Teaching:
    """What `distill` adds to a training run: the teacher, what it is to label, and what it is not."""

    teacher: StrPath
    language: str | None
    lm: Lm
    recordings: list[Path]
    exclude: list[Path]


class Teacher:
    """Labels untranscribed recordings, and keeps its hidden states for those and for the transcribed clips.

    Each recording gets a file in `folder` that is named by its content and the teacher's, so a run that is
    killed or moved does not hear it again.
    """

    def __init__(self, teaching: Teaching, folder: Path, processes: Processes) -> None:
        for path in teaching.recordings:
            require(path.exists(), f"Cannot find {path}. Give audio files, folders of them or manifests.")
        self._recordings = gather_utterances(teaching.recordings, Path())
        self._excluded = [
            each.clip for path in teaching.exclude for each in read_manifest(path, require_text=False)
        ]
        recognizer = load(teaching.teacher, language=teaching.language, device=str(processes.device))
        self.model = model = recognizer.model.as_a(CtcModel, "Teaching")
        lm = lm_path(model, teaching.lm)
        search = recognizer.beam_search(teaching.lm) if lm else None
        self._decoder: Decoder = search or GreedyDecoder(model, model.default_head)
        fusion = (file_sha256(lm), repr(search.settings)) if lm and search else None
        self._fingerprint = digest([model.fingerprint(), model.tokenizer.pieces, model.default_head, fusion])
        self._folder, self._processes, self._sha256 = folder, processes, cache(file_sha256)
        self._has_stored = False
        with torch.no_grad():
            probe = model(*pad([torch.zeros(model.sample_rate)], model.device))
        self._has_intermediate = probe.intermediate is not probe.frames
        self.states = TeacherStates(self._hidden_states(probe).shape[-1], model.frame_seconds, {})

    def inputs(self) -> dict[str, object]:
        """The hashes by which a run knows that it has the same teacher and recordings as before."""
        return {
            "teacher or its language model": self._fingerprint,
            "untranscribed recordings": fingerprint(self._recordings),
            "excluded clips": fingerprint([Utterance(clip) for clip in self._excluded]),
        }

    @property
    def alphabet(self) -> str:
        """The characters that its labels may have, as a text."""
        spoken = (piece for piece in self.model.tokenizer.pieces if not TAG.fullmatch(piece))
        return " ".join(sorted(set("".join(spoken)) - {WORD_START}))

    def teach(
        self, data: TrainingData, manifests: Manifests, task: Task, deadline: float
    ) -> tuple[list[Example], list[SkippedClip]] | None:
        """Return the recordings' speech with labels, and what cannot be used. None means that time ran out.

        Speech that is in one of the manifests, or excluded, gets no label.
        """
        taken = [*(each.clip for each in (*manifests.train, *manifests.dev)), *self._excluded]
        recordings = _outside(self._recordings, [clip for clip in taken if clip == Clip(clip.path)])
        transcribed = list(dict.fromkeys(example.clip for example in data.train))
        untranscribed = list(dict.fromkeys(each.clip for each in recordings))

        self._processes.on_first(lambda: remove_partial_files(self._folder))
        errors: dict[Clip, str] = {}
        for clips, cut in ((transcribed, False), (untranscribed, True)):
            for their_errors in self._processes.gather(self._hear_missing(clips, cut, deadline)):
                if their_errors is None:
                    return None
                errors |= their_errors
        for clip in set(transcribed) - set(errors):
            self.states.places[clip] = self._path(clip, cut=False), "0"
        failed = [SkippedClip(each, "train", errors[each.clip]) for each in recordings if each.clip in errors]

        segments = self._segments([clip for clip in untranscribed if clip not in errors])
        new = _outside(segments, taken)
        labelled = [each for each in new if len(task.targets(each.text))]
        logger.info(
            "The teacher has labelled %d segments (%.2f h). Left out: %d that are transcribed or held out, "
            "and %d in which it heard no word.",
            len(labelled),
            sum(each.duration or 0 for each in labelled) / 3600,
            len(self._recordings) - len(recordings) + len(segments) - len(new),
            len(new) - len(labelled),
        )
        more = load_training_data(Manifests(labelled, manifests.dev, noise=[]), task, data.audio)
        if not more.train:
            logger.warning("The recordings add nothing. The student learns only from the transcribed clips.")
        return more.train, failed + [each for each in more.skipped if each.split == "train"]

    def _hear_missing(self, clips: Sequence[Clip], cut: bool, deadline: float) -> dict[Clip, str] | None:
        """Store this process's share of what is not stored yet. Return the errors, or None if time runs out.

        A recording is `cut` into segments of speech, and a transcribed clip is heard whole.
        """
        missing = self._processes.on_first(
            lambda: [clip for clip in clips if self._stored_labels(clip, cut) is None]
        )
        kind = "recordings" if cut else "transcribed clips"
        mine, left = self._processes.my_part(missing), len(missing)
        errors: dict[Clip, str] = {}
        for numbers in sorted_batches(list(map(estimate_seconds, mine)), _SECONDS_AT_ONCE, None):
            # A run that stored nothing would stop at the same place the next time.
            if self._has_stored and time.monotonic() >= deadline:
                return None
            logger.info("The teacher has %d of %d %s left to hear.", left, len(clips), kind)
            errors |= self._hear_and_store([mine[number] for number in numbers], cut)
            left -= len(numbers) * self._processes.count  # The other processes go about as fast.
        return errors

    def _hear_and_store(self, clips: Sequence[Clip], cut: bool) -> dict[Clip, str]:
        if cut:
            results: Iterator[Any] = map_speech(self.model, clips, self._hear)
        else:
            results = map_encoded(self.model, clips, self._hear, count=len(clips))
        errors = {}
        for result, clip in zip(results, clips, strict=True):
            if isinstance(result, AudioError):
                errors[clip] = str(result)
            elif cut:
                self._store(self._path(clip, cut), [heard for _, heard in result], self._label(result))
            else:
                self._store(self._path(clip, cut), [result], [])
        return errors

    def _hear(self, encoded: Encoded) -> list[_Heard]:
        levels = self._hidden_states(encoded) * _LEVELS_PER_DEVIATION
        states = levels.round().clamp(-127, 127).to(torch.int8)
        rows = zip(
            self._decoder.prepare(encoded), states.numpy(force=True), encoded.lengths.tolist(), strict=True
        )
        return [_Heard(prepared, row[:length].copy()) for prepared, row, length in rows]

    def _hidden_states(self, encoded: Encoded) -> Tensor:
        """An intermediate and the last layer side by side, [batch, frames, width].

        Standardising them takes away what stays the same all through a clip, such as the voice and the room.
        """
        layers = [encoded.intermediate, encoded.frames] if self._has_intermediate else [encoded.frames]
        return standardise(torch.cat(layers, -1).float(), encoded.lengths)

    @torch.no_grad()
    def _label(self, parts: Sequence[tuple[Window, _Heard]]) -> list[_Label]:
        transcripts = self._decoder.transcripts([heard.prepared for _, heard in parts])
        return [
            (window.start, window.end, each.text)
            for (window, _), each in zip(parts, transcripts, strict=True)
        ]

    def _store(self, path: Path, segments: Sequence[_Heard], labels: Sequence[_Label]) -> None:
        states = {str(number): heard.states for number, heard in enumerate(segments)}
        write_atomically(path, safetensors.numpy.save(states, {"segments": json.dumps(labels)}))
        self._has_stored = True

    def _segments(self, recordings: Sequence[Clip]) -> list[Utterance]:
        """Return the stored segments, and note where their states are. Copies of a recording count once."""
        segments, silent = [], []
        for path, recording in {self._path(clip, cut=True): clip for clip in recordings}.items():
            labels = self._stored_labels(recording, cut=True)
            if labels is None:
                raise _has_gone(path)
            if not labels:
                silent.append(str(recording))
            written = audio_filepath(recording.path, Path())
            for number, (start, end, text) in enumerate(labels):
                offset, duration = round(recording.offset + start, 6), round(end - start, 6)
                clip = replace(recording, offset=offset, duration=duration)
                self.states.places.setdefault(clip, (path, str(number)))
                row = {"audio_filepath": written, "offset": offset}
                row |= {"duration": duration, **channel_field(clip), "text": text, "model_labelled": True}
                segments.append(Utterance(clip, text, duration, row=row))
        if silent:
            logger.warning("No speech was found in %s.", first_few(silent))
        return segments

    def _stored_labels(self, clip: Clip, cut: bool) -> list[_Label] | None:
        """Return None if the file is missing, or was cut short by a copy or a power cut."""
        with (
            suppress(OSError, ValueError, safetensors.SafetensorError),
            safetensors.safe_open(self._path(clip, cut), "numpy") as stored,
        ):
            return json.loads(stored.metadata()["segments"])
        return None

    def _path(self, clip: Clip, cut: bool) -> Path:
        part = clip.offset, clip.duration, clip.channel, clip.is_utterance, cut
        return self._folder / f"{digest([self._fingerprint, self._sha256(clip.path), *part])}.safetensors"


def _outside(utterances: Sequence[Utterance], taken: Sequence[Clip]) -> list[Utterance]:
    are_taken = overlapping([each.clip for each in utterances], taken)
    return [each for each, is_taken in zip(utterances, are_taken, strict=True) if not is_taken]


def _has_gone(path: Path) -> UserError:
    return UserError(f"{path} has gone. Run again to resume.")
