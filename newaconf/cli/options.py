"""Options and exit statuses that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

import typer

SOME_CLIPS_FAILED = 3

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
BatchSize = Annotated[int, typer.Option(min=1, help="The most clips in a batch.")]
Channel = Annotated[
    int | None, typer.Option(min=1, help="Use only this channel: 1 is the left. The default is their mean.")
]
Device = Annotated[str | None, typer.Option(help="cpu, cuda, cuda:1, ... The default is the best at hand.")]
Head = Annotated[Literal["ctc", "rnnt"] | None, typer.Option(help="The default is the model's own choice.")]
Inputs = Annotated[list[Path], typer.Argument(metavar="AUDIO|FOLDER|MANIFEST...")]
Language = Annotated[str | None, typer.Option(help="The language of a multilingual model, such as ne.")]
Model = Annotated[str, typer.Argument(help="A model folder, a checkpoint that convert reads, or a Hub id.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace what the output already holds.")]
Precision = Annotated[
    Literal["auto", "fp32", "int8", "bf16", "reference"],
    typer.Option(
        help="auto is the quickest that is as accurate, and reference is what the recipes score in."
    ),
]
