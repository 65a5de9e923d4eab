"""The command that writes RESULTS.md, and the hidden ones with which the recipes keep their books."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option, Typer

from newaconf.cli.options import Overwrite
from newaconf.utils.files import read_json

app = Typer(help="Used by the recipes.", rich_markup_mode=None)

Assignments = Annotated[list[str] | None, Option(metavar="NAME=VALUE")]


def results(
    exp_dir: Annotated[Path, Argument(help="The --exp-dir of a recipe.")],
    experiments: Annotated[
        bool, Option("--experiments", help="Compare the paper's experiments, even if decode/ is there too.")
    ] = False,
) -> None:
    """Score what a recipe has transcribed, and write and print its RESULTS.md."""
    from newaconf.experiments.results import write_results

    print(write_results(exp_dir, experiments=experiments), end="")


@app.command()
def stage(
    action: Literal["check", "up-to-date", "unfinished", "finish"],
    exp_dir: Path,
    name: str,
    reads: list[str] | None = None,
    writes: str | None = None,
    option: Assignments = None,
    path_option: Assignments = None,
) -> None:
    """Compare a stage with its record, or write the record. up-to-date answers with status 0 or 1."""
    from newaconf.experiments.stages import Stage

    options = dict(each.split("=", 1) for each in option or ())
    path_options = dict(each.split("=", 1) for each in path_option or ())
    this = Stage(exp_dir, name, reads or (), writes, options, path_options)
    match action:
        case "check":
            this.check()
        case "up-to-date":
            raise SystemExit(0 if this.is_up_to_date() else 1)
        case "unfinished":
            this.mark_unfinished()
        case "finish":
            this.finish()


@app.command()
def bundle(
    exp_dir: Path,
    model: Path,
    greedy: Path | None = None,
    fused: Path | None = None,
    lm: Path | None = None,
    overwrite: Overwrite = False,
) -> None:
    """Give a model the scores of the transcripts in two folders, and the language model if it helps."""
    from newaconf.experiments.bundle import bundle_decoded

    bundle_decoded(exp_dir, model, greedy, fused, lm, overwrite=overwrite)


@app.command()
def info(fact: Literal["heads", "from-scratch", "unfinished"], folder: Path) -> None:
    """Print the heads of a model folder, or true or false for a training folder. Either may be missing."""
    run, summary = folder / "run.json", folder / "summary.json"
    match fact:
        case "heads":
            if folder.exists():
                from newaconf.model import load_model

                print(*load_model(folder).heads)
        case "from-scratch":
            from_scratch = run.is_file() and not read_json(run).get("inputs", {}).get("pretrained model")
            print("true" if from_scratch else "false")
        case "unfinished":
            print("true" if summary.is_file() and not read_json(summary).get("finished") else "false")
