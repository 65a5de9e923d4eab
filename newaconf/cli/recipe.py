"""The bookkeeping that the recipes call for, so that their shell holds only order and options."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Typer

app = Typer(help="Used by the recipes.", rich_markup_mode=None)

Inputs = Annotated[list[str] | None, Argument(metavar="NAME=VALUE...")]


def _named(inputs: list[str] | None) -> dict[str, str]:
    return dict(item.split("=", 1) for item in inputs or ())


@app.command()
def record(experiment: Path, stage: int, inputs: Inputs = None, output: Path | None = None) -> None:
    """Note what a stage was made from."""
    from newaconf.experiments.stages import record_stage

    record_stage(experiment, stage, _named(inputs), output)


@app.command()
def check(experiment: Path, stage: int, inputs: Inputs = None, output: Path | None = None) -> None:
    """Fail if the output of a stage is missing or stale."""
    from newaconf.experiments.stages import check_stage

    check_stage(experiment, stage, _named(inputs), output)


@app.command()
def results(experiment: Path) -> None:
    """Write and print RESULTS.md."""
    from newaconf.experiments.results import write_results

    print(write_results(experiment), end="")
