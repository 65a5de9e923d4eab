"""The bookkeeping that the recipes call for, so that their shell holds only order and options."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option, Typer

app = Typer(help="Used by the recipes.", rich_markup_mode=None)

Pairs = Annotated[list[str] | None, Option(metavar="NAME=VALUE")]


@app.command()
def stage(
    action: Literal["record", "check"],
    experiment: Path,
    number: int,
    output: Path,
    input: Pairs = None,
    setting: Pairs = None,
    unrecorded: Literal["exists", "optional", "unfinished"] = "exists",
) -> None:
    """Record what a stage was made from, or check that its output is neither missing nor stale."""
    from newaconf.experiments.stages import Stage

    inputs, settings = (dict(pair.split("=", 1) for pair in pairs or ()) for pairs in (input, setting))
    this = Stage(experiment, number, output, inputs, settings)
    if action == "record":
        this.record()
    else:
        this.check(unrecorded)


@app.command()
def results(experiment: Path) -> None:
    """Write and print RESULTS.md."""
    from newaconf.experiments.results import write_results

    print(write_results(experiment), end="")


@app.command()
def heads(model: Path) -> None:
    """Print the heads of a model folder, or `whisper`."""
    from newaconf.model.folder import read_config
    from newaconf.model.whisper_folder import is_whisper

    print("whisper" if is_whisper(model) else " ".join(read_config(model).heads))
