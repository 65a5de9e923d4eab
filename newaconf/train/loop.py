"""The one training loop."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable
from itertools import chain
from statistics import fmean
from typing import get_args

import torch
from torch import Tensor

from newaconf.audio.augment import Augmenter
from newaconf.audio.noise import Noise
from newaconf.errors import UserError
from newaconf.files import to_json_lines, write_atomically
from newaconf.model.config import Head
from newaconf.model.device import describe_device
from newaconf.model.folder import load_model, save_model
from newaconf.progress import track
from newaconf.scoring.rates import Scores, score
from newaconf.train.curves import Metrics, plot_curves
from newaconf.train.examples import Corpus
from newaconf.train.feeder import Feeder, Step
from newaconf.train.processes import Processes
from newaconf.train.run_folder import Progress, RunFolder, Summary
from newaconf.train.schedule import Schedule
from newaconf.train.stepper import Stepper
from newaconf.train.task import Task

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_SAVES = 600
_SECONDS_BETWEEN_PLOTS = 120
_MAX_SKIPPED_STEPS_IN_A_ROW = 30
_DEV_CLIPS_AT_ONCE = 512


class Loop:
    """Steps, scores and saves a model."""

    def __init__(
        self, task: Task, corpus: Corpus, noise: Noise, folder: RunFolder, processes: Processes
    ) -> None:
        self.task, self.corpus, self.folder, self.processes = task, corpus, folder, processes
        self.model, config = task.model, task.config
        seconds = [example.seconds for example in corpus.train]
        augmenter = Augmenter(config.augmentation, seconds, config.seed, noise, corpus.audio.sample_rate)
        self.schedule = Schedule(augmenter.seconds, config, task.model.parts.width, processes.count)
        self.feeder = Feeder(corpus, augmenter, task, processes)
        self.stepper = Stepper(task, processes)
        self.progress = Progress()
        self.unread_losses: list[Tensor] = []
        self.skipped_in_a_row = 0
        self.saved_at = self.plotted_at = time.monotonic()
        logger.info(
            "Training %s parameters on %d clips (%.2f h) for %d epochs (%d steps), on %s in %s.",
            f"{sum(weight.numel() for weight in task.parameters() if weight.requires_grad):,}",
            len(augmenter.seconds(0)),
            sum(augmenter.seconds(0)) / 3600,
            self.schedule.epochs,
            self.schedule.total_steps,
            self._hardware(),
            self.stepper.precision,
        )

    def resume(self) -> None:
        self.progress, state = self.folder.load()
        self.stepper.load_state_dict(state)
        logger.info("Resuming at step %d.", self.progress.step)
        self.processes.first(self._write_results)  # A kill may have come between the state and these.

    def train_until(self, deadline: float, log: Callable[[Metrics], None]) -> Summary:
        """Train to the end, or to the first step that ends after `deadline` on the monotonic clock."""
        while len(self.progress.epochs) < self.schedule.epochs:
            epoch = len(self.progress.epochs)
            remaining = self.schedule.steps(epoch)[len(self.progress.losses) :]
            title = f"Epoch {epoch + 1}/{self.schedule.epochs}"
            for count, step in enumerate(
                track(self.feeder.steps(remaining, epoch), title, len(remaining)), 1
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

    def _look_at_clock(self, deadline: float) -> tuple[bool, bool]:
        now = time.monotonic()
        return now >= deadline, now >= self.saved_at + _SECONDS_BETWEEN_SAVES

    def _step(self, step: Step) -> None:
        number, schedule = self.progress.step, self.schedule
        torch.manual_seed(schedule.seed(number) + self.processes.rank)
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
            if self.skipped_in_a_row >= min(_MAX_SKIPPED_STEPS_IN_A_ROW, self.schedule.total_steps):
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
            "learning_rate": self.schedule.learning_rate(progress.step - 1),
            "skipped_steps": len(progress.losses) - len(losses),
            "dev_cer": fmean(scores.cer for scores in dev.values()),
            "dev_wer": fmean(scores.wer for scores in dev.values()),
            **{f"dev_{head}_cer": scores.cer for head, scores in dev.items()},
            "minutes": round((progress.seconds + time.monotonic() - self.saved_at) / 60, 4),
        }
        progress.epochs.append(metrics)
        progress.losses = []
        self._save()
        logger.info(
            "Epoch %d/%d: loss %.2f, dev %s%s",
            metrics["epoch"],
            self.schedule.epochs,
            metrics["loss"] if losses else math.nan,
            "; ".join(f"{head} CER {scores.cer:.2f}, WER {scores.wer:.2f}" for head, scores in dev.items()),
            f", {metrics['skipped_steps']} non-finite steps skipped" if metrics["skipped_steps"] else "",
        )
        return metrics

    def _score_dev(self) -> dict[str, Scores]:
        corpus, mine = self.corpus, self.processes.my_part(self.corpus.dev)
        heard: dict[str, list[str]] = defaultdict(list)
        for start in range(0, len(mine), _DEV_CLIPS_AT_ONCE):
            clips = [corpus.audio.read(each.clip) for each in mine[start : start + _DEV_CLIPS_AT_ONCE]]
            for head, texts in self.task.transcribe(clips).items():
                heard[head] += texts
        said, parts = zip(*self.processes.gather(([each.text for each in mine], heard)), strict=True)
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
        best = progress.best(self.task.config.best_by)
        if best and best["step"] == progress.step:
            if heads := [head for head in get_args(Head) if f"dev_{head}_cer" in best]:
                self.task.prefer(min(heads, key=lambda head: best[f"dev_{head}_cer"]))
            save_model(self.model, self.folder.best, overwrite=True)
        write_atomically(self.folder.metrics, to_json_lines(progress.epochs))

    def _plot(self) -> None:
        write_atomically(self.folder.curves, plot_curves(self.progress.epochs))
        self.plotted_at = self.saved_at

    def _hardware(self) -> str:
        device, count = describe_device(self.processes.device), self.processes.count
        return device if count == 1 else f"{count} × {device}"

    def _export(self) -> Summary:
        best = self.progress.best(self.task.config.best_by)
        self._plot()
        save_model(load_model(self.folder.best) if best else self.model, self.folder.model, overwrite=True)
        summary = Summary(
            finished=len(self.progress.epochs) == self.schedule.epochs,
            epochs=len(self.progress.epochs),
            planned_epochs=self.schedule.epochs,
            best_epoch=best["epoch"] if best else None,
            dev_cer=best["dev_cer"] if best else None,
            minutes=round(self.progress.seconds / 60, 2),
            device=self._hardware(),
            parameters=self.model.parameter_count(),
            skipped_clips=len(self.corpus.skipped),
        )
        self.folder.write_summary(summary)
        if summary.finished:
            logger.info(
                "Wrote %s: epoch %s, dev CER %.2f.", self.folder.model, summary.best_epoch, summary.dev_cer
            )
        else:
            logger.warning(
                "Stopped at the time limit, at step %d of %d. "
                "%s is the best model so far. Run again to resume.",
                self.progress.step,
                self.schedule.total_steps,
                self.folder.model,
            )
        return summary
