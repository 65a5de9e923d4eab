"""A training manifest from a model's own transcripts, and an account of what the filters dropped."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field

from newaconf.data import (
    DROPPED_SUFFIX,
    Utterance,
    audio_filepath,
    check_manifest_output,
    gather_utterances,
    measure_in_threads,
    overlapping,
    read_manifest,
    seconds_or_error,
)
from newaconf.decode import RESULT_FIELDS, Transcript
from newaconf.inference import Recognizer, as_recognizer
from newaconf.model import MAX_CLIP_SECONDS, CtcModel, Head, PrecisionSetting
from newaconf.text import normalise
from newaconf.utils import settings
from newaconf.utils.files import StrPath, StrPaths, as_paths, check_writable, to_json_lines, write_outputs

logger = logging.getLogger(__name__)

# The filters, in the order in which they apply. A clip counts under the first that it fails.
_REASONS = ("unreadable", "excluded", "too_long", "too_few_words", "low_confidence")
# What an input row may hold from an earlier run.
_STALE_FIELDS = ("pred_text", "confidence", "reason", *RESULT_FIELDS)


@dataclass(frozen=True)
class Amount:
    clips: int
    hours: float


@dataclass(frozen=True)
class PseudoLabelReport:
    """How much came in, how much each filter dropped, and how much was kept."""

    input: Amount
    dropped: dict[str, Amount]
    kept: Amount

    def table(self) -> str:
        lost = {f"- {reason.replace('_', ' ')}": amount for reason, amount in self.dropped.items()}
        rows = {"Input": self.input, **lost, "Kept": self.kept}
        lines = [f"{name:<16}{each.clips:>9,}{each.hours:>10.3f}\n" for name, each in rows.items()]
        return f"{'Clips':>25}{'Hours':>10}\n" + "".join(lines)


def write_pseudo_labels(
    model: StrPath | Recognizer,
    inputs: StrPaths,
    output: StrPath,
    *,
    max_seconds: float = 15.0,
    min_words: int = 2,
    min_confidence: float = 0.7,
    exclude: StrPaths = (),
    head: Head | None = None,
    language: str | None = None,
    batch_size: int = 32,
    device: str | None = None,
    precision: PrecisionSetting = "auto",
    overwrite: bool = False,
) -> PseudoLabelReport:
    """Transcribe audio files, folders or manifests, and write the confident clips to the manifest `output`.

    The other clips go to a `.dropped.jsonl` beside it, each with its reason. A clip that shares audio with
    one of the manifests in `exclude` is always dropped.
    """
    limits = _Limits(max_seconds, min_words, min_confidence)
    output = Path(output)
    dropped_file = output.with_suffix(DROPPED_SUFFIX)
    check_manifest_output(output, overwrite=overwrite)
    check_writable(dropped_file, overwrite=overwrite)
    utterances = gather_utterances(inputs, output.parent)
    held_out = [each.clip for path in as_paths(exclude) for each in read_manifest(path, require_text=False)]
    recognizer = as_recognizer(model, language=language, device=device, precision=precision)
    recognizer.model.as_a(CtcModel, "Filtering by confidence")

    # The filters that need no model come first, so that only the clips which pass them are transcribed.
    candidates = _filter_audio(utterances, overlapping([each.clip for each in utterances], held_out), limits)
    passed = [each for each in candidates if not each.reason]
    clips = [each.utterance.clip for each in passed]
    # The confidence that is asked for is that of greedy decoding.
    transcripts = recognizer.transcribe(clips, head=head, lm=False, batch_size=batch_size)
    for candidate, transcript in zip(passed, transcripts, strict=True):
        _filter_transcript(candidate, transcript, limits)

    kept = [each for each in candidates if not each.reason]
    dropped = [each for each in candidates if each.reason]
    contents = {dropped_file: _manifest(dropped, output.parent), output: _manifest(kept, output.parent)}
    write_outputs(contents, overwrite=overwrite)
    if not kept:
        logger.warning("No clip was kept, so %s is empty. %s says why.", output, dropped_file)
    lost = {reason: _amount([each for each in dropped if each.reason == reason]) for reason in _REASONS}
    return PseudoLabelReport(_amount(candidates), lost, _amount(kept))


@settings.section
class _Limits:
    max_seconds: Annotated[float, Field(gt=0, le=MAX_CLIP_SECONDS)]
    min_words: settings.PositiveInt
    min_confidence: settings.Share


@dataclass
class _Candidate:
    """A clip on its way through the filters. It has a `reason` once one of them has dropped it."""

    utterance: Utterance
    seconds: float | None
    reason: str | None = None
    error: str | None = None
    transcript: Transcript | None = None


def _filter_audio(utterances: list[Utterance], excluded: list[bool], limits: _Limits) -> list[_Candidate]:
    lengths = measure_in_threads(seconds_or_error, [each.clip for each in utterances])
    candidates = []
    for utterance, length, is_excluded in zip(utterances, lengths, excluded, strict=True):
        if isinstance(length, str):
            logger.warning("%s: %s", utterance.clip, length)
            candidates.append(_Candidate(utterance, utterance.duration, "unreadable", error=length))
            continue
        seconds, reason = round(length, 3), None
        if is_excluded:
            reason = "excluded"
        elif seconds > limits.max_seconds:
            reason = "too_long"
        candidates.append(_Candidate(utterance, seconds, reason))
    return candidates


def _filter_transcript(candidate: _Candidate, transcript: Transcript, limits: _Limits) -> None:
    if transcript.error:
        candidate.reason, candidate.error = "unreadable", transcript.error
        return
    candidate.transcript = transcript
    if len(normalise(transcript.text).split()) < limits.min_words:  # A danda is not a word.
        candidate.reason = "too_few_words"
    elif (transcript.confidence or 0) < limits.min_confidence:
        candidate.reason = "low_confidence"


def _manifest(candidates: Sequence[_Candidate], folder: Path) -> bytes:
    """Return the content of a manifest in `folder`. Each row keeps the fields that it came with."""
    rows = []
    for candidate in candidates:
        row = {key: value for key, value in candidate.utterance.row.items() if key not in _STALE_FIELDS}
        row["audio_filepath"] = audio_filepath(candidate.utterance.clip.path, folder)
        if transcript := candidate.transcript:
            row |= {"text": transcript.text, "confidence": transcript.confidence, "model_labelled": True}
        details = {"duration": candidate.seconds, "reason": candidate.reason, "error": candidate.error}
        rows.append(row | {key: value for key, value in details.items() if value is not None})
    return to_json_lines(rows).encode(errors="surrogateescape")


def _amount(candidates: Sequence[_Candidate]) -> Amount:
    return Amount(len(candidates), math.fsum(each.seconds or 0 for each in candidates) / 3600)
