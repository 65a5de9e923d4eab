"""Commands that finish a model folder, and send it to the Hub."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import newaconf
from newaconf.cli.options import SOME_CLIPS_FAILED, Device, Language, Model, Overwrite, chosen_lm

ScoredManifest = Annotated[Path | None, Option(help="A manifest on which to score it for its card.")]


def bundle(
    model: Annotated[Path, Argument(help="A model folder, which is changed in place.")],
    lm: Annotated[
        Path | None, Option(help="An ARPA file to copy into it, with the settings that tune chose.")
    ] = None,
    no_lm: Annotated[bool, Option("--no-lm", help="Delete its language model; needs --overwrite.")] = False,
    dev: ScoredManifest = None,
    test: ScoredManifest = None,
    language: Annotated[
        list[str] | None, Option(help="The ISO 639 code of what it transcribes; may be repeated.")
    ] = None,
    license: Annotated[str | None, Option(help="Its licence, such as cc-by-nc-4.0.")] = None,
    base_model: Annotated[
        str | None, Option(help="The Hub id of the model that it was trained from.")
    ] = None,
    base_license: Annotated[str | None, Option(help="The licence of that model.")] = None,
    device: Device = None,
    overwrite: Overwrite = False,
) -> None:
    """Add a language model, scores and other facts to a model folder and its card.

    From then on, transcribe uses that language model by default.
    """
    card = newaconf.bundle(
        model,
        lm=chosen_lm(lm, no_lm),
        dev=dev,
        test=test,
        language=language or (),
        license=license,
        base_model=base_model,
        base_license=base_license,
        device=device,
        overwrite=overwrite,
    )
    scored = [each for each in card.scores if {"dev": dev, "test": test}[each.split]]
    for each in scored:
        print(f"{each.split.capitalize()} CER {each.cer:.2f}, WER {each.wer:.2f}: {each.method}.")
    if any(each.failed_clips for each in scored):
        raise SystemExit(SOME_CLIPS_FAILED)


def push(
    model: Model,
    repo: Annotated[str, Argument(help="The repository on the Hugging Face Hub, as owner/name.")],
    public: Annotated[
        bool, Option("--public", help="Make a new repository public, or send to one that is.")
    ] = False,
    with_lm: Annotated[
        bool, Option("--with-lm", help="Send the language model, which holds its text nearly word for word.")
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="List the files, and contact nobody.")] = False,
    language: Language = None,
    overwrite: Overwrite = False,
) -> None:
    """Send a model and its card to a private repository on the Hub."""
    upload = newaconf.push(
        model, repo, public=public, with_lm=with_lm, dry_run=dry_run, language=language, overwrite=overwrite
    )
    print(upload.url or upload.table())
