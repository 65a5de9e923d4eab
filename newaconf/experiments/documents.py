"""The files that `transcribe` writes: which there are, of what clips, and in what format."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path

from newaconf.audio.read import AUDIO_SUFFIXES, Clip
from newaconf.data.inputs import gather_utterances
from newaconf.data.manifest import Utterance, channel_field, is_manifest
from newaconf.decode.transcript import Transcript
from newaconf.errors import first_few
from newaconf.experiments.recordings import Recording, find_recordings
from newaconf.experiments.rendering import Format, lines, one_recording, rows
from newaconf.files import AlreadyExists, already_exists, check_not_read, check_writable, write_atomically
from newaconf.formats.elan_blanks import open_blanks
from newaconf.settings import require

logger = logging.getLogger(__name__)

# The formats that hold one recording.
_TIMED: dict[Format, str] = {"srt": ".srt", "vtt": ".vtt", "eaf": ".eaf", "textgrid": ".TextGrid"}
_SUFFIXES: dict[Format, str] = {"text": ".txt", "jsonl": ".jsonl", **_TIMED}


@dataclass(frozen=True)
class Document:
    """`render` makes its content of its clips' transcripts, or None if they leave nothing to write.

    With no `path`, it goes to standard output.
    """

    path: Path | None
    clips: Sequence[Clip]
    render: Callable[[Sequence[Transcript]], str | None]


@dataclass(frozen=True)
class Request:
    """`output` is as it was typed, since a slash at its end means a folder. `tiers` are ELAN's."""

    inputs: Sequence[Path]
    output: str | None = None
    form: Format | None = None
    timestamps: bool = False
    tiers: Sequence[str] = ()
    channel: int | None = None
    overwrite: bool = False

    @property
    def format(self) -> Format:
        """The one that is named, or else the one that the names of the files suggest."""
        path = Path(self.output or "")
        by_suffix = next((form for form in _TIMED if _TIMED[form].lower() == path.suffix.lower()), None)
        require(path.suffix.lower() != ".gz", f"Cannot write {path}. Leave out the .gz.")
        require(
            not (by_suffix and self.form) or by_suffix == self.form,
            f"--format {self.form} does not suit the name {path}. Change one of them.",
        )
        usual: Format = "jsonl" if is_manifest(path) else "eaf" if any(map(_is_eaf, self.inputs)) else "text"
        return self.form or by_suffix or usual

    @property
    def wants_folder(self) -> bool:
        if not self.output:
            return False
        path = Path(self.output)
        return (
            path.is_dir()
            or self.output.endswith(("/", os.sep))
            or (self.format in _TIMED and not path.suffix)
        )


def plan_documents(request: Request) -> list[Document]:
    """What is still to be written. It fails now if that could not be, and not after the work."""
    form, output = request.format, Path(request.output) if request.output else None
    segmented = list(filter(_is_eaf, request.inputs))
    require(form == "eaf" or not segmented, "The copy of an .eaf is an .eaf. Give -o a name that ends so.")
    require(
        bool(segmented) or not request.tiers, "--tier chooses the annotations to fill, so it needs an .eaf."
    )
    require(form == "jsonl" or not request.timestamps, "--timestamps needs --format jsonl.")

    if output and request.wants_folder:
        return _unwritten(_by_recording(request, output), request.overwrite)
    if output:
        require(
            output.suffix.lower() not in AUDIO_SUFFIXES, f"{output} is a name for audio. Give -o another."
        )
        # A manifest may be replaced by itself with its transcripts added.
        check_not_read(
            [output], [each for each in request.inputs if not (form == "jsonl" and is_manifest(each))]
        )
        check_writable(output, overwrite=request.overwrite)
    if form not in _TIMED:
        utterances = _on_channel(gather_utterances(request.inputs, _folder_of(output)), request.channel)
        named = any(source.is_dir() for source in request.inputs)  # The user does not know a folder's order.
        render = (
            partial(rows, utterances, request.timestamps)
            if form == "jsonl"
            else partial(lines, utterances, named)
        )
        return [Document(output, [each.clip for each in utterances], render)]

    recordings = list(find_recordings(request.inputs))
    require(
        len(recordings) == 1,
        f"One {_TIMED[form]} file cannot hold {len(recordings)} recordings. Name a folder: -o drafts/",
    )
    return [_document(request, recordings[0], output)]


def write_documents(
    documents: Sequence[Document], transcripts: Iterator[Transcript], *, overwrite: bool
) -> list[Transcript]:
    """Write each as soon as its clips' transcripts have come. Returns those that failed or were cut short."""
    faulty, printed, kept = [], [], []
    for document in documents:
        heard = list(islice(transcripts, len(document.clips)))
        faulty += [each for each in heard if each.error or each.cut_short]
        if (content := document.render(heard)) is None:
            continue
        if document.path is None:
            printed.append(content)
            continue
        try:
            write_atomically(document.path, content, overwrite=overwrite)
        except AlreadyExists:  # It was saved while the model ran, which need not cost the others theirs.
            kept.append(document.path)
    next(transcripts, None)  # Only its end takes the progress bar off the screen.
    _report_kept(kept, len(documents))
    print(*printed, end="")
    return faulty


def _by_recording(request: Request, folder: Path) -> list[Document]:
    recordings, suffix = list(find_recordings(request.inputs)), _SUFFIXES[request.format]
    if request.channel:
        suffix = f".channel{request.channel}{suffix}"
    # Folded, because on many disks names that differ only in case are one file.
    stems = Counter(str(each.name.with_suffix("")).casefold() for each in recordings)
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
    check_not_read(paths, [each for each in request.inputs if _is_eaf(each) or is_manifest(each)])
    return [_document(request, recording, path) for recording, path in zip(recordings, paths, strict=True)]


def _unwritten(documents: list[Document], overwrite: bool) -> list[Document]:
    """Those that exist are kept, so that the same command goes on after a kill, or with new recordings."""
    existing = {each.path: None for each in documents if each.path and each.path.exists() and not overwrite}
    remaining = [each for each in documents if each.path not in existing]
    _report_kept(list(existing), len(documents))
    for document in remaining:
        check_writable(document.path or Path(), overwrite=overwrite)
    return remaining


def _report_kept(kept: Sequence[Path], total: int) -> None:
    if kept and len(kept) == total:
        raise already_exists(kept[0])
    if kept:
        logger.warning("Keeping %s. --overwrite would replace them.", first_few(list(map(str, kept))))


def _document(request: Request, recording: Recording, path: Path | None) -> Document:
    folder = _folder_of(path)
    if _is_eaf(recording.path):
        blanks = open_blanks(recording.path, request.tiers)
        clips = [replace(clip, channel=request.channel) for clip in blanks.clips]

        def render(heard: Sequence[Transcript]) -> str:
            return blanks.filled([each.text for each in heard], folder)
    else:
        utterances = _on_channel(
            recording.listed or gather_utterances([recording.path], folder), request.channel
        )
        clips = [each.clip for each in utterances]
        render = partial(one_recording, request.format, utterances, request.timestamps, folder)
    return Document(path, clips, lambda heard: None if all(each.error for each in heard) else render(heard))


def _on_channel(utterances: Sequence[Utterance], channel: int | None) -> Sequence[Utterance]:
    """Their rows name the channel too, so that later commands hear the same one."""
    if channel is None:
        return utterances
    clips = (replace(each.clip, channel=channel) for each in utterances)
    return [
        replace(each, clip=clip, row={**each.row, **channel_field(clip)})
        for each, clip in zip(utterances, clips, strict=True)
    ]


def _is_eaf(path: Path) -> bool:
    return path.suffix.lower() == ".eaf"


def _folder_of(path: Path | None) -> Path:
    return path.parent if path else Path()
