"""When a run is saved, how its best epoch is kept, and which model it delivers."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from torch import Tensor

from newaconf.card import Score
from newaconf.model import AcousticModel, CtcModel, Head, load_model, read_weights, write_weights
from newaconf.train.curves import plot_curves
from newaconf.train.run_folder import EpochMetrics, Progress, RunFolder
from newaconf.train.tasks import Task
from newaconf.utils.files import replacing, to_json_lines, write_atomically

# Large states are saved less often, since a cloud drive's bin keeps every file that is replaced.
_BYTES_PER_SECOND = 500_000
_MIN_SECONDS_BETWEEN_SAVES, _MAX_SECONDS_BETWEEN_SAVES = 60, 1800


class Checkpointer:
    """Saves a run by the clock. Between two saves, the weights of the best epoch wait in memory.

    `open_baseline` reads the model that the run has to beat, if there is one.
    """

    def __init__(
        self, task: Task, folder: RunFolder, open_baseline: Callable[[], AcousticModel] | None
    ) -> None:
        self.folder, self._task, self._open_baseline = folder, task, open_baseline
        self._best_by = task.config.best_by
        # A run from the cache keeps only the weights that learn, since its encoder takes gigabytes.
        self._keeps_whole_model = not task.config.cache.enabled
        self._unsaved_best: dict[str, Tensor] | None = None
        self._has_saved, self._saved_at = False, time.monotonic()
        size = 3 * sum(each.nbytes for each in task.checkpoint_weights().values())  # With Adam's two moments.
        self._interval = min(
            max(size / _BYTES_PER_SECOND, _MIN_SECONDS_BETWEEN_SAVES), _MAX_SECONDS_BETWEEN_SAVES
        )

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._saved_at + self._interval

    def end_epoch(self, progress: Progress) -> None:
        """Keep the weights if the epoch that has just ended is the best so far."""
        if self._is_at_best(progress):
            self._unsaved_best = self._copy_weights()
        if self._has_saved:  # Until then, the folder may be an earlier run's.
            write_atomically(self.folder.metrics, to_json_lines(progress.epochs))

    def save(self, progress: Progress, state: Mapping[str, Any]) -> None:
        """Write `last.pt` first. It holds everything, so `resume` can write the rest again after a kill."""
        best = None if self._is_at_best(progress) else self._unsaved_best
        self.folder.save(progress, {**state, "best": best})
        self._write_results(progress)

    def resume(self, progress: Progress, state: Mapping[str, Any]) -> None:
        """Finish the last save, in case it was cut short. The task must hold the saved weights already."""
        self._unsaved_best = self._copy_weights() if self._is_at_best(progress) else state.get("best")
        self._write_results(progress)

    def restore_best(self) -> None:
        """Give the task the weights of the best saved epoch of a run from the cache."""
        self._task.load_checkpoint_weights(read_weights(self.folder.best_weights))

    def deliver(self, progress: Progress) -> tuple[AcousticModel, EpochMetrics | None]:
        """Write the best saved epoch, or the baseline if that is better. Return it with its scores."""
        best, start = progress.best(self._best_by), progress.start
        if self._open_baseline and (not best or (start and self._error_rate(start) < self._error_rate(best))):
            model, best = self._open_baseline(), start
        elif best and self._keeps_whole_model:
            model = load_model(self.folder.best)
        else:
            model = self._task.model
            if best:
                self.restore_best()
        _save_epoch(model, best or {}, self.folder.model)
        return model, best

    def _error_rate(self, metrics: EpochMetrics) -> float:
        """Return the rate that a user would meet. A hybrid decodes with its better head."""
        by_head = _cer_by_head(metrics) if self._best_by == "cer" else {}
        return min(by_head.values(), default=metrics[f"dev_{self._best_by}"])

    def _is_at_best(self, progress: Progress) -> bool:
        """Return whether the task's present weights are those of the best epoch."""
        is_between_epochs = bool(progress.epochs) and not progress.losses
        return is_between_epochs and progress.best(self._best_by) is progress.epochs[-1]

    def _copy_weights(self) -> dict[str, Tensor]:
        return {name: each.to("cpu", copy=True) for name, each in self._task.checkpoint_weights().items()}

    def _write_results(self, progress: Progress) -> None:
        """Write the best epoch, the metrics and their curves."""
        if self._unsaved_best and self._keeps_whole_model:
            present = self._unsaved_best if self._is_at_best(progress) else self._copy_weights()
            self._task.load_checkpoint_weights(self._unsaved_best)
            _save_epoch(self._task.model, progress.best(self._best_by) or {}, self.folder.best)
            self._task.load_checkpoint_weights(present)
        elif self._unsaved_best:
            with replacing(self.folder.best_weights) as partial:
                write_weights(self._unsaved_best, partial)
        self._unsaved_best, self._has_saved = None, True
        write_atomically(self.folder.metrics, to_json_lines(progress.epochs))
        write_atomically(self.folder.curves, plot_curves(progress.epochs))
        self._saved_at = time.monotonic()


def _cer_by_head(metrics: EpochMetrics) -> dict[Head, float]:
    return {head: metrics[f"dev_{head}_cer"] for head in get_args(Head) if f"dev_{head}_cer" in metrics}


def _save_epoch(model: AcousticModel, metrics: EpochMetrics, folder: Path) -> None:
    """Save the model with its better head as the default, and a card that has only this epoch's scores."""
    if isinstance(model, CtcModel) and (by_head := _cer_by_head(metrics)):
        model.set_default_head(min(by_head, key=lambda head: by_head[head]))
    cers = {head: metrics[f"dev_{head}_cer"] for head in model.heads if f"dev_{head}_cer" in metrics}
    wer = metrics["dev_wer"] if len(cers) == 1 else None  # That of several heads is their mean.
    scores = [Score("dev", head, with_lm=False, cer=cer, wer=wer) for head, cer in cers.items()]
    model.card = replace(model.card.after_training(), weights=model.fingerprint(), scores=scores)
    model.save(folder, overwrite=True)
