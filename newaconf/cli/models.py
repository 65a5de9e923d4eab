"""Commands that make models and their tokenizers."""

import os
import sys
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

import newaconf
from newaconf.cli.options import (
    SOME_CLIPS_FAILED,
    Device,
    Inputs,
    Language,
    Model,
    NoLm,
    Overwrite,
    chosen_lm,
)

# The options of a training run.
TrainManifests = Annotated[list[Path], Option(help="A manifest to learn from; may be repeated.")]
DevManifest = Annotated[Path, Option(help="The manifest on which the best epoch is chosen.")]
RunFolder = Annotated[Path, Option(help="The experiment folder. The model goes in its model/.")]
Init = Annotated[str | None, Option(help="A model to fine-tune: folder, checkpoint or Hub id.")]
TrainedHeads = Annotated[
    Literal["ctc", "rnnt", "hybrid"] | None,
    Option(help="What to train. The default is what --init has, or ctc."),
]
Tokenizer = Annotated[
    Path | None, Option(help="A tokenizer.model. The default is that of --init, or a new one.")
]
Config = Annotated[
    str, Option(metavar="PRESET|YAML", help="default, frozen, paper, cpu-hour, or a YAML file.")
]
Assignments = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change one setting; may be repeated.")
]
Noise = Annotated[
    Path | None, Option(metavar="FOLDER", help="Recordings for augmentation to add as its noise.")
]
MaxHours = Annotated[float | None, Option(min=0, help="Stop after this long. The same command then resumes.")]
Nproc = Annotated[int, Option(min=1, help="Train in this many processes, with a GPU for each.")]
LogTo = Annotated[Literal["tensorboard", "wandb"] | None, Option(help="Where else each epoch's metrics go.")]


def tokenizer(
    source: Annotated[Path, Argument(metavar="MANIFEST|TEXT")],
    out: Annotated[Path, Argument(help="The SentencePiece model to write.")],
    size: Annotated[int, Option(help="The number of pieces, unless they are characters.")] = 128,
    kind: Annotated[Literal["bpe", "unigram", "char"], Option("--type")] = "bpe",
    keep_punctuation: Annotated[bool, Option("--keep-punctuation", help="Learn punctuation too.")] = False,
    overwrite: Overwrite = False,
) -> None:
    """Learn a SentencePiece tokenizer from normalised text."""
    from newaconf.data import build_tokenizer

    build_tokenizer(source, out, size=size, kind=kind, keep_punctuation=keep_punctuation, overwrite=overwrite)


def convert(
    source: Annotated[str, Argument(help="A .nemo or .ckpt file, a folder that holds one, or a Hub id.")],
    out_dir: Annotated[Path, Argument(help="The model folder to write.")],
    language: Language = None,
    tokenizer: Annotated[
        Path | None, Option(help="The tokenizer.model of a .ckpt, if not beside it.")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Turn a NeMo checkpoint or a model from the Hub into a model folder."""
    from newaconf import port

    port.convert(source, out_dir, language=language, tokenizer=tokenizer, overwrite=overwrite)


def train(
    train: TrainManifests,
    dev: DevManifest,
    out: RunFolder,
    init: Init = None,
    language: Language = None,
    head: TrainedHeads = None,
    tokenizer: Tokenizer = None,
    config: Config = "default",
    assignments: Assignments = None,
    noise: Noise = None,
    max_hours: MaxHours = None,
    nproc: Nproc = 1,
    log_to: LogTo = None,
    device: Device = None,
    overwrite: Overwrite = False,
) -> None:
    """Train from scratch or fine-tune. Run it again to resume."""
    result = newaconf.finetune(
        train,
        dev,
        out,
        config,
        init=init,
        language=language,
        head=head,
        tokenizer=tokenizer,
        changes=assignments or (),
        noise=noise,
        max_hours=max_hours,
        nproc=nproc,
        log_to=log_to,
        device=device,
        overwrite=overwrite,
    )
    _end_run(result.skipped_clips)


def distill(
    teacher: Model,
    recordings: Inputs,
    train: TrainManifests,
    dev: DevManifest,
    out: RunFolder,
    lm: Annotated[Path | None, Option(help="The teacher's language model. The default is its own.")] = None,
    no_lm: NoLm = False,
    exclude: Annotated[
        list[Path] | None,
        Option(metavar="MANIFEST", help="Speech to keep out, besides --dev and a test.jsonl beside it."),
    ] = None,
    init: Init = None,
    language: Language = None,
    head: TrainedHeads = None,
    tokenizer: Tokenizer = None,
    config: Config = "default",
    assignments: Assignments = None,
    noise: Noise = None,
    max_hours: MaxHours = None,
    nproc: Nproc = 1,
    log_to: LogTo = None,
    device: Device = None,
    overwrite: Overwrite = False,
) -> None:
    """Train a small, fast model from a large one and untranscribed recordings. Run it again to resume."""
    result = newaconf.distill(
        teacher,
        recordings,
        train,
        dev,
        out,
        config,
        lm=chosen_lm(lm, no_lm),
        exclude=exclude or (),
        init=init,
        language=language,
        head=head,
        tokenizer=tokenizer,
        changes=assignments or (),
        noise=noise,
        max_hours=max_hours,
        nproc=nproc,
        log_to=log_to,
        device=device,
        overwrite=overwrite,
    )
    _end_run(result.skipped_clips)


def _end_run(skipped_clips: int) -> None:
    from torch.distributed import is_torchelastic_launched

    if is_torchelastic_launched():
        # torchrun takes any status but 0 for a crash, and gloo's threads can abort Python's own shutdown.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)
    if skipped_clips:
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
    from newaconf.train import fit_danda

    fit = fit_danda(model, train, dev, out, language=language, device=device, overwrite=overwrite)
    print(
        f"Threshold {fit.threshold:.3f}: {fit.dev_errors} of {fit.dev_clips} dev clips "
        f"end wrongly, against {fit.dev_errors_without_head} with no danda."
    )
    if fit.failed_clips:
        raise SystemExit(SOME_CLIPS_FAILED)


def export(
    model: Model,
    out_dir: Annotated[Path, Argument(help="The folder to write the graphs and their tokens in.")],
    language: Language = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a model's heads as ONNX, in fp32 and int8, for sherpa-onnx or onnx-asr."""
    from newaconf.port import export_onnx

    export_onnx(model, out_dir, language=language, overwrite=overwrite)
