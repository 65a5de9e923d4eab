"""What `newaconf transcribe` does: find the documents that are still to be written, and write them."""

import logging
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from newaconf.audio import Clip
from newaconf.decode import Transcript
from newaconf.diarisation import Speakers
from newaconf.inference.documents import STANDARD_INPUT, Document, Request, list_documents
from newaconf.inference.inputs import FileContent, copy_to_file, is_file_content, is_many
from newaconf.inference.journal import remove_journal, transcribe_resumably
from newaconf.inference.ledger import IfExists, Ledger
from newaconf.inference.parts import split_into_parts, transcribe_parts
from newaconf.inference.pending import find_pending
from newaconf.inference.recognizer import Recognizer
from newaconf.inference.search import Lm, Words
from newaconf.inference.transcriber import Options, Transcriber
from newaconf.model import Head, PrecisionSetting, check_precision, choose_device
from newaconf.text import Script, check_script
from newaconf.utils.errors import first_few, require
from newaconf.utils.files import AlreadyExists, StrPath, StrPaths, as_paths, check_not_read
from newaconf.utils.processes import Process, launch
from newaconf.utils.work_queue import WorkQueue

logger = logging.getLogger(__name__)


@dataclass
class Transcription:
    """What one run did: the files that it has `written`, or its `text` if it was given no output.

    `stale` are earlier files that were kept although they are out of date or incomplete.
    """

    written: list[Path] = field(default_factory=list)
    text: str = ""
    failed_clips: int = 0
    cut_short_clips: int = 0
    stale: list[Path] = field(default_factory=list)


def transcribe(
    model: StrPath | Recognizer,
    inputs: StrPaths | FileContent,
    output: StrPath | None = None,
    *,
    format: str | None = None,
    timestamps: bool = False,
    channel: int | None = None,
    speakers: int | StrPath | None = None,
    tiers: str | Sequence[str] = (),
    head: Head | None = None,
    lm: Lm = None,
    words: Words | None = None,
    beam: int | None = None,
    lm_weight: float | None = None,
    word_bonus: float | None = None,
    unseen_cost: float | None = None,
    blank_penalty: float | None = None,
    n_best: int = 0,
    script: Script | None = None,
    language: str | None = None,
    batch_size: int = 32,
    device: str | None = None,
    precision: PrecisionSetting = "auto",
    nproc: int | None = 1,
    overwrite: bool = False,
) -> Transcription:
    """Transcribe audio files, folders, manifests and .eaf files into the file or folder `output`.

    The options are those of the command, and `tiers` is its --tier. With no `output`, the result holds the
    text. Work that is already done is not done again, and a draft that someone has edited is never lost.
    `inputs` may instead be one audio file's bytes, a binary file object, or "-" for standard input.
    `lm=False` is --no-lm.

    `nproc` processes share the work, each with its own GPU. With None they are those that torchrun has
    started, if any. Each of them must then make this call, and all but the first get an empty result.
    """
    check_script(script)
    check_precision(precision)
    tiers = [tiers] if isinstance(tiers, str) else tiers
    paths, stream = _paths_or_stream(inputs)
    request = Request(paths, output, format, timestamps, n_best, tiers, channel, speakers)
    options = Options(
        model=model,
        language=language,
        device=device,
        precision=precision,
        head=head,
        lm=lm,
        words=words,
        search_settings={
            "beam": beam,
            "lm_weight": lm_weight,
            "word_bonus": word_bonus,
            "unseen_cost": unseen_cost,
            "blank_penalty": blank_penalty,
        },
        script=script,
        batch_size=batch_size,
    )
    is_alone = nproc == 1 or (nproc is None and not torch.distributed.is_torchelastic_launched())
    if stream is not None:
        require(is_alone, "Several processes cannot share one stream of audio. Leave out --nproc.")
        require(not request.to_folder, "A stream of audio has no name for its transcript. Give -o a file.")
        request.stream = _read_stream(stream)
    if is_alone:
        return _run(request, options, overwrite, queue=None)
    require(nproc is None or nproc > 1, f"'nproc' must be at least 1, not {nproc}.")
    is_loaded = isinstance(model, Recognizer)
    require(not (is_loaded and nproc), "Each of several processes loads the model, so give its path.")
    # A loaded model stays where its caller has put it, so its process takes no GPU.
    kind = choose_device("cpu" if is_loaded else device)
    return launch(partial(_run_in_process, request, options, overwrite), kind, nproc or 1)


def _paths_or_stream(inputs: Any) -> tuple[list[Path], FileContent | str | None]:
    """Only the string "-" is standard input, so that ./- and Path("-") can name a file."""
    given = list(inputs) if is_many(inputs) and not isinstance(inputs, str | PathLike) else [inputs]
    for each in given:
        if is_file_content(each) or (isinstance(each, str) and each == STANDARD_INPUT):
            require(len(given) == 1, "A stream of audio, such as standard input, must be the only input.")
            return [], each
        require(
            isinstance(each, str | PathLike),
            f"Cannot transcribe a {type(each).__name__} here. Use newaconf.load(model).transcribe instead.",
        )
    return as_paths(given), None


def _read_stream(stream: FileContent | str) -> Clip:
    if not isinstance(stream, str):
        return copy_to_file(stream, "the audio")
    is_piped = sys.stdin is not None and not sys.stdin.isatty()
    require(is_piped, "The input - reads audio from standard input. Pipe some in, or name a file.")
    return copy_to_file(sys.stdin.buffer, "standard input")


def _run_in_process(request: Request, options: Options, overwrite: bool, process: Process) -> Transcription:
    """The first process does all that one alone would. The others only transcribe parts for it."""
    options, queue = replace(options, device=str(process.device)), WorkQueue(process)
    if process.rank:
        queue.serve(partial(Transcriber.like_the_first, request, options))
        return Transcription()
    with closing(queue):
        return _run(request, options, overwrite, queue)


def _run(request: Request, options: Options, overwrite: bool, queue: WorkQueue | None) -> Transcription:
    documents = list_documents(request)
    transcriber = Transcriber(request, options, _open_speakers(request, documents))
    pending, stale = find_pending(request, documents, transcriber, overwrite)
    result = Transcription(stale=list(stale))
    if pending:
        finished = _transcribe_documents(list(pending), request, transcriber, queue)
        _write(finished, pending, request, transcriber, result)
    if request.output:
        remove_journal(request.output)
    return result


def _open_speakers(request: Request, documents: Sequence[Document]) -> Speakers | None:
    if request.speakers is None:
        return None
    speakers = Speakers(request.speakers, (clip for document in documents for clip in document.clips))
    check_not_read([document.path for document in documents if document.path], speakers.files)
    return speakers


def _transcribe_documents(
    documents: Sequence[Document], request: Request, transcriber: Transcriber, queue: WorkQueue | None
) -> Iterator[tuple[Document, list[Transcript]]]:
    """Yield each document with the transcripts of its clips, as soon as it has them all."""
    if not request.to_folder:
        (document,) = documents
        method = transcriber.method(document.clips) if request.output else ""
        yield document, transcribe_resumably(transcriber, document.clips, request.output, method, queue)
        return
    # A part holds whole documents, so that all of it can be written when it is done.
    parts = split_into_parts(documents, lambda document: document.clips)
    clips = [[clip for document in part for clip in document.clips] for part in parts]
    for number, transcripts in transcribe_parts(transcriber, clips, queue):
        remaining = iter(transcripts)
        for document in parts[number]:
            yield document, list(islice(remaining, len(document.clips)))


def _write(
    finished: Iterable[tuple[Document, list[Transcript]]],
    pending: dict[Document, IfExists],
    request: Request,
    transcriber: Transcriber,
    result: Transcription,
) -> None:
    """Write each document as soon as it is finished, so that a kill loses little, and add it to `result`."""
    ledger, script = Ledger(), transcriber.options.script
    written, saved_meanwhile = set(), []
    for document, transcripts in finished:
        failed = sum(transcript.error is not None for transcript in transcripts)
        cut_short = sum(transcript.cut_short for transcript in transcripts)
        result.failed_clips += failed
        result.cut_short_clips += cut_short
        content = document.render([each.in_script(script) if script else each for each in transcripts])
        if content is None:
            continue
        if document.path is None:
            result.text += content
            continue
        origin = document.origins[0]
        method, asked_for = transcriber.method(document.clips), transcriber.asked_for(document.clips)
        try:
            ledger.write(
                document.path, content, origin, method, asked_for, failed + cut_short, pending[document]
            )
            written.add(document)
        except AlreadyExists:  # Someone saved it while the model ran. The other files can still be written.
            if not request.to_folder:
                raise
            saved_meanwhile.append(str(document.path))
    result.written = [document.path for document in pending if document.path and document in written]

    clip_count = sum(len(document.clips) for document in pending)
    if saved_meanwhile:
        logger.warning("Keeping what was saved meanwhile: %s.", first_few(saved_meanwhile))
    if result.failed_clips:
        logger.warning("%d of %d clips failed.", result.failed_clips, clip_count)
    if result.cut_short_clips:
        logger.warning("%d of %d transcripts were cut short.", result.cut_short_clips, clip_count)
