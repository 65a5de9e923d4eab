"""Manifests: JSON Lines with a row for each utterance, as NeMo writes them."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path, PureWindowsPath
from typing import Any

from newaconf.audio import Clip, is_recording
from newaconf.data.rows import ListedRow, clips_of, find_cells, parse_label, parse_seconds
from newaconf.formats import PathSpeller, as_stored, files_under
from newaconf.utils.errors import UserError
from newaconf.utils.files import (
    StrPath,
    StrPaths,
    as_paths,
    check_writable,
    file_sha256,
    numbered_lines,
    parse_json,
)

MANIFEST_SUFFIXES = (".jsonl", ".json")
DROPPED_SUFFIX = ".dropped.jsonl"  # Beside a manifest, this lists the rows that a command left out of it.

TRAIN = "train"
SPLITS = (TRAIN, "dev", "test")
SKIPPED = "skipped.jsonl"
# What `prepare` writes, in order. The first marks a prepared folder, and the last marks a finished one.
PREPARED_FILES = (SKIPPED, "test.jsonl", "dev.jsonl", "train.jsonl")

ManifestRow = dict[str, Any]


@dataclass(frozen=True)
class Utterance:
    """A clip and what is said in it. `row` is the manifest's row as it was written."""

    clip: Clip
    text: str = ""
    duration: float | None = None
    speaker: str | None = None
    row: Mapping[str, Any] = field(default_factory=dict, compare=False)


# Reading


def read_manifest(path: StrPath, *, require_text: bool = True) -> list[Utterance]:
    """Return the utterances of a manifest, in order. Their audio paths are taken from its folder."""
    folder = Path(path).parent
    rows = [_listed_row(row, folder, where) for where, row in read_rows(path)]
    utterances = []
    for listed, clip in zip(rows, clips_of(rows, may_be_cut_already=True), strict=True):
        row, where = listed.cells, listed.where
        text = text_field(row, "text", where) if require_text or row.get("text") is not None else ""
        duration = clip.duration
        if duration is None and row.get("duration") is not None:
            duration = parse_seconds(row["duration"], f'{where}: "duration"')
        if text:
            clip = replace(clip, is_utterance=True)
        utterances.append(Utterance(clip, text, duration, parse_label(listed.value("speaker")), row))
    return utterances


def read_transcribed(path: StrPath, purpose: str) -> list[Utterance]:
    """Read a manifest that must have some text. `purpose` ends the message if it has none."""
    utterances = read_manifest(path)
    if not any(utterance.text.strip() for utterance in utterances):
        raise UserError(f"{path} has no transcripts to {purpose}.")
    return utterances


def read_sentences(path: StrPath) -> list[str]:
    """Return the transcripts of a manifest, or the lines of a text file."""
    if is_manifest(path):
        return [text_field(row, "text", where) for where, row in read_rows(path)]
    return [line for _, line in numbered_lines(Path(path))]


def gather_utterances(inputs: StrPaths, output_folder: StrPath) -> list[Utterance]:
    """Return the clips of a mixture of audio files, folders of them and manifests, in order.

    A manifest's rows stay as they are. An audio file gets a row that finds it from `output_folder`.
    """
    utterances, speller, folder = [], PathSpeller(), Path(output_folder)
    for source in as_paths(inputs):
        if is_manifest(source) and not source.is_dir():
            utterances += read_manifest(source, require_text=False)
            continue
        paths = sorted(filter(is_recording, files_under(source))) if source.is_dir() else [source]
        if not paths:
            raise UserError(f"{source} holds no audio files, such as WAV, FLAC, MP3, Opus or M4A.")
        for path in paths:
            written = str(path) if path.is_absolute() else speller.relative(path, folder)
            utterances.append(Utterance(Clip(path), row={"audio_filepath": written}))
    return utterances


def read_rows(path: StrPath) -> Iterator[tuple[str, ManifestRow]]:
    """Yield each row of a JSON Lines file, after its `file:line` for messages."""
    for number, line in numbered_lines(Path(path)):
        where = f"{path}:{number}"
        try:
            row = parse_json(line)
        except json.JSONDecodeError as error:
            message = f"{where}: not valid JSON ({error.msg}). Write one object on each line."
            raise UserError(message) from None
        if not isinstance(row, dict):
            raise UserError(
                f"{where}: not a JSON object. Write one object on each line, with no list around."
            )
        yield where, row


def text_field(row: Mapping[str, Any], key: str, where: str) -> str:
    """Return a string that every row must have."""
    if isinstance(row.get(key), str):
        return row[key]
    if key not in row:
        for name in row:
            if name.strip().lower() == key:
                raise UserError(f'{where}: "{name}" must be written "{key}". Rename it in every row.')
    problem = "not a string" if key in row else "missing"
    raise UserError(f'{where}: "{key}" is {problem}. Every row needs one, written as "{key}": "...".')


def row_clip(row: Mapping[str, Any], folder: StrPath, where: str) -> Clip:
    """Return the audio of a row whose manifest is in `folder`.

    `duration` cuts a clip out of its file only beside a start. Alone it is a note of the file's
    length, often a rounded one, and the whole file is read.
    """
    return clips_of([_listed_row(row, Path(folder), where)], may_be_cut_already=True)[0]


def row_speaker(row: Mapping[str, Any]) -> str | None:
    return parse_label(row.get(find_cells(row).get("speaker", "speaker")))


def _listed_row(row: Mapping[str, Any], folder: Path, where: str) -> ListedRow:
    return ListedRow(where, as_stored(folder, text_field(row, "audio_filepath", where)), row)


def is_manifest(path: StrPath) -> bool:
    return Path(path).name.lower().removesuffix(".gz").endswith(MANIFEST_SUFFIXES)


def check_prepare_finished(folder: StrPath) -> None:
    """Refuse a folder in which `prepare` was killed between its first file and its last."""
    first, last = PREPARED_FILES[0], PREPARED_FILES[-1]
    if Path(folder, first).exists() and not Path(folder, last).exists():
        raise UserError(f"{folder} has no {last}: `newaconf prepare` did not finish. Run it again.")


# Writing


def check_manifest_output(path: StrPath, *, overwrite: bool) -> None:
    """Fail before long work whose result could not be kept, or would not be read as a manifest."""
    if Path(path).suffix.lower() not in MANIFEST_SUFFIXES:
        raise UserError(f"The output is a manifest, so give {path} a name that ends in .jsonl.")
    check_writable(Path(path), overwrite=overwrite)


def audio_filepath(path: StrPath, folder: StrPath) -> str:
    """Return the name by which a manifest in `folder` finds an audio file."""
    return PathSpeller().relative(Path(path), Path(folder))


def with_path_from(folder: StrPath, utterance: Utterance) -> Utterance:
    """Return the utterance with a row that finds its audio from `folder`. A path that does so is kept."""
    path, written = utterance.clip.path, utterance.row["audio_filepath"]
    if PureWindowsPath(written).anchor:  # The path is absolute, on one system or another.
        return utterance
    with suppress(ValueError):  # A path with a null byte.
        if os.path.realpath(as_stored(Path(folder), written)) == os.path.realpath(path):
            return utterance
    return replace(utterance, row={**utterance.row, "audio_filepath": audio_filepath(path, folder)})


def channel_field(clip: Clip) -> dict[str, int]:
    """Return the field for a clip's channel. It is not "channel", which other toolkits count from 0 or A."""
    return {} if clip.channel is None else {"audio_channel": clip.channel}


def fingerprint(utterances: Sequence[Utterance]) -> str:
    """Return a hash of the texts and the audio, which stays the same wherever their files are moved."""

    @cache
    def audio_hash(path: Path) -> str | None:
        with suppress(OSError, ValueError):
            return file_sha256(path)
        return None

    digest = hashlib.sha256()
    for utterance in utterances:
        clip = utterance.clip
        facts = [utterance.text, audio_hash(clip.path), clip.offset, clip.duration]
        digest.update(json.dumps([*facts, *channel_field(clip).values()]).encode())
    return digest.hexdigest()
