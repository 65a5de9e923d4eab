"""The one training loop."""

import logging
import math
import time
from dataclasses import replace
from statistics import fmean

import torch

from newaconf.decode.greedy import decode_greedily
from newaconf.errors import UserError
from newaconf.model.config import Head
from newaconf.model.conformer import Encoded
from newaconf.model.device import describe_device
from newaconf.model.folder import load_model, save_model
from newaconf.model.network import Model
from newaconf.progress import track
from newaconf.recognizer import Recognizer
from newaconf.scoring.rates import Scores, score
from newaconf.train.config import TrainConfig
from newaconf.train.examples import Corpus
from newaconf.train.run_folder import Progress, RunFolder, Summary
from newaconf.train.schedule import Schedule
from newaconf.train.stepper import Stepper

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_SAVES = 600
_MAX_SKIPPED_STEPS_IN_A_ROW = 30


class Loop:
    """Steps, scores and saves a model, from wherever its folder says that the run had got to."""

    def __init__(self, model: Model, corpus: Corpus, config: TrainConfig, folder: RunFolder) -> None:
        self.model, self.corpus, self.folder = model, corpus, folder
        seconds = [len(example.samples) / model.config.frontend.sample_rate for example in corpus.train]
        self.schedule = Schedule(seconds, config, model.config.encoder.width)
        model.set_dropout(config.dropout)
        self.stepper = Stepper(model, config)
        self.progress = Progress()
        self.skipped_in_a_row = 0
        self.saved_at = time.monotonic()
        logger.info(
            "Training %s parameters on %d clips (%.2f h) for %d epochs (%d steps), on %s in %s.",
            f"{model.parameter_count():,}",
            len(seconds),
            sum(seconds) / 3600,
            self.schedule.epochs,
            self.schedule.total_steps,
            describe_device(model.device),
            self.stepper.precision,
        )
        if folder.last.exists():
            self.progress, state = folder.load()
            self.stepper.load_state_dict(state)
            logger.info("Resuming at step %d.", self.progress.step)

    def train_until(self, deadline: float) -> Summary:
        """Train to the end, or to the first step that ends after `deadline` on the monotonic clock."""
        while len(self.progress.epochs) < self.schedule.epochs:
            epoch = len(self.progress.epochs)
            remaining = self.schedule.steps(epoch)[len(self.progress.losses) :]
            for count, batches in enumerate(track(remaining, f"Epoch {epoch + 1}/{self.schedule.epochs}"), 1):
                self._step(batches)
                if count == len(remaining):
                    self._end_epoch()
                elif time.monotonic() >= min(deadline, self.saved_at + _SECONDS_BETWEEN_SAVES):
                    self._save()
                if self.saved_at >= deadline:
                    return self._export()
        return self._export()

    def _step(self, batches: list[list[int]]) -> None:
        progress = self.progress
        torch.manual_seed(self.schedule.seed(progress.step))
        examples = [[self.corpus.train[index] for index in batch] for batch in batches]
        loss = self.stepper.step(examples, self.schedule.learning_rate(progress.step))
        progress.losses.append(loss)
        progress.step += 1
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if loss is None else 0
        if self.skipped_in_a_row >= min(_MAX_SKIPPED_STEPS_IN_A_ROW, self.schedule.total_steps):
            raise UserError(
                f"The loss or its gradient was not finite for {self.skipped_in_a_row} steps in a row. "
                "Lower optimiser.learning_rate, or set precision=fp32. "
                f"{self.folder.how_to_change_settings}"
            )

    def _end_epoch(self) -> None:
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
            "minutes": round((progress.seconds + time.monotonic() - self.saved_at) / 60, 2),
        }
        progress.epochs.append(metrics)
        progress.losses = []
        if progress.best is metrics:  # Before the state that names it as best.
            self.model.config = replace(
                self.model.config, default_head=min(dev, key=lambda head: dev[head].cer)
            )
            save_model(self.model, self.folder.best, overwrite=True)
        self._save()
        logger.info(
            "Epoch %d/%d: loss %.2f, dev %s%s",
            metrics["epoch"],
            self.schedule.epochs,
            metrics["loss"] if losses else math.nan,
            "; ".join(f"{head} CER {scores.cer:.2f}, WER {scores.wer:.2f}" for head, scores in dev.items()),
            f", {metrics['skipped_steps']} non-finite steps skipped" if metrics["skipped_steps"] else "",
        )

    def _score_dev(self) -> dict[Head, Scores]:
        recognizer, heads = Recognizer(self.model, self.model.device), self.model.config.heads

        def decode(encoded: Encoded) -> list[list[str]]:
            by_head = [decode_greedily(self.model, head, encoded) for head in heads]
            return [[transcript.text for transcript in clip] for clip in zip(*by_head, strict=True)]

        clips = self.corpus.dev_audio
        readable = [clip for clip in clips if clip is not None]
        results = iter(recognizer.map_encoded(readable, decode, recognizer.sample_rate))
        heard = [None if clip is None else next(results) for clip in clips]
        return {
            head: score(
                self.corpus.dev_texts, [texts[index] if isinstance(texts, list) else "" for texts in heard]
            )
            for index, head in enumerate(heads)
        }

    def _save(self) -> None:
        now = time.monotonic()
        self.progress.seconds += now - self.saved_at
        self.saved_at = now
        self.folder.save(self.progress, self.stepper.state_dict())

    def _export(self) -> Summary:
        best = self.progress.best
        save_model(load_model(self.folder.best) if best else self.model, self.folder.model, overwrite=True)
        summary = Summary(
            finished=len(self.progress.epochs) == self.schedule.epochs,
            epochs=len(self.progress.epochs),
            planned_epochs=self.schedule.epochs,
            best_epoch=best["epoch"] if best else None,
            dev_cer=best["dev_cer"] if best else None,
            minutes=round(self.progress.seconds / 60, 2),
            device=describe_device(self.model.device),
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
