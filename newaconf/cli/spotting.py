"""The command that finds words in recordings."""

from pathlib import Path
from typing import Annotated

from typer import Option

import newaconf
from newaconf.cli.options import (
    SOME_CLIPS_FAILED,
    BatchSize,
    Channel,
    Device,
    Inputs,
    Language,
    Model,
    Overwrite,
    Precision,
)


def search(
    model: Model,
    inputs: Inputs,
    words: Annotated[
        Path,
        Option(metavar="FILE", help="A word or phrase on each line, a LIFT export or a Toolbox lexicon."),
    ],
    output: Annotated[
        str | None,
        Option(
            "--output",
            "-o",
            metavar="FILE|FOLDER/",
            help="A .tsv, .csv or .eaf file, or a folder of .eaf files. The default is standard output.",
        ),
    ] = None,
    threshold: Annotated[
        float, Option(help="The lowest score to report. Lower finds more, with more errors.")
    ] = 0.3,
    channel: Channel = None,
    language: Language = None,
    batch_size: BatchSize = 32,
    device: Device = None,
    precision: Precision = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Find where words are spoken in untranscribed recordings.

    Only the first search of a recording has to encode it. Status 3 means that some clips failed.
    """
    findings = newaconf.search(
        model,
        inputs,
        words,
        output,
        threshold=threshold,
        channel=channel,
        language=language,
        batch_size=batch_size,
        device=device,
        precision=precision,
        overwrite=overwrite,
    )
    if not output:
        print(findings.table(), end="")
    if findings.failed_clips:
        raise SystemExit(SOME_CLIPS_FAILED)
