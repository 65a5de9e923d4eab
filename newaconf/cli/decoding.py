"""Commands that transcribe, and that make and tune the language model for it."""

import logging
import shlex
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, BadParameter, Option

import newaconf
from newaconf.cli.options import (
    SOME_CLIPS_FAILED,
    BatchSize,
    Channel,
    Device,
    Head,
    Language,
    Lm,
    Model,
    NoLm,
    Overwrite,
    Precision,
    chosen_lm,
)
from newaconf.utils.errors import UserError

logger = logging.getLogger(__name__)

Beam = Annotated[
    int | None,
    Option(min=1, help="Search with this many hypotheses. With --lm: as tuned, or 128, or 16 for RNN-T."),
]
LmWeight = Annotated[float | None, Option(min=0, help="The default is as tuned, or 0.4.")]
WordBonus = Annotated[float | None, Option(help="The default is as tuned, or 0.5.")]
UnseenCost = Annotated[
    float | None, Option(min=0, help="How much an unseen word pays for its spelling: as tuned, or 1.")
]
BlankPenalty = Annotated[
    float | None, Option(min=0, help="More leaves out less of the speech. With --lm: as tuned, or 1.")
]
Words = Annotated[
    Path | None, Option(help="Favour these words and names: one on each line, or a LIFT or Toolbox lexicon.")
]
Script = Annotated[
    Literal["newa", "iso15919"] | None,
    Option(help="Write Devanagari as Newa (Prachalit), or in the Latin letters of ISO 15919."),
]


def _known_format(name: str | None) -> str | None:
    from newaconf.formats import format_names

    if name is not None and name not in format_names():
        raise BadParameter(f"'{name}' is not one of {', '.join(format_names())}.")
    return name


def transcribe(
    model: Model,
    inputs: Annotated[
        list[str], Argument(metavar="AUDIO|FOLDER|MANIFEST|EAF...", help="Or - for audio on standard input.")
    ],
    output: Annotated[
        str | None,
        Option(
            "--output",
            "-o",
            metavar="FILE|FOLDER/",
            help="A folder gets a file for each recording. The default is standard output.",
        ),
    ] = None,
    format: Annotated[
        str | None,
        Option(
            metavar="NAME",
            callback=_known_format,
            help="text, jsonl, srt, vtt, eaf, textgrid or rttm. By default, the output's name decides.",
        ),
    ] = None,
    timestamps: Annotated[
        bool, Option("--timestamps", help="Add segments and words to JSON rows, with times and confidence.")
    ] = False,
    channel: Channel = None,
    speakers: Annotated[
        str | None,
        Option(
            metavar="N|auto|channels|FILE.rttm",
            help="Say who speaks: N voices, as many as are found, one on each channel, or as a file lists.",
        ),
    ] = None,
    tier: Annotated[
        list[str] | None, Option(help="In an .eaf, fill the empty annotations of this tier; may be repeated.")
    ] = None,
    head: Head = None,
    lm: Lm = None,
    no_lm: NoLm = False,
    words: Words = None,
    beam: Beam = None,
    lm_weight: LmWeight = None,
    word_bonus: WordBonus = None,
    unseen_cost: UnseenCost = None,
    blank_penalty: BlankPenalty = None,
    n_best: Annotated[int, Option(min=0, help="Add this many scored hypotheses to each JSON row.")] = 0,
    script: Script = None,
    language: Language = None,
    batch_size: BatchSize = 32,
    device: Device = None,
    precision: Precision = "auto",
    nproc: Annotated[
        int | None, Option(min=1, help="Share the work among this many processes, each with its own GPU.")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Transcribe recordings of any length.

    Status 3 means that some clips failed or were cut short, or that an edited transcript is out of date.
    """
    result = newaconf.transcribe(
        model,
        inputs,
        output,
        format=format,
        timestamps=timestamps,
        channel=channel,
        speakers=speakers,
        tiers=tier or (),
        head=head,
        lm=chosen_lm(lm, no_lm),
        words=words,
        beam=beam,
        lm_weight=lm_weight,
        word_bonus=word_bonus,
        unseen_cost=unseen_cost,
        blank_penalty=blank_penalty,
        n_best=n_best,
        script=script,
        language=language,
        batch_size=batch_size,
        device=device,
        precision=precision,
        nproc=nproc,
        overwrite=overwrite,
    )
    print(result.text, end="")
    if result.failed_clips or result.cut_short_clips or result.stale:
        raise SystemExit(SOME_CLIPS_FAILED)


def lm(
    sources: Annotated[
        list[Path], Argument(metavar="MANIFEST|TEXT...", help="Training transcripts, and outside text.")
    ],
    out: Annotated[Path, Option("--out", "-o", help="The .arpa or .arpa.gz file to write.")],
    order: Annotated[int, Option(min=1, max=10, help="The length of the longest n-grams.")] = 5,
    prune: Annotated[
        str, Option(metavar="0,0,1", help="For each length, drop n-grams seen at most this often.")
    ] = "0",
    model: Annotated[str | None, Option(help="The acoustic model whose spelling to follow.")] = None,
    language: Language = None,
    units: Annotated[
        Literal["words", "pieces"], Option(help="Count words, or the pieces of --model.")
    ] = "words",
    dev: Annotated[Path | None, Option(help="Report perplexity on this, and --exclude it.")] = None,
    exclude: Annotated[
        list[Path] | None, Option(help="Drop its sentences from outside text; may be repeated.")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Estimate an n-gram language model, and write it as ARPA."""
    try:
        thresholds = [int(count) for count in prune.replace(",", " ").split()]
    except ValueError:
        raise UserError(f"--prune takes whole numbers, such as 0,0,1, not '{prune}'.") from None
    fit = newaconf.build_lm(
        sources,
        out,
        order=order,
        prune=thresholds,
        model=model,
        language=language,
        units=units,
        dev=dev,
        exclude=exclude or (),
        overwrite=overwrite,
    ).dev
    if fit:
        print(f"Perplexity: {fit.perplexity:.1f} ({fit.perplexity_without_oov:.1f} without unseen {units})")
        print(f"Out of vocabulary: {fit.oov_rate:.2%} ({fit.oov_units:,} of {fit.units:,} {units})")


def tune(
    model: Model,
    lm: Annotated[Path, Option(help="An ARPA file or KenLM binary. The choice is stored beside it.")],
    dev: Annotated[Path, Option(help="The manifest to tune on. Never the test set.")],
    head: Head = None,
    beam: Annotated[int | None, Option(min=1, help="The default is 128 for CTC and 16 for RNN-T.")] = None,
    plot: Annotated[Path | None, Option(help="The PNG to draw. The default is LM.HEAD.png.")] = None,
    language: Language = None,
    device: Device = None,
    overwrite: Overwrite = False,
) -> None:
    """Choose the settings of the search that transcribe then uses with this --lm."""
    tuning = newaconf.tune(
        model, lm, dev, head=head, beam=beam, plot=plot, language=language, device=device, overwrite=overwrite
    )
    greedy, best = tuning.greedy, tuning.scores
    print(f"Chose {tuning.best}, of {len(tuning.trials)} tried.")
    print(f"Dev CER {greedy.cer:.2f} to {best.cer:.2f}, WER {greedy.wer:.2f} to {best.wer:.2f}.")
    if tuning.lowers_both_rates(tuning.best) and Path(model).is_dir():
        command = shlex.join(["newaconf", "bundle", model, "--lm", str(lm)])
        logger.info("A recipe makes this language model the default. Outside a recipe, run: %s", command)
    if best.failed:
        raise SystemExit(SOME_CLIPS_FAILED)
