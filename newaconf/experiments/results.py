"""A recipe's RESULTS.md."""

from itertools import product
from pathlib import Path
from typing import get_args

from newaconf.data.manifest import read_sentences
from newaconf.data.splits import repeated_share
from newaconf.errors import UserError
from newaconf.experiments.stages import RESULTS_FILE
from newaconf.files import read_json, write_atomically
from newaconf.model.config import Head
from newaconf.model.folder import read_config
from newaconf.scoring.rates import score_file

_SYSTEMS = {"pretrained": "pretrained, untouched", "model": "trained"}


def write_results(experiment: Path) -> str:
    """Score the transcripts under `experiment/decode`, write the report, and return it."""
    default = ("model", read_config(experiment / "model").default_head, "test")
    rows, headline = [], None
    for system, head, split in product(_SYSTEMS, get_args(Head), ("dev", "test")):
        path = experiment / "decode" / system / head / f"{split}.jsonl"
        if path.is_file():
            scores = score_file(path)
            rates = " | ".join(f"{scores.as_dict()[key]:.2f}" for key in ("cer", "wer", "pi_cer", "pi_wer"))
            rows.append(
                f"| {_SYSTEMS[system]} | {head} | {split} | {rates} | {scores.utterances} | {scores.failed} |"
            )
            if (system, head, split) == default:
                headline = f"Test CER {scores.cer:.2f}, WER {scores.wer:.2f}"
    if headline is None:
        raise UserError(f"{experiment} has no test transcripts. Run the recipe with --stage 5 first.")

    train, test = (read_sentences(experiment / "data" / f"{split}.jsonl") for split in ("train", "test"))
    report = "\n".join(
        [
            "# Results",
            "",
            "Greedy decoding, in percent. CER and WER are on raw text; pi is punctuation-insensitive.",
            "",
            "| Model | Head | Split | CER | WER | pi CER | pi WER | Clips | Failed |",
            "|---|---|---|--:|--:|--:|--:|--:|--:|",
            *rows,
            "",
            *_training_notes(experiment / "summary.json"),
            f"- {repeated_share(train, test):.1%} of the test sentences also occur in training.",
            "",
            headline,
            "",
        ]
    )
    write_atomically(experiment / RESULTS_FILE, report)
    return report


def _training_notes(path: Path) -> list[str]:
    if not path.is_file():
        return []
    run = read_json(path)
    notes = [
        f"- {run['parameters']:,} parameters, trained for {run['minutes']:.1f} minutes on {run['device']}."
    ]
    if run["best_epoch"]:
        notes.append(
            f"- Epoch {run['best_epoch']} of {run['epochs']} had the lowest dev CER, and is scored here."
        )
    if not run["finished"]:
        notes.append(
            f"- **Unfinished**: {run['epochs']} of {run['planned_epochs']} epochs. Run again to resume."
        )
    if run["skipped_clips"]:
        notes.append(f"- {run['skipped_clips']} clips could not be used in training; see unused.jsonl.")
    return notes
