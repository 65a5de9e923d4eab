"""Options and exit statuses that several commands share."""

from typing import Annotated

import typer

SOME_CLIPS_FAILED = 3

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda, cuda:1, ... The default is the best at hand.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace what the output already holds.")]
