"""Commands that make manifests: from a corpus, from raw recordings, or from a recording and its text."""

import logging
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

import newaconf
from newaconf.cli.options import (
    SOME_CLIPS_FAILED,
    AsJson,
    BatchSize,
    Channel,
    Device,
    Head,
    Inputs,
    Language,
    Model,
    Overwrite,
    Precision,
)
from newaconf.utils.files import to_json

logger = logging.getLogger(__name__)

Manifest = Annotated[Path, Option("--output", "-o", metavar="OUT.jsonl", help="The manifest to write.")]


def prepare(
    source: Annotated[
        str,
        Argument(
            help="A folder; a CSV, TSV, .xlsx, .ods, manifest, parquet, ELAN or TextGrid file; "
            "a Hub dataset id; or openslr43."
        ),
    ],
    out_dir: Annotated[Path, Argument(help="The folder to write the manifests in.")],
    language: Annotated[
        str | None, Option(help="The language to take, as the corpus names it: ne_np, nepali, ...")
    ] = None,
    tier: Annotated[
        list[str] | None,
        Option(help="An ELAN or Praat tier that holds transcripts, or a pattern such as 'tx@*'. Repeatable."),
    ] = None,
    column: Annotated[
        list[str] | None,
        Option(
            metavar="ROLE=NAME",
            help="The column of a table that holds the text, audio, speaker, start, end, ... Repeatable.",
        ),
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Write train.jsonl, dev.jsonl and test.jsonl for a corpus."""
    from newaconf.data import SKIPPED

    columns = _parse_columns(column or [])
    prepared = newaconf.prepare(
        source, out_dir, language=language, tiers=tier or (), columns=columns, overwrite=overwrite
    )
    for split, rows in prepared.splits.items():
        hours = sum(row.get("duration", 0) for row in rows) / 3600
        print(f"{split}: {len(rows):,} utterances, {hours:.2f} hours")
    print(f"{prepared.repeated_share:.1%} of test sentences also occur in train.")
    if prepared.skipped:
        logger.warning("%s lists what cannot be used: %d in all.", out_dir / SKIPPED, len(prepared.skipped))
        raise SystemExit(SOME_CLIPS_FAILED)


def _parse_columns(assignments: list[str]) -> dict[str, str]:
    columns = {}
    for assignment in assignments:
        role, equals, name = map(str.strip, assignment.partition("="))
        if not equals or role.lower() in columns:
            message = f"'{assignment}': write each role once, as in text=Newari."
            raise BadParameter(message, param_hint="--column")
        columns[role.lower()] = name
    return columns


def stats(
    sources: Annotated[
        list[Path], Argument(metavar="MANIFEST|TEXT...", help="Files, or a folder that prepare wrote.")
    ],
    as_json: AsJson = False,
) -> None:
    """Count sentences, words and hours."""
    from newaconf.data import describe, format_description

    description = describe(sources)
    if as_json:
        splits = {name: asdict(split) for name, split in description.splits.items()}
        print(to_json(asdict(description.total) | ({"splits": splits} if len(splits) > 1 else {})), end="")
    else:
        print(format_description(description))
    if description.failed_clips:
        raise SystemExit(SOME_CLIPS_FAILED)


def segment(
    inputs: Inputs,
    output: Manifest,
    max_seconds: Annotated[float, Option(min=1, help="The longest segment.")] = 15.0,
    overwrite: Overwrite = False,
) -> None:
    """Cut recordings at their pauses, into a manifest of offsets. No audio is copied."""
    from newaconf.data import segment_recordings

    segmented = segment_recordings(inputs, output, max_seconds=max_seconds, overwrite=overwrite)
    hours = sum(row["duration"] for row in segmented.rows) / 3600
    print(f"{len(segmented.rows):,} segments, {hours:.3f} hours")
    if segmented.failures:
        logger.warning("%d of the recordings could not be read.", len(segmented.failures))
        raise SystemExit(SOME_CLIPS_FAILED)


def pseudo_label(
    model: Model,
    inputs: Inputs,
    output: Manifest,
    max_seconds: Annotated[float, Option(help="Drop longer clips.")] = 15.0,
    min_words: Annotated[int, Option(min=1, help="Drop transcripts of fewer words.")] = 2,
    min_confidence: Annotated[
        float, Option(min=0, max=1, help="Drop transcripts whose tokens have a lower mean probability.")
    ] = 0.7,
    exclude: Annotated[
        list[Path] | None,
        Option(metavar="MANIFEST", help="Drop clips that share audio with this one; may be repeated."),
    ] = None,
    head: Head = None,
    language: Language = None,
    batch_size: BatchSize = 32,
    device: Device = None,
    precision: Precision = "auto",
    as_json: AsJson = False,
    overwrite: Overwrite = False,
) -> None:
    """Make a training manifest of a model's confident transcripts, and count what each filter drops."""
    from newaconf.train import write_pseudo_labels

    report = write_pseudo_labels(
        model,
        inputs,
        output,
        max_seconds=max_seconds,
        min_words=min_words,
        min_confidence=min_confidence,
        exclude=exclude or (),
        head=head,
        language=language,
        batch_size=batch_size,
        device=device,
        precision=precision,
        overwrite=overwrite,
    )
    print(to_json(asdict(report)) if as_json else report.table(), end="")
    if report.dropped["unreadable"].clips:
        raise SystemExit(SOME_CLIPS_FAILED)


def align(
    model: Model,
    audio: Annotated[Path, Argument(help="A recording, of any length.")],
    text: Annotated[Path, Argument(help="Its transcript, as plain text or subtitles.")],
    output: Annotated[
        Path,
        Option("--output", "-o", metavar="OUT", help="A .jsonl manifest, an .eaf, a .TextGrid or subtitles."),
    ],
    max_seconds: Annotated[float, Option(help="The longest clip.")] = 15.0,
    min_score: Annotated[
        float, Option(help="Drop clips that match their text less well, from 0 to 1.")
    ] = 0.1,
    channel: Channel = None,
    language: Language = None,
    device: Device = None,
    overwrite: Overwrite = False,
) -> None:
    """Cut a long recording and its transcript into training clips, and list what does not match."""
    aligned = newaconf.align(
        model,
        audio,
        text,
        output,
        max_seconds=max_seconds,
        min_score=min_score,
        channel=channel,
        language=language,
        device=device,
        overwrite=overwrite,
    )
    print(aligned.table(), end="")
    if aligned.lost_text:
        raise SystemExit(SOME_CLIPS_FAILED)
