"""A training run from its manifests to its model: check the inputs, then begin or resume."""

import hashlib
import logging
import math
import os
import time
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch

from newaconf import settings
from newaconf.audio.noise import Noise
from newaconf.data.inputs import gather_utterances
from newaconf.data.manifest import Utterance, fingerprint, read_manifest, read_transcribed
from newaconf.errors import UserError
from newaconf.files import to_json_lines, write_atomically
from newaconf.model.folder import CONFIG_FILE
from newaconf.model.network import Model
from newaconf.model.whisper import Whisper
from newaconf.port.source import open_any_model
from newaconf.settings import require
from newaconf.train.audio_store import AudioStore
from newaconf.train.config import TrainConfig, load_config
from newaconf.train.curves import Dashboard, check_installed, dashboard
from newaconf.train.examples import Corpus, load_corpus
from newaconf.train.loop import Loop
from newaconf.train.processes import joined
from newaconf.train.run_folder import RunFolder, Settings, Summary
from newaconf.train.start import starting_learner
from newaconf.train.transducer_loss import check_torchaudio

logger = logging.getLogger(__name__)

Location = str | os.PathLike[str]

_MAX_SKIPPED_CLIPS_SHOWN = 20


def train(
    train_manifest: Location | Sequence[Location],
    dev_manifest: Location,
    out: Location,
    config: TrainConfig | None = None,
    *,
    init: Location | None = None,
    language: str | None = None,
    tokenizer: Location | None = None,
    noise: Location | None = None,
    max_hours: float | None = None,
    log_to: Dashboard | None = None,
    device: str | None = None,
    overwrite: bool = False,
) -> Summary:
    """Train in the folder `out`, or resume there, and leave the epoch that is best on dev in `out/model`.

    Without `tokenizer`, a run from `init` keeps that model's and a run from scratch learns its own.
    `noise` is a folder of recordings, which augmentation then adds in place of Gaussian noise.
    """
    deadline = math.inf if max_hours is None else time.monotonic() + 3600 * max_hours
    folder = RunFolder(Path(out))
    with ExitStack() as stack:
        processes = stack.enter_context(joined(device))
        check_installed(log_to)
        if init is not None and Path(init).resolve() in (folder.model.resolve(), folder.best.resolve()):
            raise UserError(
                f"Training in {out} would replace {init}, which it starts from. Use another folder."
            )
        train_set, dev_set = (
            _read_training(train_manifest),
            read_transcribed(Path(dev_manifest), "score against"),
        )
        noises = [] if noise is None else gather_utterances([Path(noise)], Path())
        pretrained = None if init is None else open_any_model(init, language=language)
        inputs = _identify(train_set, dev_set, noises, pretrained) | {"number of processes": processes.count}

        defaults = load_config(fine_tuning=init is not None, whisper=isinstance(pretrained, Whisper))
        wanted = Settings(config or defaults, defaults)
        chosen = folder.settings_to_resume(wanted, inputs)
        start = partial(
            starting_learner,
            [utterance.text for utterance in train_set],
            pretrained=pretrained,
            tokenizer_path=None if tokenizer is None else Path(tokenizer),
        )
        learner = start(chosen.config)
        inputs["tokenizer"] = _tokenizer_hash(learner.model)
        if chosen != folder.settings_to_resume(wanted, inputs):  # With another tokenizer it is a new run.
            chosen, learner = wanted, start(wanted.config)
            inputs["tokenizer"] = _tokenizer_hash(learner.model)
        if chosen.config != wanted.config:
            logger.info("This run keeps the defaults of the release that it began with.")
        require(
            chosen.config.augmentation.adds_noise or not noises,
            f"No setting would add the noise of {noise}. Set augmentation.static, .dynamic or .noisy_share.",
        )
        if isinstance(learner.model, Model) and learner.model.transducer:
            check_torchaudio(processes.device)  # Fail now, and not after all the audio has been read.
        del pretrained, start

        processes.first(lambda: stack.enter_context(folder.locked()))
        resuming = folder.holds_this_run(chosen, inputs, overwrite=overwrite)
        summary = folder.read_summary() if resuming else None
        if summary and summary.finished and (folder.model / CONFIG_FILE).is_file():
            logger.info("This run has already finished. Its model is %s.", folder.model)
            return summary
        resuming = resuming and folder.can_resume(overwrite=overwrite)

        logger.info("Starting from %s.", "scratch" if init is None else init)
        audio = stack.enter_context(AudioStore(learner.model.sample_rate))
        added_noise = Noise([each.clip for each in noises], audio.sample_rate)
        corpus = load_corpus(train_set, dev_set, learner, audio)
        _report_skipped(corpus)
        require(bool(corpus.train), "No training clip can be trained on, for the reasons above.")
        require(bool(corpus.dev), f"No clip of {dev_manifest} can be read.")
        require(len(corpus.train) >= processes.count, "There are more processes than clips. Lower --nproc.")
        del train_set

        processes.gather(None)  # All have looked at the folder before the first changes it.
        if not resuming:
            processes.first(lambda: folder.begin(chosen, inputs))
        processes.first(lambda: write_atomically(folder.skipped, to_json_lines(corpus.skipped)))
        log = stack.enter_context(
            dashboard(log_to if processes.rank == 0 else None, folder.path, settings.as_dict(chosen.config))
        )
        try:
            return Loop(learner.to(processes.device), corpus, added_noise, folder, processes).train_until(
                deadline, log
            )
        except torch.OutOfMemoryError:
            raise UserError(
                "The GPU is out of memory. Lower batch_seconds, and raise accumulate to match. "
                f"{folder.how_to_change_settings}"
            ) from None


def _read_training(manifests: Location | Sequence[Location]) -> list[Utterance]:
    """Manifests after the first may be empty, as one of pseudo-labels is when none was good enough."""
    first, *more = map(Path, [manifests] if isinstance(manifests, str | os.PathLike) else manifests)
    return read_transcribed(first, "learn from") + [each for path in more for each in read_manifest(path)]


def _identify(
    train: list[Utterance], dev: list[Utterance], noises: list[Utterance], pretrained: Model | Whisper | None
) -> dict[str, Any]:
    return {
        "training clips": fingerprint(train),
        "dev clips": fingerprint(dev),
        "noise": fingerprint(noises) if noises else None,
        "pretrained model": pretrained and pretrained.fingerprint(),
    }


def _tokenizer_hash(model: Model | Whisper) -> str | None:
    return (
        hashlib.sha256("\n".join(model.tokenizer.pieces).encode()).hexdigest()
        if isinstance(model, Model)
        else None
    )


def _report_skipped(corpus: Corpus) -> None:
    for row in corpus.skipped[:_MAX_SKIPPED_CLIPS_SHOWN]:
        logger.warning("%s", row["error"])
    if corpus.skipped:
        logger.warning(
            "%d clips cannot be used; unused.jsonl in the run's folder lists them.", len(corpus.skipped)
        )
