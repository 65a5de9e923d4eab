"""Commands that make tokenizers and models."""

import logging
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from newaconf.cli.options import SOME_CLIPS_FAILED, Device, Overwrite

logger = logging.getLogger(__name__)


class TokenizerKind(StrEnum):
    bpe = "bpe"
    unigram = "unigram"


def tokenizer(
    source: Annotated[Path, Argument(metavar="MANIFEST|TEXT")],
    out: Annotated[Path, Argument(help="The SentencePiece model to write.")],
    size: Annotated[int, Option(help="The number of pieces.")] = 128,
    kind: Annotated[TokenizerKind, Option("--type")] = TokenizerKind.bpe,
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
    learnt = train_tokenizer(texts, size, kind.value)
    write_outputs({out: learnt.serialised}, overwrite=overwrite)
    logger.info("Wrote %d %s pieces to %s.", len(learnt), kind.value, out)


def convert(
    source: Annotated[str, Argument(help="A .nemo or .ckpt file, a folder that holds one, or a Hub id.")],
    out_dir: Annotated[Path, Argument(help="The model folder to write.")],
    tokenizer: Annotated[
        Path | None, Option(help="The tokenizer.model of a .ckpt, if not beside it.")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Turn a NeMo checkpoint into a model folder."""
    from newaconf.model.folder import save_model
    from newaconf.port.source import open_model

    model = open_model(source, tokenizer=tokenizer)
    save_model(model, out_dir, overwrite=overwrite)
    logger.info("Wrote %s: %s parameters.", out_dir, f"{model.parameter_count():,}")


def train(
    train: Annotated[Path, Option(help="The manifest to learn from.")],
    dev: Annotated[Path, Option(help="The manifest on which the best epoch is chosen.")],
    out: Annotated[Path, Option(help="The experiment folder. The model goes in its model/.")],
    init: Annotated[str | None, Option(help="A model to fine-tune: folder, checkpoint or Hub id.")] = None,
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
        load_config(config, assignments or (), fine_tuning=init is not None),
        init=init,
        tokenizer=tokenizer,
        max_hours=max_hours,
        device=device,
        overwrite=overwrite,
    )
    if summary.skipped_clips:
        raise SystemExit(SOME_CLIPS_FAILED)
