"""A training run from its manifests to its model: check the inputs, then begin or resume."""

import hashlib
import logging
import math
import os
import time
from pathlib import Path

import torch

from newaconf.data.manifest import fingerprint, read_transcribed
from newaconf.errors import UserError
from newaconf.files import to_json_lines, write_atomically
from newaconf.model.device import choose_device
from newaconf.model.folder import is_model_folder
from newaconf.port.source import open_model
from newaconf.settings import require
from newaconf.train.config import TrainConfig, load_config
from newaconf.train.examples import Corpus, load_corpus
from newaconf.train.loop import Loop
from newaconf.train.run_folder import RunFolder, Summary
from newaconf.train.start import starting_model
from newaconf.train.transducer_loss import import_rnnt_loss

logger = logging.getLogger(__name__)

_MAX_SKIPPED_CLIPS_SHOWN = 20


def train(
    train_manifest: str | os.PathLike[str],
    dev_manifest: str | os.PathLike[str],
    out: str | os.PathLike[str],
    config: TrainConfig | None = None,
    *,
    init: str | os.PathLike[str] | None = None,
    language: str | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    max_hours: float | None = None,
    device: str | None = None,
    overwrite: bool = False,
) -> Summary:
    """Train in the folder `out`, or resume there, and leave the epoch with the best dev CER in `out/model`.

    Without `tokenizer`, a run from `init` keeps that model's and a run from scratch learns its own.
    """
    deadline = math.inf if max_hours is None else time.monotonic() + 3600 * max_hours
    config = config or load_config(fine_tuning=init is not None)
    folder, chosen_device = RunFolder(Path(out)), choose_device(device)
    if init is not None and Path(init).resolve() in (folder.model.resolve(), folder.best.resolve()):
        raise UserError(f"Training in {out} would replace {init}, which it starts from. Use another folder.")
    train_set = read_transcribed(Path(train_manifest), "learn from")
    dev_set = read_transcribed(Path(dev_manifest), "score against")

    pretrained = None if init is None else open_model(init, language=language)
    texts = [utterance.text for utterance in train_set]
    model = starting_model(texts, config, pretrained, None if tokenizer is None else Path(tokenizer))
    if model.transducer:
        import_rnnt_loss()  # Fail now, and not after all the audio has been read.
    inputs = {
        "training clips": fingerprint(train_set),
        "dev clips": fingerprint(dev_set),
        "pretrained model": pretrained and pretrained.fingerprint(),
        "tokenizer": hashlib.sha256("\n".join(model.tokenizer.pieces).encode()).hexdigest(),
    }
    del pretrained

    with folder.locked():
        resuming = folder.holds_this_run(config, inputs, overwrite=overwrite)
        summary = folder.read_summary() if resuming else None
        if summary and summary.finished and is_model_folder(folder.model):
            logger.info("This run has already finished. Its model is %s.", folder.model)
            return summary
        resuming = resuming and folder.can_resume(overwrite=overwrite)
        logger.info("Starting from %s.", "scratch" if init is None else init)
        corpus = load_corpus(train_set, dev_set, model, config)
        _report_skipped(corpus)
        require(bool(corpus.train), f"No clip of {train_manifest} can be trained on, for the reasons above.")
        require(
            any(audio is not None for audio in corpus.dev_audio), f"No clip of {dev_manifest} can be read."
        )
        if not resuming:
            folder.begin(config, inputs)
        write_atomically(folder.skipped, to_json_lines(corpus.skipped))
        try:
            return Loop(model.to(chosen_device), corpus, config, folder).train_until(deadline)
        except torch.OutOfMemoryError:
            raise UserError(
                "The GPU is out of memory. Lower batch_seconds, and raise accumulate to match. "
                f"{folder.how_to_change_settings}"
            ) from None


def _report_skipped(corpus: Corpus) -> None:
    for row in corpus.skipped[:_MAX_SKIPPED_CLIPS_SHOWN]:
        logger.warning("%s", row["error"])
    if corpus.skipped:
        logger.warning(
            "%d clips cannot be used; unused.jsonl in the run's folder lists them.", len(corpus.skipped)
        )
