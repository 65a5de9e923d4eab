"""The folder of a training run: what it was begun with, how far it is, and its models."""

import shutil
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, Self, cast

import filelock
import torch

from newaconf.card import CARD_FILES, own_files
from newaconf.data import read_rows
from newaconf.model import CONFIG_FILE, TOKENIZER_FILE, TRAINED_ON_FILE, TRANSFORMERS_FILES, WEIGHTS_FILE
from newaconf.train.config import TrainConfig
from newaconf.train.migration import RUN_FORMAT_VERSION, migrate_run
from newaconf.utils import settings
from newaconf.utils.errors import UserError, first_few
from newaconf.utils.files import (
    StrPath,
    read_json,
    remove_partial_files,
    replacing,
    to_json,
    to_json_lines,
    write_atomically,
)

# A row of `metrics.jsonl`.
EpochMetrics = Mapping[str, Any]
# The rows of `unused.jsonl`.
SkippedRows = Sequence[Mapping[str, object]]


@dataclass(frozen=True)
class RunIdentity:
    """What `run.json` holds: the settings and the hashes of the inputs, by which a run is known again.

    `defaults` are what `config` would have been with nothing given. They vary by release and device.
    """

    config: TrainConfig
    defaults: TrainConfig
    inputs: Mapping[str, object]

    def differences(self, wanted: "RunIdentity") -> list[str]:
        """Name what `wanted` changes. A setting that both leave at their own default is no change."""
        old, old_defaults = self.config.flattened(), self.defaults.flattened()
        new, new_defaults = wanted.config.flattened(), wanted.defaults.flattened()
        changed = []
        for key in new:
            both_are_defaults = old[key] == old_defaults[key] and new[key] == new_defaults[key]
            if old[key] != new[key] and not both_are_defaults:
                changed.append(f"{key} (it was {old[key]})")
        names = dict.fromkeys([*wanted.inputs, *(name for name in self.inputs if name != "tokenizer")])
        return changed + [name for name in names if self.inputs.get(name) != wanted.inputs.get(name)]


@dataclass
class Progress:
    """How far a run is, as `last.pt` holds it."""

    step: int = 0
    seconds: float = 0.0
    losses: list[float | None] = field(default_factory=list)  # Of the epoch under way. None: a skipped step.
    terms: list[dict[str, float | None]] = field(default_factory=list)  # The terms of those losses, by name.
    epochs: list[EpochMetrics] = field(default_factory=list)
    start: EpochMetrics | None = None  # The scores of the baseline, as epoch 0.

    def best(self, rate: str) -> EpochMetrics | None:
        """Return the epoch with the lowest "cer" or "wer" on dev. Of equals, that is the latest."""
        return min(reversed(self.epochs), key=lambda metrics: metrics[f"dev_{rate}"], default=None)


@dataclass(frozen=True)
class RunSummary:
    """What `summary.json` says of a run and of the model that it has delivered."""

    finished: bool  # False if the time limit or a callback stopped it.
    epochs: int
    planned_epochs: int
    best_epoch: int | None  # 0 if no epoch beat the model that the run started from.
    dev_cer: float | None
    minutes: float
    device: str
    parameters: int
    skipped_clips: int

    @classmethod
    def before_training(cls, device: str, skipped_clips: int) -> Self:
        """The summary of a run that has reached its time limit with no model to deliver."""
        return cls(False, 0, 0, None, None, 0.0, device, 0, skipped_clips)


class RunFolder:
    """Names the files of a run, and guards an earlier run's work against being overwritten unasked."""

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path)
        self.model = self.path / "model"
        self.best = self.path / "checkpoints" / "best"
        self.best_weights = self.path / "checkpoints" / "best.safetensors"  # Of a run from the cache.
        self.last = self.path / "checkpoints" / "last.pt"
        self.metrics = self.path / "metrics.jsonl"
        self.curves = self.path / "curves.png"
        self.teacher = self.path / "teacher"  # In distillation, what the teacher made of each recording.
        self._skipped = self.path / "unused.jsonl"
        self._identity = self.path / "run.json"
        self._summary = self.path / "summary.json"
        self._pending_files: dict[Path, str] = {}  # Of a new run that has not yet taken the folder over.

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs out of the folder."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise UserError(f"Another run is training in {self.path}. Wait, or use another folder.") from None
        with lock:
            remove_partial_files(self.last.parent)
            yield

    # Deciding whether to resume

    def read_identity(self) -> RunIdentity | None:
        path = self._identity
        if not path.is_file():
            return None
        stored = migrate_run(read_json(path), path)
        return RunIdentity(
            config=settings.build(TrainConfig, stored["settings"], path),
            defaults=settings.build(TrainConfig, stored["defaults"], path),
            inputs=stored["inputs"],
        )

    def holds_run(self, wanted: RunIdentity, *, overwrite: bool) -> bool:
        """Return whether this is the run that was begun here. Replacing other work needs `overwrite`."""
        found = "a model or checkpoints of unknown origin"
        if stored := self.read_identity():
            differences = stored.differences(wanted)
            if not differences:
                return True
            found = (
                f"a run that differs from this one in: {first_few(differences)}. To resume, run it as before"
            )
        if self._holds_work() and not overwrite:
            raise UserError(f"{self.path} holds {found}. To train anew, use another folder or --overwrite.")
        return False

    def require_unused(self) -> None:
        """Refuse a run that has a user's own code, which may have been edited since it was begun here."""
        if self._holds_work():
            raise UserError(
                f"{self.path} holds an earlier run, and newaconf cannot tell whether your task, callbacks or "
                "model have changed since. If they have not, pass resume=True to go on with that run. "
                "To train anew, use another folder or overwrite=True."
            )

    def can_resume(self, *, overwrite: bool) -> bool:
        """Return whether there is a saved state. Starting again after its deletion needs `overwrite`."""
        if self.last.exists():
            return True
        if (self.metrics.exists() or self._summary.exists()) and not overwrite:
            raise UserError(
                f"{self.last} is missing, so this run cannot resume. Put it back, or start again with "
                f"--overwrite. {self.how_to_keep_progress}"
            )
        return False

    def has_same_dev(self, skipped: SkippedRows, *, overwrite: bool) -> bool:
        """Return whether as many dev clips are skipped as before. Starting again if not needs `overwrite`.

        Another release or machine may be able to read other clips.
        """
        if not self._skipped.is_file():
            return True
        before = sum(row.get("split") == "dev" for _, row in read_rows(self._skipped))
        now = sum(row["split"] == "dev" for row in skipped)
        if before != now and not overwrite:
            raise UserError(
                f"{now} dev clips cannot be used now, against {before} when this run began, so new epochs "
                f"cannot be compared with its earlier ones. {self.how_to_keep_progress} "
                "Or start again with --overwrite."
            )
        return before == now

    @property
    def how_to_keep_progress(self) -> str:
        """A sentence for the message of a run that cannot go on, if the run has a model to show."""
        models = [path for path in (self.best, self.model) if path.exists()]
        if self._pending_files or not models:
            return ""
        return f"To keep what has been learnt, train in a new folder from {models[0]}."

    # Beginning

    def begin(self, identity: RunIdentity, skipped: SkippedRows) -> None:
        """Start a new run. An earlier one stays whole until this one has saved something."""
        stored = {
            "format_version": RUN_FORMAT_VERSION,
            "settings": settings.as_dict(identity.config),
            "defaults": settings.as_dict(identity.defaults),
            "inputs": identity.inputs,
        }
        self._pending_files = {self._identity: to_json(stored), self._skipped: to_json_lines(skipped)}
        if not self._holds_work():
            self._take_over()

    def _holds_work(self) -> bool:
        return any(path.exists() for path in (self.last, self.best, self.model))

    def _take_over(self) -> None:
        """Put the new run's first files in place of the earlier run, once they are on the disk."""
        with ExitStack() as stack:
            for path, content in self._pending_files.items():
                partial = stack.enter_context(replacing(path))
                partial.write_bytes(content.encode(errors="surrogateescape"))
            self._remove_earlier_run()
        self._pending_files = {}

    def _remove_earlier_run(self) -> None:
        """Remove only files that a run writes, and leave the user's own alone."""
        for path in (self._identity, self._summary, self.last, self.best_weights, self.metrics, self.curves):
            path.unlink(missing_ok=True)
        model_files = (CONFIG_FILE, WEIGHTS_FILE, TOKENIZER_FILE, TRAINED_ON_FILE, *TRANSFORMERS_FILES)
        others = [path.name for path in self.best.glob("*") if path.name not in CARD_FILES]
        for name in (*model_files, *others, *own_files(self.model)):
            (self.model / name).unlink(missing_ok=True)
        with suppress(OSError):
            self.model.rmdir()
        with suppress(OSError):
            (self.best / CONFIG_FILE).unlink()  # It marks the folder as whole, so it goes first.
        shutil.rmtree(self.best, ignore_errors=True)

    # Saving and loading

    def save(self, progress: Progress, state: Mapping[str, Any]) -> None:
        """Write `last.pt`. `state` holds only tensors and plain values."""
        with replacing(self.last) as partial:
            _torch_save({"progress": asdict(progress), **state}, partial)
            if self._pending_files:
                self._take_over()

    def load(self) -> tuple[Progress, dict[str, Any]]:
        """Return what `save` was given, with its tensors on the CPU."""
        try:
            _check_archive(self.last)
            state = torch.load(self.last, map_location="cpu", weights_only=True)
            return Progress(**state.pop("progress")), state
        except Exception:  # A damaged pickle can raise anything.
            raise UserError(
                f"{self.last} is damaged. Copy it again, or start anew. {self.how_to_keep_progress}"
            ) from None

    def write_skipped(self, skipped: SkippedRows) -> None:
        write_atomically(self._skipped, to_json_lines(skipped))

    def write_summary(self, summary: RunSummary) -> None:
        write_atomically(self._summary, to_json(asdict(summary)))

    def finished_summary(self) -> RunSummary | None:
        """Return the summary, if the run has finished and its model is still here."""
        if not self._summary.is_file():
            return None
        summary = settings.build(RunSummary, read_json(self._summary), self._summary)
        return summary if summary.finished and (self.model / CONFIG_FILE).is_file() else None


class _PatientStream:
    """Keeps a failed write from torch, which would abort the process as it tries to close its archive."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream, self.flush = stream, stream.flush
        self.error: BaseException | None = None

    def write(self, data: bytes) -> None:
        try:
            if not self.error:
                self._stream.write(data)
        except (OSError, KeyboardInterrupt) as error:
            self.error = error


def _torch_save(state: Mapping[str, Any], path: Path) -> None:
    with path.open("wb") as stream:
        patient = _PatientStream(stream)
        try:
            torch.save(state, cast(BinaryIO, patient))
        except RuntimeError as error:
            # After Ctrl-C between two writes, torch reports only that it could not close its archive.
            if isinstance(error.__context__, KeyboardInterrupt):
                raise error.__context__ from None
            raise
        if patient.error:
            raise patient.error


def _check_archive(path: Path) -> None:
    """`torch.load` verifies no checksum, and would unpack a compressed member of any size."""
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > path.stat().st_size or archive.testzip():
            raise zipfile.BadZipFile
