"""The journal: a hidden file that holds the transcripts for one output file until that is written.

Each part of the clips is appended as one line when it is done, in whatever order that is.
"""

import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from newaconf.audio import Clip
from newaconf.decode import Hypothesis, Transcript
from newaconf.formats import Segment, Word
from newaconf.inference.batches import POOL_SECONDS
from newaconf.inference.ledger import Origin, append_line
from newaconf.inference.parts import split_into_parts, transcribe_parts
from newaconf.inference.transcriber import Transcriber
from newaconf.model import CtcModel
from newaconf.utils.files import digest
from newaconf.utils.progress import track
from newaconf.utils.work_queue import WorkQueue

logger = logging.getLogger(__name__)

# A shorter part has fewer clips to sort by length, so more of its batches is padding. A GPU takes a pool.
_CPU_PART_SECONDS = 300.0


def transcribe_resumably(
    transcriber: Transcriber, clips: Sequence[Clip], output: Path | None, method: str, queue: WorkQueue | None
) -> list[Transcript]:
    """The transcripts of `clips`, with what can be taken from the journal of `output`, if that is a file.

    `method` is the transcriber's for these clips.
    """
    model = transcriber.recognizer.model
    is_on_cpu = model.device.type == "cpu"
    parts = split_into_parts(
        clips, lambda clip: [clip], _CPU_PART_SECONDS if output and is_on_cpu else POOL_SECONDS
    )
    if output is None or len(parts) < 2:
        done = dict(transcribe_parts(transcriber, parts, queue))
    else:
        config = repr(model.config) if isinstance(model, CtcModel) else None
        options = [method, transcriber.options.batch_size]
        way = digest([options, config, dict(model.trained_on), model.device.type])
        # An error quotes its clip's name.
        origins = [Origin(part, [way, list(map(str, part))]) for part in parts]
        done = _saved_parts(output, origins)
        for number, transcripts in transcribe_parts(transcriber, parts, queue, skip=set(done)):
            done[number] = transcripts
            if key := origins[number].fingerprint():
                _append(output, key, transcripts)
    return [transcript for number in range(len(parts)) for transcript in done[number]]


def remove_journal(output: Path) -> None:
    with suppress(OSError):  # There may be none, or it may be someone else's.
        _journal_of(output).unlink()


def _journal_of(output: Path) -> Path:
    real = output.resolve()
    return real.with_name(f".{digest(real.name)}.journal")


def _saved_parts(output: Path, origins: Sequence[Origin]) -> dict[int, list[Transcript]]:
    """The transcripts that the journal holds of the parts with these `origins`, by the part's number."""
    if not (saved := _read_journal(output)):
        return {}
    logger.info("Going on with %s. What was transcribed in the same way is not done again.", output)
    keys = (origin.fingerprint() for origin in track(origins, "Checking the journal"))
    found = {number: saved[key] for number, key in enumerate(keys) if saved.get(key)}
    for error in (each.error for transcripts in found.values() for each in transcripts if each.error):
        logger.warning("%s", error)
    return found


def _append(output: Path, key: str, transcripts: Sequence[Transcript]) -> None:
    journal = _journal_of(output)
    journal.parent.mkdir(parents=True, exist_ok=True)
    with suppress(PermissionError):  # In a shared folder, it may be someone else's.
        append_line(journal, [key, list(map(asdict, transcripts))], known_as=output)


def _read_journal(output: Path) -> dict[str, list[Transcript]]:
    """The transcripts of each part, by the fingerprint of what they were made from."""
    saved = {}
    with suppress(FileNotFoundError, PermissionError), _journal_of(output).open("rb") as stream:
        for line in stream:
            with suppress(ValueError, TypeError, KeyError, RecursionError):  # A torn part is done again.
                key, transcripts = json.loads(line)
                saved[key] = list(map(_as_transcript, transcripts))
    return saved


def _as_transcript(fields: dict[str, Any]) -> Transcript:
    def with_words(owner: dict[str, Any]) -> dict[str, Any]:
        return owner | {"words": tuple(Word(**word) for word in owner["words"])}

    n_best = tuple(Hypothesis(**hypothesis) for hypothesis in fields["n_best"])
    segments = tuple(Segment(**with_words(segment)) for segment in fields["segments"])
    return replace(Transcript(**with_words(fields)), n_best=n_best, segments=segments)
