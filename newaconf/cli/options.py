"""Options and exit statuses that several commands share."""

from typing import Annotated, Literal

import typer

SOME_CLIPS_FAILED = 3

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda, cuda:1, ... The default is the best at hand.")]
Head = Annotated[Literal["ctc", "rnnt"] | None, typer.Option(help="The default is the model's own choice.")]
Language = Annotated[
    str | None, typer.Option(help="The language of a multilingual checkpoint or a Whisper, such as ne.")
]
Model = Annotated[str, typer.Argument(help="A model folder, a checkpoint that convert reads, or a Hub id.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace what the output already holds.")]
