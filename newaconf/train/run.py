"""A training run from its manifests to its model: check the inputs, then begin or resume."""

import hashlib
import logging
import math
import pickle
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from newaconf.data import fingerprint
from newaconf.inference import Lm, Recognizer
from newaconf.model import AcousticModel, CtcModel, choose_device, describe_device, family_of
from newaconf.port import locate, open_model
from newaconf.train.checkpoints import Checkpointer
from newaconf.train.config import TrainConfig, TrainedHeads, load_config
from newaconf.train.curves import Dashboard, check_dashboard_installed, open_dashboard
from newaconf.train.dataset import (
    AudioStore,
    Manifests,
    SkippedClip,
    SkipReason,
    TrainingData,
    load_training_data,
)
from newaconf.train.distributed import Processes, run_in_processes
from newaconf.train.model_changes import ModelChanges, load_stored, require_savable
from newaconf.train.objective import Objective
from newaconf.train.rnnt_loss import check_torchaudio
from newaconf.train.run_folder import RunFolder, RunIdentity, RunSummary
from newaconf.train.student import Distillation
from newaconf.train.tasks import TaskMaker, baseline_task, starting_model
from newaconf.train.teacher import Teaching
from newaconf.train.trainer import Callback, Trainer
from newaconf.utils import settings
from newaconf.utils.errors import UserError, first_few, first_line, require
from newaconf.utils.files import StrPath, StrPaths, as_paths

logger = logging.getLogger(__name__)

# A folder, a checkpoint or a Hub id; or a model in memory, which may be compiled.
ModelSource = StrPath | Recognizer | torch.nn.Module

_MAX_SKIPPED_CLIPS_SHOWN = 20
_EVENTS = ("after_step", "after_epoch")


@dataclass(frozen=True)
class TrainResult(RunSummary):
    """What the run's `summary.json` says, and the folder of its model, which `newaconf.load` opens."""

    model: Path


def train(
    train: StrPaths,
    dev: StrPath,
    out: StrPath,
    config: TrainConfig | StrPath | None = None,
    *,
    init: ModelSource | None = None,
    task: TaskMaker | Objective | None = None,
    callbacks: Callback | Sequence[Callback] = (),
    language: str | None = None,
    head: TrainedHeads | None = None,
    tokenizer: StrPath | None = None,
    changes: str | Sequence[str] = (),
    noise: StrPath | None = None,
    max_hours: float | None = None,
    nproc: int = 1,
    log_to: Dashboard | None = None,
    device: str | None = None,
    overwrite: bool = False,
    resume: bool = False,
) -> TrainResult:
    """Fine-tune a model, or train one from scratch, as `newaconf train` does. The same call resumes a run.

    The epoch that is best on dev ends up in `out/model`. If no epoch beats `init`, that model does.

    Args:
        train: The manifest to learn from, or several.
        dev: The manifest on which the best epoch is chosen.
        out: The folder of the run.
        config: A preset's name, a YAML file or a `TrainConfig`. What it leaves unset takes the default of
            the model's family.
        init: The model to fine-tune: a folder, a checkpoint, a Hub id, a `Recognizer` or a bare model.
            A copy is trained, which has the same frozen weights, hooks and classes. Without it, a
            Conformer is trained from scratch.
        task: A subclass of `CtcTask` or `WhisperTask` with losses of its own, or a function that makes
            one from a model and a config.
        callbacks: Instances of `Callback`, which get the metrics of each step and epoch, and can stop the
            run. The result is then not `finished`.
        language: The language of a multilingual `init` that is not loaded yet, such as "ne".
        head: "ctc", "rnnt" or "hybrid". The default is what `init` has, or CTC.
        tokenizer: A `tokenizer.model`. The default is that of `init` if it suits the script, or a new one.
        changes: Settings to change, written as for `--set`, such as `["epochs=10"]`.
        noise: A folder of recordings, which augmentation adds in place of Gaussian noise.
        max_hours: Save and stop after this long. The result is then not `finished`.
        nproc: The number of processes, each of which takes a GPU. A script that asks for several must
            make this call under `if __name__ == "__main__":`, since each process imports it.
        log_to: "tensorboard" or "wandb", to send each epoch's metrics there too.
        device: "cpu", "cuda", "cuda:1" and so on. The default is the best at hand.
        overwrite: Replace a different run that `out` holds.
        resume: Vouch that your `task`, `callbacks`, hooks and classes are as they were when the run in
            `out` began. Without this, a run that has any of them counts as a different one.
    """
    require(nproc >= 1, f"'nproc' must be at least 1, not {nproc}.")
    deadline = math.inf if max_hours is None else time.monotonic() + 3600 * max_hours
    callbacks = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
    require(
        all(isinstance(each, Callback) and any(map(each.overrides, _EVENTS)) for each in callbacks),
        "Each of 'callbacks' must be an instance of a subclass of newaconf.train.Callback that overrides "
        f"{' or '.join(_EVENTS)}.",
    )
    objective, model = task if isinstance(task, Objective) else Objective(task), _model_in(init)
    with _as_source(init, out) as source:
        request = _Request(
            train=as_paths(train),
            dev=Path(dev),
            out=Path(out),
            config=config or "default",
            init=source,
            model_changes=ModelChanges.of(model, load_stored(source)) if model and source else None,
            objective=objective,
            callbacks=callbacks,
            language=None if model else language,
            head=head,
            tokenizer=None if tokenizer is None else Path(tokenizer),
            changes=[changes] if isinstance(changes, str) else list(changes),
            noise=None if noise is None else Path(noise),
            deadline=deadline,
            log_to=log_to,
            overwrite=overwrite,
            resume=resume,
        )
        if nproc > 1 and not torch.distributed.is_torchelastic_launched():
            _require_sendable(request)
        summary = run_in_processes(partial(_run, request), choose_device(device), nproc)
    return TrainResult(**asdict(summary), model=RunFolder(out).model)


finetune = train


def distill(
    teacher: ModelSource,
    recordings: StrPaths,
    train: StrPaths,
    dev: StrPath,
    out: StrPath,
    config: TrainConfig | StrPath | None = None,
    *,
    lm: Lm = None,
    exclude: StrPaths = (),
    language: str | None = None,
    **options: Any,
) -> TrainResult:
    """Train a small, fast student from a `teacher`, as `newaconf distill` does. The same call resumes.

    Args:
        teacher: A trained model of any family but Whisper, in any form that `init` of `train` takes.
        recordings: Untranscribed audio of any length: files, folders or manifests.
        lm: The language model with which the teacher transcribes them: by default its own, or False for none.
        exclude: Manifests whose speech must not be learnt from, though the recordings may hold it.
            `dev`, and a `test.jsonl` beside it, are always excluded.
        language: The language of a multilingual `teacher` or `init` that is not loaded yet.

    The other arguments are those of `train`, but for `task`. Without `init`, the student is a new Conformer.
    """
    require("task" not in options, "Distillation has a task of its own. Leave 'task' out.")
    test = Path(dev).with_name("test.jsonl")
    excluded = as_paths(exclude) + ([test] if test.is_file() else [])
    with _as_source(teacher, out) as source:
        assert source is not None
        teaching = Teaching(
            teacher=source,
            language=None if _model_in(teacher) else language,
            lm=lm,
            recordings=as_paths(recordings),
            exclude=excluded,
        )
        return finetune(train, dev, out, config, language=language, task=Distillation(teaching), **options)


@dataclass(frozen=True)
class _Request:
    """The arguments of `train`, as each process gets them. `deadline` is on the monotonic clock."""

    train: list[Path]
    dev: Path
    out: Path
    config: TrainConfig | StrPath
    init: StrPath | None
    model_changes: ModelChanges | None
    objective: Objective
    callbacks: list[Callback]
    language: str | None
    head: TrainedHeads | None
    tokenizer: Path | None
    changes: list[str]
    noise: Path | None
    deadline: float
    log_to: Dashboard | None
    overwrite: bool
    resume: bool


def _run(request: _Request, processes: Processes) -> RunSummary:
    """Do one process's part of the run."""
    folder, init, overwrite = RunFolder(request.out), request.init, request.overwrite
    check_dashboard_installed(request.log_to)
    objective, changes = request.objective, request.model_changes

    # Read the settings, the manifests and the pretrained model, and make the model to train.
    source = None if init is None else locate(init, request.language)
    config, defaults = _load_settings(request, source, processes.device)
    manifests = Manifests.read(request.train, request.dev, request.noise)
    pretrained = None if source is None else open_model(source, language=request.language)
    inputs: dict[str, object] = {
        "training clips": fingerprint(manifests.train),
        "dev clips": fingerprint(manifests.dev),
        "noise": fingerprint(manifests.noise) if manifests.noise else None,
        "pretrained model": pretrained.fingerprint() if pretrained else None,
        "number of processes": processes.count,
        **objective.open(folder, processes),
        **({"model's changes": changes.fingerprint()} if changes else {}),
    }
    texts = [*(utterance.text for utterance in manifests.train), *objective.texts]
    wanted = RunIdentity(config, defaults, inputs)
    model, identity = _starting_point(wanted, folder.read_identity(), texts, pretrained, request.tokenizer)
    task = objective.task(model, identity.config, changes)
    baseline = baseline_task(task, pretrained)
    reopen_baseline = None
    if source and baseline:
        reopen_baseline = partial(_reopen, source, request.language, inputs["pretrained model"])
    require(
        task.config.augmentation.adds_noise or not manifests.noise,
        f"No setting would add the noise of {request.noise}. "
        "Set augmentation.static, .dynamic or .noisy_share.",
    )
    if "rnnt" in task.model.heads:
        check_torchaudio(processes.device)  # Fail now, and not after all the audio has been read.

    with ExitStack() as stack:
        # See whether the folder holds this run already.
        processes.on_first(lambda: stack.enter_context(folder.locked()))
        has_begun = folder.holds_run(identity, overwrite=overwrite)
        if has_begun and (task.is_customised or request.callbacks) and not request.resume:
            has_begun = False
            if not overwrite:
                folder.require_unused()
        if has_begun and (summary := folder.finished_summary()):
            logger.info("This run has already finished. Its model is %s.", folder.model)
            return summary
        resuming = has_begun and folder.can_resume(overwrite=overwrite)

        # Read and check every clip.
        logger.info("Starting from %s.", "scratch" if init is None else init)
        audio = stack.enter_context(AudioStore(task.model.sample_rate))
        data = load_training_data(manifests, task, audio)
        _report_skipped(data.skipped, request.dev)
        _check_usable(data, request.dev, processes)
        reported = len(data.skipped)
        if not objective.add_clips(task, data, manifests, request.deadline):
            return RunSummary.before_training(describe_device(processes.device), reported)
        _report_skipped(data.skipped[reported:], request.dev)
        task.record_training_clips(example.clip for example in data.train)

        # Begin or resume.
        skipped = [clip.row(folder.path) for clip in data.skipped]
        resuming = resuming and folder.has_same_dev(skipped, overwrite=overwrite)
        processes.gather(None)  # All have looked at the folder before the first changes it.
        if resuming:
            processes.on_first(lambda: folder.write_skipped(skipped))
        else:
            processes.on_first(lambda: folder.begin(identity, skipped))
        dashboard = request.log_to if processes.rank == 0 else None
        log = stack.enter_context(open_dashboard(dashboard, folder.path, settings.as_dict(task.config)))
        try:
            checkpointer = Checkpointer(task.to(processes.device), folder, reopen_baseline)
            trainer = Trainer(task, baseline, data, checkpointer, processes, request.callbacks)
            del manifests, pretrained, baseline, model  # These can take gigabytes.
            if resuming:
                trainer.resume()
            return trainer.fit(request.deadline, log)
        except torch.OutOfMemoryError:
            raise UserError(
                "The GPU is out of memory. Lower batch_seconds, and raise accumulate to match. "
                f"{folder.how_to_keep_progress}"
            ) from None


def _model_in(source: ModelSource | None) -> AcousticModel | None:
    """Return the model itself, if it is in memory."""
    if source is None or isinstance(source, str | PathLike):
        return None
    model = source.model if isinstance(source, Recognizer) else source
    model = getattr(model, "_orig_mod", model)  # A run decides for itself what to compile.
    if not isinstance(model, AcousticModel):
        raise UserError(
            f"A {type(model).__name__} is not one of newaconf's models, so it could not be saved. "
            "Give a path, what `newaconf.load` returns, or an instance of a subclass of CtcModel."
        )
    return model


@contextmanager
def _as_source(source: ModelSource | None, out: StrPath) -> Iterator[StrPath | None]:
    """Save a loaded model in a temporary folder, so that the run in `out` has a copy of its own to change."""
    if isinstance(source, str | PathLike):
        run = RunFolder(out)
        require(
            Path(source).resolve() not in (run.model.resolve(), run.best.resolve()),
            f"Training in {run.path} would replace {source}, which it starts from. Use another folder.",
        )
        yield source
    elif model := _model_in(source):
        require_savable(model)
        with tempfile.TemporaryDirectory(prefix="newaconf-") as folder:
            model.save(folder)
            yield Path(folder)
    else:
        yield None


def _require_sendable(request: _Request) -> None:
    """New processes get the user's code by its name, so they must be able to import it."""
    advice = (
        "Define the task, the callbacks and the hooks at the top level of a script or a module, or start "
        "the script with torchrun and leave 'nproc' out."
    )
    try:
        sent = pickle.dumps((request.model_changes, request.objective, request.callbacks))
    except (pickle.PicklingError, AttributeError, RuntimeError, TypeError) as error:
        raise UserError(f"Other processes cannot be given your code: {first_line(error)}. {advice}") from None
    is_script = hasattr(sys.modules["__main__"], "__file__")
    require(is_script or b"__main__" not in sent, f"Other processes cannot see a notebook's code. {advice}")


def _load_settings(
    request: _Request, source: Path | None, device: torch.device
) -> tuple[TrainConfig, TrainConfig]:
    """Return the settings that were asked for, and the defaults for this model on this device."""
    family = family_of(source) if source else None
    preset = family.preset(device) if family else request.objective.preset
    load = partial(load_config, fine_tuning=source is not None, default=preset)
    defaults = load()
    if isinstance(request.config, TrainConfig):
        require(
            not request.changes,
            "'changes' go with a preset or a YAML file. Make them in the TrainConfig itself.",
        )
        config = request.config.laid_over(defaults) if preset else request.config
    else:
        config = load(request.config, request.changes)
    return replace(config, head=request.head or config.head), defaults


def _starting_point(
    wanted: RunIdentity,
    stored: RunIdentity | None,
    texts: Sequence[str],
    pretrained: AcousticModel | None,
    tokenizer: Path | None,
) -> tuple[AcousticModel, RunIdentity]:
    """Return the model before its first step, and the run's identity, which includes its tokenizer.

    If the `stored` run is the `wanted` one but for the defaults of its day, it keeps those defaults.
    """
    if stored and not stored.differences(wanted):
        model = starting_model(texts, stored.config, pretrained, tokenizer)
        if _tokenizer_hash(model) == stored.inputs.get("tokenizer"):
            if kept := stored.config.unlike(wanted.config):
                logger.info("This run keeps the defaults that it began with: %s.", first_few(kept))
            return model, stored
    model = starting_model(texts, wanted.config, pretrained, tokenizer)
    return model, replace(wanted, inputs={**wanted.inputs, "tokenizer": _tokenizer_hash(model)})


def _tokenizer_hash(model: AcousticModel) -> str | None:
    if not isinstance(model, CtcModel):
        return None
    return hashlib.sha256("\n".join(model.tokenizer.pieces).encode()).hexdigest()


def _report_skipped(skipped: Sequence[SkippedClip], dev: Path) -> None:
    for clip in skipped[:_MAX_SKIPPED_CLIPS_SHOWN]:
        logger.warning("%s", clip.error)
    if skipped:
        logger.warning("%d clips cannot be used; unused.jsonl in the run's folder lists them.", len(skipped))
    if shared := sum(clip.reason is SkipReason.IN_DEV for clip in skipped):
        logger.warning("Leaving out %d training clips that share audio with %s.", shared, dev)


def _check_usable(data: TrainingData, dev: Path, processes: Processes) -> None:
    """Refuse to go on if too few clips are left."""
    if not data.train:
        raise UserError("No training clip can be trained on, for the reasons above.")
    if not data.dev and any(clip.reason is SkipReason.TRAINED_ON for clip in data.skipped):
        raise UserError(
            f"The model to fine-tune or learn from was trained on all of {dev}. "
            "Give --dev speech that is new to it."
        )
    if not data.dev:
        raise UserError(f"No clip of {dev} can be read.")
    require(len(data.train) >= processes.count, "There are more processes than clips. Lower --nproc.")


def _reopen(source: Path, language: str | None, fingerprint: object) -> AcousticModel:
    """Read the pretrained model again. Training changes it in memory, where a copy may not fit."""
    model = open_model(source, language=language)
    require(
        model.fingerprint() == fingerprint,
        f"No epoch beat {source}, but that has changed since the run began. Put it back, and run again.",
    )
    return model
