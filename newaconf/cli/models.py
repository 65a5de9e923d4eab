"""Commands that make tokenizers and models."""

import logging
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from newaconf.cli.options import SOME_CLIPS_FAILED, Device, Language, Model, Overwrite

logger = logging.getLogger(__name__)


def tokenizer(
    source: Annotated[Path, Argument(metavar="MANIFEST|TEXT")],
    out: Annotated[Path, Argument(help="The SentencePiece model to write.")],
    size: Annotated[int, Option(help="The number of pieces.")] = 128,
    kind: Annotated[Literal["bpe", "unigram"], Option("--type")] = "bpe",
    keep_punctuation: Annotated[bool, Option("--keep-punctuation", help="Learn punctuation too.")] = False,
    overwrite: Overwrite = False,
) -> None:
    """Learn a SentencePiece tokenizer from normalised text."""
    from newaconf.data.manifest import read_sentences
    from newaconf.files import write_outputs
    from newaconf.text.normalise import normalise
    from newaconf.text.tokenizer import train_tokenizer, warn_of_foreign_characters

    texts = [normalise(text, keep_punctuation=keep_punctuation) for text in read_sentences(source)]
    warn_of_foreign_characters(texts)
    learnt = train_tokenizer(texts, size, kind)
    write_outputs({out: learnt.serialised}, overwrite=overwrite)
    logger.info("Wrote %d %s pieces to %s.", len(learnt), kind, out)


def convert(
    source: Annotated[str, Argument(help="A .nemo or .ckpt file, a folder that holds one, or a Hub id.")],
    out_dir: Annotated[Path, Argument(help="The model folder to write.")],
    language: Language = None,
    tokenizer: Annotated[
        Path | None, Option(help="The tokenizer.model of a .ckpt, if not beside it.")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Turn a NeMo checkpoint or a Whisper into a model folder."""
    from newaconf.model.folder import save_model
    from newaconf.port.source import open_any_model

    model = open_any_model(source, language=language, tokenizer=tokenizer)
    save_model(model, out_dir, overwrite=overwrite)
    logger.info("Wrote %s: %s parameters.", out_dir, f"{model.parameter_count():,}")


def train(
    train: Annotated[Path, Option(help="The manifest to learn from.")],
    dev: Annotated[Path, Option(help="The manifest on which the best epoch is chosen.")],
    out: Annotated[Path, Option(help="The experiment folder. The model goes in its model/.")],
    init: Annotated[str | None, Option(help="A model to fine-tune: folder, checkpoint or Hub id.")] = None,
    language: Language = None,
    head: Annotated[
        Literal["ctc", "rnnt", "hybrid"] | None,
        Option(help="What to train. The default is what --init has, or ctc."),
    ] = None,
    tokenizer: Annotated[
        Path | None, Option(help="A tokenizer.model. The default is that of --init, or a new BPE-128.")
    ] = None,
    config: Annotated[str, Option(metavar="PRESET|YAML", help="default, paper, or a YAML file.")] = "default",
    assignments: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change one setting; may be repeated.")
    ] = None,
    max_hours: Annotated[
        float | None, Option(min=0, help="Stop after this long. The same command then resumes.")
    ] = None,
    device: Device = None,
    overwrite: Overwrite = False,
) -> None:
    """Train from scratch or fine-tune. Run it again to resume."""
    from newaconf.train.config import load_config
    from newaconf.train.run import train as run

    summary = run(
        train,
        dev,
        out,
        load_config(
            config, [*(assignments or ()), *([f"head={head}"] if head else ())], fine_tuning=init is not None
        ),
        init=init,
        language=language,
        tokenizer=tokenizer,
        max_hours=max_hours,
        device=device,
        overwrite=overwrite,
    )
    if summary.skipped_clips:
        raise SystemExit(SOME_CLIPS_FAILED)


def danda(
    model: Model,
    train: Annotated[Path, Option(help="A manifest in which some transcripts end in a danda.")],
    dev: Annotated[Path, Option(help="The manifest on which the threshold is chosen.")],
    out: Annotated[Path, Option(help="The model folder to write.")],
    language: Language = None,
    device: Device = None,
    overwrite: Overwrite = False,
) -> None:
    """Give a model a head that ends whole sentences with a danda."""
    from newaconf import load
    from newaconf.model.folder import save_model
    from newaconf.model.whisper import require_conformer
    from newaconf.train.danda import fit_danda

    recognizer = load(model, language=language, device=device)
    require_conformer(recognizer.model, "A danda head")
    fit = fit_danda(recognizer, train, dev)
    save_model(fit.model, out, overwrite=overwrite)
    print(
        f"Threshold {fit.model.config.danda_threshold:.3f}: {fit.dev_errors} of {fit.dev_clips} dev clips "
        f"end wrongly, against {fit.dev_errors_without_head} with no danda."
    )
    if fit.failed_clips:
        raise SystemExit(SOME_CLIPS_FAILED)
