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
Lm = Annotated[
    Path | None, typer.Option(help="An ARPA file or KenLM binary. The default is the model's own, if any.")
]
Model = Annotated[str, typer.Argument(help="A model folder, a checkpoint that convert reads, or a Hub id.")]
NoLm = Annotated[bool, typer.Option("--no-lm", help="Do without the model's own language model.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace what the output already holds.")]
Precision = Annotated[
    Literal["auto", "fp32", "int8", "bf16", "reference"],
    typer.Option(
        help="auto is the quickest that is as accurate, and reference is what the recipes score in."
    ),
]


def chosen_lm(lm: Path | None, no_lm: bool) -> Path | Literal[False] | None:
    """The `lm=` that stands for --lm and --no-lm."""
    if lm and no_lm:
        raise typer.BadParameter("Give --lm or --no-lm, but not both.")
    return False if no_lm else lm
