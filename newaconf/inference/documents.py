"""The documents that `transcribe` makes of its inputs: their names, their clips and their content."""

import logging
import os
import re
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from newaconf.audio import Clip, is_named_as_audio, is_recording
from newaconf.data import (
    Utterance,
    channel_field,
    gather_utterances,
    is_manifest,
    seconds_or_error,
    with_path_from,
)
from newaconf.decode import Transcript
from newaconf.formats import LIST_SUFFIXES, PRAAT_OPENS, WRITERS, Draft, Segment, format_names, open_blanks
from newaconf.inference.ledger import Origin
from newaconf.utils.errors import UserError, require, suggest
from newaconf.utils.files import StrPath, check_not_read, file_sha256, to_json_lines

logger = logging.getLogger(__name__)

STANDARD_INPUT = "-"  # As an input, and as the `audio_filepath` of any audio that was not a file.
_MAX_PADDING_SECONDS = 0.25  # What an encoder may add to a recording.


class Request:
    """What to transcribe, and where to, checked for options that contradict each other.

    `output` is None for standard output. With `to_folder`, it gets a file for each recording.
    `stream` is the copy of standard input, or of bytes, that takes the place of `inputs` once it is read.
    """

    stream: Clip | None = None

    def __init__(
        self,
        inputs: Sequence[Path],
        output: StrPath | None,
        format: str | None,
        timestamps: bool,
        n_best: int,
        tiers: Sequence[str],
        channel: int | None,
        speakers: int | StrPath | None = None,
    ) -> None:
        self.inputs, self.timestamps, self.n_best = inputs, timestamps, n_best
        self.tiers, self.channel, self.speakers = tiers, channel, speakers
        self.by_speaker = by_speaker = speakers is not None
        self.output = Path(output) if output else None
        has_eaf = any(map(is_eaf, inputs))
        self.format = format = _choose_format(format, self.output or Path(), has_eaf)
        self.to_folder = names_a_folder(os.fspath(output), format) if output else False

        require(format == "jsonl" or not n_best, "--n-best needs --format jsonl.")
        require(
            format == "eaf" or not has_eaf, "The copy of an .eaf is an .eaf. Give -o a name that ends so."
        )
        require(has_eaf or not tiers, "--tier chooses the annotations to fill, so it needs an .eaf.")
        require(format == "jsonl" or not timestamps, "--timestamps needs --format jsonl.")
        require(not (has_eaf and by_speaker), "The tiers of an .eaf say who speaks. Leave out --speakers.")
        self.timestamps |= by_speaker and format == "jsonl"  # Only segments have speakers.


def _choose_format(named: str | None, output: Path, has_eaf: bool) -> str:
    """The format that is `named`, or else the one that the names of the files suggest."""
    if named is not None and named not in format_names():
        raise UserError(f"There is no format '{named}'. {suggest(named, format_names())}")
    require(output.suffix.lower() != ".gz", f"Cannot write {output}. Leave out the .gz.")
    for name, writer in WRITERS.items():
        if writer.suffix.lower() == output.suffix.lower():
            if named not in (None, name):
                raise UserError(f"--format {named} does not suit the name {output}. Change one of them.")
            return name
    return named or ("jsonl" if is_manifest(output) else "eaf" if has_eaf else "text")


def names_a_folder(output: str, format: str) -> bool:
    """`output` is as it was typed, because a Path loses the slash that marks a folder."""
    path = Path(output)
    return path.is_dir() or output.endswith(("/", os.sep)) or (format in WRITERS and not path.suffix)


def is_eaf(path: Path) -> bool:
    return path.suffix.lower() == ".eaf"


class Document(ABC):
    """One file to write, or the text for standard output if `path` is None.

    It is made from the first of its `origins`. Any others are the same recording in other audio formats.
    """

    def __init__(
        self, path: Path | None, clips: Sequence[Clip], details: object, conversions: Sequence[Path] = ()
    ) -> None:
        self.path, self.clips = path, clips
        versions = [clips, *([replace(clips[0], path=other)] for other in conversions)]
        self.origins = [Origin(version, details) for version in versions if path]

    @abstractmethod
    def render(self, transcripts: Sequence[Transcript]) -> str | None:
        """The content, from a transcript for each of `clips`. None if there is nothing to write."""


def list_documents(request: Request) -> list[Document]:
    """The documents that the request asks for, whether or not they exist already."""
    output = request.output
    if output and request.to_folder:
        recordings = list(find_recordings(request.inputs))
        suffix = LIST_SUFFIXES.get(request.format) or WRITERS[request.format].suffix
        paths = paths_in_folder(recordings, output, suffix, request.channel)
        check_not_read(paths, [path for path in request.inputs if is_eaf(path) or is_manifest(path)])
        return [_recording_document(request, *pair) for pair in zip(recordings, paths, strict=True)]
    if output:
        require(not is_recording(output), f"{output} is a name for audio. Give -o another.")
        # A manifest may be replaced by itself with its transcripts added.
        protected = [path for path in request.inputs if not (request.format == "jsonl" and is_manifest(path))]
        check_not_read([output], protected)
    if request.stream:
        return [clip_document(request, Utterance(request.stream, row={"audio_filepath": STANDARD_INPUT}))]
    if request.format in LIST_SUFFIXES:
        return [_ClipList(request, gather_utterances(request.inputs, _folder_of(output)), output)]
    recordings, suffix = list(find_recordings(request.inputs)), WRITERS[request.format].suffix
    require(
        len(recordings) == 1,
        f"One {suffix} file cannot hold {len(recordings)} recordings. Name a folder: -o drafts/",
    )
    return [_recording_document(request, recordings[0], output)]


def clip_document(request: Request, utterance: Utterance) -> Document:
    """The document of a request for one clip."""
    kind = _ClipList if request.format in LIST_SUFFIXES else _RecordingDraft
    return kind(request, [utterance], request.output)


@dataclass(frozen=True)
class Recording:
    """An audio file, or an .eaf to fill. `name` is its path within the folder that it came from."""

    path: Path
    name: Path
    utterances: Sequence[Utterance] = ()  # Its clips, if a manifest lists them.
    conversions: Sequence[Path] = ()  # The same recording in other audio formats.


class _ClipList(Document):
    """A line of text or a JSON row for each of the `utterances`."""

    def __init__(
        self,
        request: Request,
        utterances: Sequence[Utterance],
        path: Path | None,
        conversions: Sequence[Path] = (),
    ) -> None:
        self._request = request
        self._utterances = [_as_output_row(utterance, path, request.channel) for utterance in utterances]
        super().__init__(path, [each.clip for each in self._utterances], self._details(), conversions)

    def _details(self) -> object:
        """What the document copies from its rows, less what changes when they are moved or transcribed."""
        if self._request.format != "jsonl":
            return [each.speaker for each in self._utterances]
        return [Transcript("").added_to({**each.row, "audio_filepath": ""}) for each in self._utterances]

    def render(self, transcripts: Sequence[Transcript]) -> str | None:
        if self._request.format == "jsonl":
            return to_json_lines(
                transcript.added_to(utterance.row, timestamps=self._request.timestamps)
                for utterance, transcript in zip(self._utterances, transcripts, strict=True)
            )
        # The user does not know the order of a folder's files, so their lines name them.
        is_named = any(path.is_dir() for path in self._request.inputs)
        is_named |= self._request.by_speaker and len(self.clips) > 1  # A clip then has many lines.
        return "".join(
            f"{clip}\t{line}\n" if is_named else f"{line}\n"
            for clip, transcript in zip(self.clips, transcripts, strict=True)
            for line in (self._request.by_speaker and self._lines(transcript.segments)) or [transcript.text]
        )

    def _lines(self, segments: Sequence[Segment]) -> list[str]:
        return [
            f"{each.speaker}: {each.text}" if self._request.by_speaker else each.text for each in segments
        ]


class _RecordingDraft(_ClipList):
    """The clips of one recording. Every format but JSON lists their segments, in order of time."""

    def render(self, transcripts: Sequence[Transcript]) -> str | None:
        if all(transcript.error for transcript in transcripts):
            return None
        if self._request.format == "jsonl":
            return super().render(transcripts)
        segments = [
            replace(segment, speaker=segment.speaker or utterance.speaker)
            for utterance, transcript in zip(self._utterances, transcripts, strict=True)
            for segment in transcript.segments
        ]
        segments.sort(key=lambda segment: segment.start)
        if self._request.format == "text":
            return "".join(f"{line}\n" for line in self._lines(segments))
        channels = {clip.channel for clip in self.clips}
        channel = channels.pop() if len(channels) == 1 else None
        clip = self.clips[0]
        seconds = clip.transient.seconds if clip.transient else 0.0
        draft = Draft(segments, clip.recording, _folder_of(self.path), channel, seconds)
        return WRITERS[self._request.format].write(draft)


class _FilledEaf(Document):
    """A copy of an ELAN file, with transcripts in its empty annotations."""

    def __init__(self, request: Request, eaf: Path, path: Path | None) -> None:
        self._blanks = open_blanks(eaf, request.tiers)
        clips = [replace(clip, channel=request.channel) for clip in self._blanks.clips]
        super().__init__(path, clips, file_sha256(eaf))

    def render(self, transcripts: Sequence[Transcript]) -> str | None:
        if all(transcript.error for transcript in transcripts):
            return None
        return self._blanks.filled([transcript.text for transcript in transcripts], _folder_of(self.path))


def _recording_document(request: Request, recording: Recording, path: Path | None) -> Document:
    if is_eaf(recording.path):
        return _FilledEaf(request, recording.path, path)
    utterances = recording.utterances or gather_utterances([recording.path], _folder_of(path))
    return _RecordingDraft(request, utterances, path, recording.conversions)


def _as_output_row(utterance: Utterance, path: Path | None, channel: int | None) -> Utterance:
    """The utterance with a row that leads a later command from `path` to the same audio and channel."""
    if path and utterance.clip.recording:
        utterance = with_path_from(path.parent, utterance)
    if channel is None:
        return utterance
    clip = replace(utterance.clip, channel=channel)
    return replace(utterance, clip=clip, row={**utterance.row, **channel_field(clip)})


def _folder_of(path: Path | None) -> Path:
    return path.parent if path else Path()


def paths_in_folder(
    recordings: Sequence[Recording], folder: Path, suffix: str, channel: int | None
) -> list[Path]:
    """Where each recording's document goes. Recordings that share a stem keep their audio suffixes."""
    if channel:
        suffix = f".channel{channel}{suffix}"
    # Case is folded, because on many disks names that differ only in case are one file.
    stems = Counter(str(recording.name.with_suffix("")).casefold() for recording in recordings)
    paths = []
    taken: dict[str, Recording] = {}
    for recording in recordings:
        stem = recording.name.with_suffix("")
        path = folder / f"{stem if stems[str(stem).casefold()] == 1 else recording.name}{suffix}"
        other = taken.setdefault(str(path).casefold(), recording)
        require(
            other is recording,
            f"{other.path} and {recording.path} would both be written to {path}. Give each its own -o.",
        )
        paths.append(path)
    return paths


def find_recordings(inputs: Sequence[Path]) -> Iterator[Recording]:
    """The recordings that files, folders and manifests name."""
    for source in dict.fromkeys(inputs):
        if source.is_dir():
            paths = [utterance.clip.path for utterance in gather_utterances([source], source)]
            for path, conversions in _group_conversions(paths).items():
                yield Recording(path, path.relative_to(source), conversions=conversions)
        elif is_manifest(source):
            by_file = defaultdict(list)
            for utterance in gather_utterances([source], source.parent):
                by_file[Path(os.path.abspath(utterance.clip.path))].append(utterance)  # noqa: PTH100
            yield from map(Recording, by_file, _relative_names(list(by_file)), by_file.values())
        else:
            yield Recording(source, Path(source.name))


def _relative_names(paths: Sequence[Path]) -> list[Path]:
    """Absolute paths from the folder that holds them all. On several drives, each begins with its drive."""
    try:
        top = os.path.commonpath([path.parent for path in paths])
    except ValueError:
        return [Path(re.sub(r"\W", "", path.drive), *path.parts[1:]) for path in paths]
    return [path.relative_to(top) for path in paths]


def _group_conversions(paths: Sequence[Path]) -> dict[Path, list[Path]]:
    """Files of one stem and one length are one recording, as a phone's M4A and the WAV made for Praat are."""
    by_stem = defaultdict(list)
    for path in sorted(paths, key=lambda path: path.suffix.lower() not in PRAAT_OPENS):
        if is_named_as_audio(path):  # Other endings may be numbers, as in tape.001.
            by_stem[path.with_suffix("")].append(path)
    recordings: dict[Path, list[Path]] = {path: [] for path in paths}
    for first, *others in by_stem.values():
        for other in others:
            match seconds_or_error(Clip(first)), seconds_or_error(Clip(other)):
                case float(one), float(two) if abs(one - two) < _MAX_PADDING_SECONDS:
                    logger.warning("Not reading %s: %s has its name and its length.", other, first)
                    recordings[first].append(other)
                    del recordings[other]
    return recordings
