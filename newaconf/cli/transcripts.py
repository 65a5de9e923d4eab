"""Commands that make and score transcripts."""

import logging
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from newaconf.cli.options import (
    SOME_CLIPS_FAILED,
    AsJson,
    BatchSize,
    Device,
    Head,
    Inputs,
    Language,
    Model,
    Overwrite,
)
from newaconf.cli.search import Beam, Lm, LmWeight, UnseenCost, WordBonus
from newaconf.errors import UserError
from newaconf.files import check_writable, to_json, to_json_lines, write_atomically

logger = logging.getLogger(__name__)

_OTHER_FORMATS = {".eaf", ".gz", ".srt", ".textgrid", ".vtt"}


def transcribe(
    model: Model,
    inputs: Inputs,
    output: Annotated[Path | None, Option("--output", "-o", help="The default is standard output.")] = None,
    form: Annotated[
        Literal["text", "jsonl"] | None,
        Option("--format", help="The default is jsonl for -o FILE.jsonl, and otherwise text."),
    ] = None,
    head: Head = None,
    lm: Lm = None,
    beam: Beam = None,
    lm_weight: LmWeight = None,
    word_bonus: WordBonus = None,
    unseen_cost: UnseenCost = None,
    n_best: Annotated[int, Option(min=0, help="Add this many scored hypotheses to each JSON row.")] = 0,
    language: Language = None,
    batch_size: BatchSize = 32,
    device: Device = None,
    overwrite: Overwrite = False,
) -> None:
    """Transcribe clips. Status 3 means that the output is whole but some clips failed or were cut short."""
    from newaconf import load
    from newaconf.data.inputs import gather_utterances
    from newaconf.data.manifest import is_manifest

    as_rows = form == "jsonl" or (form is None and output is not None and is_manifest(output))
    if n_best and not as_rows:
        raise UserError("--n-best needs --format jsonl.")
    if output:
        if output.suffix.lower() in _OTHER_FORMATS:
            raise UserError(f"Cannot write {output.suffix} files. Name a .txt or .jsonl file.")
        check_writable(output, overwrite=overwrite)
    utterances = gather_utterances(inputs, output.parent if output else Path())
    recognizer = load(model, language=language, device=device)
    search = None
    if any(option is not None for option in (lm, beam, lm_weight, word_bonus, unseen_cost)):
        search = recognizer.beam_search(
            lm, head=head, beam=beam, lm_weight=lm_weight, word_bonus=word_bonus, unseen_cost=unseen_cost
        )
        logger.info("Searching with the %s head: %s.", search.head, search.settings)
    transcripts = recognizer.transcribe(
        [utterance.clip for utterance in utterances],
        head=head,
        search=search,
        n_best=n_best,
        batch_size=batch_size,
    )

    results = zip(utterances, transcripts, strict=True)
    if as_rows:
        content = to_json_lines(transcript.added_to(utterance.row) for utterance, transcript in results)
    elif any(source.is_dir() for source in inputs):  # The user does not know the order of a folder.
        content = "".join(f"{utterance.clip}\t{transcript.text}\n" for utterance, transcript in results)
    else:
        content = "".join(f"{transcript.text}\n" for transcript in transcripts)
    if output:
        write_atomically(output, content)
    else:
        print(content, end="")

    if failed := sum(transcript.error is not None for transcript in transcripts):
        logger.warning("%d of %d clips failed.", failed, len(transcripts))
    if cut_short := sum(transcript.cut_short for transcript in transcripts):
        logger.warning("%d of %d transcripts were cut short.", cut_short, len(transcripts))
    if failed or cut_short:
        raise SystemExit(SOME_CLIPS_FAILED)


def score(
    hypotheses: Annotated[Path, Argument(metavar="HYP.jsonl", help="Rows with text and pred_text.")],
    as_json: AsJson = False,
) -> None:
    """Word and character error rates, in percent."""
    from newaconf.scoring.rates import score_file

    scores = score_file(hypotheses)
    print(to_json(scores.as_dict()) if as_json else scores.table(), end="")
