"""The one training loop."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from statistics import fmean
from typing import get_args

import numpy as np
import torch
from torch import Tensor

from newaconf.audio.noise import Noise
from newaconf.errors import UserError
from newaconf.files import replacing, to_json_lines, write_atomically
from newaconf.model.config import Head
from newaconf.model.device import describe_device
from newaconf.model.folder import load_model
from newaconf.model.storage import read_weights, write_weights
from newaconf.progress import track
from newaconf.scoring.rates import Scores, score
from newaconf.train.cache import CachedDataset
from newaconf.train.config import TrainConfig
from newaconf.train.curves import Metrics, plot_curves
from newaconf.train.dataset import AudioDataset, Dataset, Step
from newaconf.train.examples import Corpus
from newaconf.train.processes import Processes
from newaconf.train.run_folder import Progress, RunFolder, Summary
from newaconf.train.schedule import Schedule
from newaconf.train.stepper import Stepper
from newaconf.train.task import Task

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_SAVES = 600
_SECONDS_BETWEEN_PLOTS = 120
_MAX_SKIPPED_STEPS_IN_A_ROW = 30
_DEV_CLIPS_AT_ONCE = 256


@dataclass(frozen=True)
class Stage:
    """Epochs that share their settings, their optimisers and one rise and fall of the learning rate."""

    config: TrainConfig
    dataset: Dataset
    schedule: Schedule
    first_epoch: int
    first_step: int


class Loop:
    """Steps, scores and saves a model."""

    def __init__(
        self, task: Task, corpus: Corpus, noise: Noise, folder: RunFolder, processes: Processes
    ) -> None:
        self.task, self.corpus, self.folder, self.processes = task, corpus, folder, processes
        self.model, self.config = task.model, task.config
        self.cached = CachedDataset(corpus, noise, task) if self.config.cache.enabled else None
        self.stages: list[Stage] = []
        self.total_epochs = self.total_steps = 0
        for config in self.config.stages(len(self.model.parts.layers)):
            dataset = self.cached if self.cached and not self.stages else AudioDataset(corpus, noise, task)
            schedule = Schedule(dataset.seconds, config, self.model.parts.width, processes.count)
            self.stages.append(Stage(config, dataset, schedule, self.total_epochs, self.total_steps))
            self.total_epochs += schedule.epochs
            self.total_steps += schedule.total_steps
        self.progress = Progress()
        self.unread_losses: list[Tensor] = []
        self.skipped_in_a_row = 0
        self.saved_at = self.plotted_at = time.monotonic()
        self._enter(self.stages[0])

    def resume(self) -> None:
        self.progress, state = self.folder.load()
        # The saved optimisers are those of the stage that took the last step.
        for stage in self.stages[1:]:
            if stage.first_step < self.progress.step:
                self._enter(stage)
        self.stepper.load_state_dict(state)
        logger.info("Resuming at step %d.", self.progress.step)
        self.processes.first(self._write_results)  # A kill may have come between the state and these.

    def train_until(self, deadline: float, log: Callable[[Metrics], None]) -> Summary:
        """Train to the end, or to the first step that ends after `deadline` on the monotonic clock."""
        if self.cached and len(self.progress.epochs) < self.stages[0].schedule.epochs:
            epochs_left = self.stages[0].schedule.epochs - len(self.progress.epochs)
            if not self.cached.fill(epochs_left, deadline, self.processes):
                self._save()
                return self.processes.first(self._export)
            if not self.progress.step and not self.progress.start:
                self.progress.start = {"epoch": 0, "step": 0, **_dev_metrics(self._score_dev())}
                self._save()
        while (done := len(self.progress.epochs)) < self.total_epochs:
            if (stage := [each for each in self.stages if each.first_epoch <= done][-1]) is not self.stage:
                if self.cached:  # Go on from the best so far, and keep it in case this stage cannot run.
                    self.task.restore(read_weights(self.folder.best_changes))
                    self.processes.first(lambda: self.model.save(self.folder.model, overwrite=True))
                self._enter(stage)
            epoch = done - stage.first_epoch
            remaining = stage.schedule.steps(epoch)[len(self.progress.losses) :]
            steps = stage.dataset.steps(remaining, epoch, self.processes)
            for count, step in enumerate(
                track(steps, f"Epoch {done + 1}/{self.total_epochs}", len(remaining)), 1
            ):
                self._step(step)
                late, unsaved = self.processes.first(lambda: self._look_at_clock(deadline))
                if count == len(remaining):
                    log(self._end_epoch())
                elif late or unsaved:
                    self._save()
                if late:
                    return self.processes.first(self._export)
        return self.processes.first(self._export)

    def _enter(self, stage: Stage) -> None:
        self.stage = stage
        self.task.configure(stage.config)
        self.stepper = Stepper(self.task, self.processes)
        seconds = stage.dataset.seconds(0)
        logger.info(
            "Training %s parameters on %d clips (%.2f h) for %d epochs (%d steps), on %s in %s.",
            f"{sum(weight.numel() for weight in self.task.parameters() if weight.requires_grad):,}",
            len(seconds),
            sum(seconds) / 3600,
            stage.schedule.epochs,
            stage.schedule.total_steps,
            self._hardware(),
            self.stepper.precision,
        )

    def _look_at_clock(self, deadline: float) -> tuple[bool, bool]:
        now = time.monotonic()
        return now >= deadline, now >= self.saved_at + _SECONDS_BETWEEN_SAVES

    def _step(self, step: Step) -> None:
        seed = np.random.SeedSequence(self.config.seed, spawn_key=[self.progress.step]).generate_state(1)[0]
        torch.manual_seed(int(seed) + self.processes.rank)
        number, schedule = self.progress.step - self.stage.first_step, self.stage.schedule
        loss = self.stepper.step(step, schedule.learning_rate(number), heads_only=schedule.heads_only(number))
        self.unread_losses.append(loss)
        self.progress.step += 1
        if len(self.unread_losses) == _MAX_SKIPPED_STEPS_IN_A_ROW:
            self._read_losses()

    def _read_losses(self) -> None:
        """This waits for the device, so it is done for many steps at once."""
        for loss in map(float, self.unread_losses):
            self.progress.losses.append(None if math.isnan(loss) else loss)
            self.skipped_in_a_row = self.skipped_in_a_row + 1 if math.isnan(loss) else 0
            if self.skipped_in_a_row >= min(_MAX_SKIPPED_STEPS_IN_A_ROW, self.total_steps):
                raise UserError(
                    f"The loss or its gradient was not finite for {self.skipped_in_a_row} steps in a row. "
                    "Lower optimiser.learning_rate, or set precision=fp32. "
                    f"{self.folder.how_to_change_settings}"
                )
        self.unread_losses = []

    def _end_epoch(self) -> Metrics:
        self._read_losses()
        progress, dev = self.progress, self._score_dev()
        losses = [loss for loss in progress.losses if loss is not None]
        metrics = {
            "epoch": len(progress.epochs) + 1,
            "step": progress.step,
            "loss": fmean(losses) if losses else None,
            "learning_rate": self.stage.schedule.learning_rate(progress.step - 1 - self.stage.first_step),
            "skipped_steps": len(progress.losses) - len(losses),
            **_dev_metrics(dev),
            "minutes": round((progress.seconds + time.monotonic() - self.saved_at) / 60, 4),
        }
        progress.epochs.append(metrics)
        progress.losses = []
        self._save()
        logger.info(
            "Epoch %d/%d: loss %.2f, dev %s%s",
            metrics["epoch"],
            self.total_epochs,
            metrics["loss"] if losses else math.nan,
            "; ".join(f"{head} CER {scores.cer:.2f}, WER {scores.wer:.2f}" for head, scores in dev.items()),
            f", {metrics['skipped_steps']} non-finite steps skipped" if metrics["skipped_steps"] else "",
        )
        return metrics

    def _score_dev(self) -> dict[str, Scores]:
        corpus, dataset = self.corpus, self.stage.dataset
        mine = self.processes.my_part(range(len(corpus.dev)))
        heard: dict[str, list[str]] = defaultdict(list)
        for start in range(0, len(mine), _DEV_CLIPS_AT_ONCE):
            inputs = [dataset.dev_input(number) for number in mine[start : start + _DEV_CLIPS_AT_ONCE]]
            for head, texts in self.task.transcribe(inputs, cached=dataset.cached).items():
                heard[head] += texts
        texts = [corpus.dev[number].text for number in mine]
        said, parts = zip(*self.processes.gather((texts, heard)), strict=True)
        references, nothing = list(chain(*said, corpus.unheard)), [""] * len(corpus.unheard)
        return {
            head: score(references, list(chain(*(part[head] for part in parts), nothing)))
            for head in parts[0]
        }

    def _save(self) -> None:
        self._read_losses()
        now = time.monotonic()
        self.progress.seconds += now - self.saved_at
        self.saved_at = now
        self.processes.first(self._write_state)

    def _write_state(self) -> None:
        self.folder.save(self.progress, self.stepper.state_dict())
        self._write_results()
        if self.saved_at >= self.plotted_at + _SECONDS_BETWEEN_PLOTS:
            self._plot()

    def _write_results(self) -> None:
        """What follows from the saved state. It is written after that, so a resumed run can make it up."""
        progress = self.progress
        best = progress.best(self.config.best_by)
        if best and best["step"] == progress.step:
            if self.cached:
                with replacing(self.folder.best_changes) as partial:
                    write_weights(self.task.changing_state(), partial)
            else:
                self._prefer_best_head(best)
                self.model.save(self.folder.best, overwrite=True)
        write_atomically(self.folder.metrics, to_json_lines(progress.epochs))

    def _prefer_best_head(self, metrics: Metrics) -> None:
        if heads := [head for head in get_args(Head) if f"dev_{head}_cer" in metrics]:
            self.task.prefer(min(heads, key=lambda head: metrics[f"dev_{head}_cer"]))

    def _plot(self) -> None:
        write_atomically(self.folder.curves, plot_curves(self.progress.epochs))
        self.plotted_at = self.saved_at

    def _hardware(self) -> str:
        device, count = describe_device(self.processes.device), self.processes.count
        return device if count == 1 else f"{count} × {device}"

    def _export(self) -> Summary:
        best = self.progress.best(self.config.best_by)
        self._plot()
        if best and self.cached:
            self.task.restore(read_weights(self.folder.best_changes))
            self._prefer_best_head(best)
        delivered = load_model(self.folder.best) if best and not self.cached else self.model
        delivered.save(self.folder.model, overwrite=True)
        summary = Summary(
            finished=len(self.progress.epochs) == self.total_epochs,
            epochs=len(self.progress.epochs),
            planned_epochs=self.total_epochs,
            best_epoch=best["epoch"] if best else None,
            dev_cer=best["dev_cer"] if best else None,
            minutes=round(self.progress.seconds / 60, 2),
            device=self._hardware(),
            parameters=self.model.parameter_count(),
            skipped_clips=len(self.corpus.skipped),
        )
        self.folder.write_summary(summary)
        if summary.finished and summary.best_epoch == 0:
            logger.warning(
                "No epoch beat the model that the run started from (dev CER %.2f), so %s is that model.",
                summary.dev_cer,
                self.folder.model,
            )
        elif summary.finished:
            logger.info(
                "Wrote %s: epoch %s, dev CER %.2f.", self.folder.model, summary.best_epoch, summary.dev_cer
            )
        else:
            logger.warning(
                "Stopped at the time limit, at step %d of %d. "
                "%s is the best model so far. Run again to resume.",
                self.progress.step,
                self.total_steps,
                self.folder.model,
            )
        return summary


def _dev_metrics(dev: dict[str, Scores]) -> dict[str, float]:
    return {
        "dev_cer": fmean(scores.cer for scores in dev.values()),
        "dev_wer": fmean(scores.wer for scores in dev.values()),
        **{f"dev_{head}_cer": scores.cer for head, scores in dev.items()},
    }
