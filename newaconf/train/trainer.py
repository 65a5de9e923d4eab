"""The one training loop: `Trainer` goes through the epochs, and `TrainStep` makes one update."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import chain
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parallel import DistributedDataParallel

from newaconf.model import MaskedBatchNorm, describe_device, has_fast_bf16
from newaconf.scoring import Scores, score
from newaconf.train.cache import CachedDataset
from newaconf.train.checkpoints import Checkpointer
from newaconf.train.compiling import LayerCompiler, learning_layers, repays_compiling
from newaconf.train.config import TrainConfig
from newaconf.train.dataset import AudioDataset, Dataset, MicroBatches, Pass, TrainingData
from newaconf.train.distributed import Processes
from newaconf.train.merging import merge_batches, seconds_that_fit
from newaconf.train.migration import migrate_optimizer_states
from newaconf.train.optimizers import Schedule, make_optimizers, step_optimizer
from newaconf.train.run_folder import EpochMetrics, Progress, RunSummary
from newaconf.train.student import DistillationTask, StudentDataset
from newaconf.train.tasks import Batch, CtcTask, Task, summed_loss
from newaconf.utils.errors import UserError, first_line, require
from newaconf.utils.progress import track

logger = logging.getLogger(__name__)

_MAX_SKIPPED_STEPS_IN_A_ROW = 30
_DEV_CLIPS_AT_ONCE = 256
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# On a CPU, bf16 speeds up only the matrix products. In a smaller network, casting would cost what they gain.
_MIN_PARAMETERS_FOR_BF16_ON_A_CPU = 5_000_000
# These are all but cuDNN's, which makes a plan for each shape that is new to it.
_ATTENTION_BACKENDS = [
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
    SDPBackend.OVERRIDEABLE,
]


class StepTerms(NamedTuple):
    """What the task returned for each of this process's passes in a step. The step had `clips` in all."""

    passes: list[dict[str, Tensor]]
    clips: int

    def read(self) -> list[tuple[str, float]]:
        """Return each term's part of the step's loss. This waits for the GPU."""
        return [(name, float(term) / self.clips) for terms in self.passes for name, term in terms.items()]


@dataclass(frozen=True)
class TrainingStage:
    """Epochs that share their settings, their optimizers and one rise and fall of the learning rate."""

    config: TrainConfig
    dataset: Dataset
    schedule: Schedule
    first_epoch: int
    first_step: int


class Callback:
    """Watches a run. Override either method, and return True from it to stop the run.

    With several processes, each has its own copy of a callback, and all get the same metrics.
    """

    def after_step(self, task: Task, metrics: Mapping[str, Any]) -> bool | None:
        """`metrics` has the `epoch`, `step`, `learning_rate` and `loss`, and each term as `loss_<name>`.

        The losses are None if the step was skipped. Reading them makes the host wait for a GPU.
        """
        return None

    def after_epoch(self, task: Task, metrics: EpochMetrics) -> bool | None:
        """`metrics` is the epoch's row of `metrics.jsonl`, which also has `dev_cer` and `dev_wer`."""
        return None

    def overrides(self, method: str) -> bool:
        return getattr(getattr(self, method), "__func__", None) is not getattr(Callback, method)


class Trainer:
    """Trains the model of `task` and scores it after each epoch. `baseline` is the model to beat, if any."""

    def __init__(
        self,
        task: Task,
        baseline: Task | None,
        data: TrainingData,
        checkpointer: Checkpointer,
        processes: Processes,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        self.task, self.baseline, self.data, self.processes = task, baseline, data, processes
        self.checkpointer, self.folder = checkpointer, checkpointer.folder
        self.progress = Progress()
        self._after_step = [each.after_step for each in callbacks if each.overrides("after_step")]
        self._after_epoch = [each.after_epoch for each in callbacks]
        self._is_asked_to_stop = False
        self._unread_losses: list[tuple[Tensor, StepTerms]] = []
        self._skipped_in_a_row = 0
        self._max_pass_seconds: float | None  # It is measured when a stage's first step is due.

        self.cache = None
        if isinstance(task, CtcTask) and task.config.cache.enabled:
            self.cache = CachedDataset(data, task)
        from_audio = StudentDataset if isinstance(task, DistillationTask) else AudioDataset
        self.stages: list[TrainingStage] = []
        self.total_epochs = self.total_steps = 0
        for config in task.config.stages(len(task.model.parts.layers)):
            dataset = self.cache if self.cache and config.cache.enabled else from_audio(data, task)
            schedule = Schedule(dataset.seconds, config, task.model.parts.width, processes.count)
            self.stages.append(TrainingStage(config, dataset, schedule, self.total_epochs, self.total_steps))
            self.total_epochs += schedule.epochs
            self.total_steps += schedule.total_steps
        self._timed_until = time.monotonic()
        self._enter(self.stages[0])

    def fit(self, deadline: float, log: Callable[[EpochMetrics], None]) -> RunSummary:
        """Train to the end, or until a callback or the `deadline` on the monotonic clock stops it."""
        cached_epochs_left = self.stages[0].schedule.epochs - len(self.progress.epochs)
        if self.cache and cached_epochs_left > 0:
            is_filled = self.cache.fill(cached_epochs_left, deadline, self.processes)
            if not is_filled:
                return self._finish()
        self._score_baseline()

        for epoch in range(len(self.progress.epochs), self.total_epochs):
            stage = self._stage_of(epoch)
            if stage is not self.stage:
                self._leave_stage()
                self._enter(stage)
            if not self._train_epoch(epoch, deadline):
                break
            log(metrics := self._end_epoch())
            self._call_back(self._after_epoch, metrics)
            if epoch + 1 < self.total_epochs and self._stop_or_save(deadline):
                break
        return self._finish()

    def _train_epoch(self, epoch: int, deadline: float) -> bool:
        """Take the steps that remain of an epoch. Return False if the run is stopped first."""
        stage, epoch_in_stage = self.stage, epoch - self.stage.first_epoch
        if self._max_pass_seconds is None:
            self._suit_device(epoch_in_stage, deadline)
        planned = self._plan_passes(epoch_in_stage)[len(self.progress.losses) :]
        steps = stage.dataset.load_steps(planned, epoch_in_stage, self.processes)
        for count, batches in enumerate(
            track(steps, f"Epoch {epoch + 1}/{self.total_epochs}", len(planned)), 1
        ):
            self._take_step(batches)
            if count < len(planned) and self._stop_or_save(deadline):
                return False
        return True

    def _take_step(self, batches: MicroBatches) -> None:
        # Each step has a seed of its own, so that a resumed run draws the same dropout and masks.
        seeds = np.random.SeedSequence(self.task.config.seed, spawn_key=[self.progress.step])
        torch.manual_seed(int(seeds.generate_state(1)[0]) + self.processes.rank)
        progress, learning_rate = self.progress, self._learning_rate(self.progress.step)
        loss = self.train_step(batches, learning_rate)
        self._unread_losses.append((loss, self.train_step.terms))
        progress.step += 1
        if self._after_step or len(self._unread_losses) == _MAX_SKIPPED_STEPS_IN_A_ROW:
            self._read_losses()
        if self._after_step:
            metrics = {"epoch": len(progress.epochs) + 1, "step": progress.step, "loss": progress.losses[-1]}
            self._call_back(
                self._after_step, {**metrics, **progress.terms[-1], "learning_rate": learning_rate}
            )

    def _call_back(self, methods: Sequence[Callable[..., object]], metrics: Mapping[str, Any]) -> None:
        """Call each of the callbacks' methods. If one asks to stop in any process, all of them stop."""
        if methods:
            answers = [bool(method(self.task, dict(metrics))) for method in methods]
            self._is_asked_to_stop |= any(self.processes.gather(any(answers)))

    def _learning_rate(self, step: int) -> float:
        return self.stage.schedule.learning_rate(step - self.stage.first_step)

    def _read_losses(self) -> None:
        """Move the latest losses into `progress`. This waits for the GPU, so it is done for many at once."""
        by_process = self.processes.gather([terms.read() for _, terms in self._unread_losses])
        for (unread, _), *parts in zip(self._unread_losses, *by_process, strict=True):
            loss, terms = float(unread), defaultdict[str, float](float)
            for name, part in chain(*parts):
                terms[f"loss_{name}"] += part
            self.progress.losses.append(None if math.isnan(loss) else loss)
            self.progress.terms.append(dict.fromkeys(terms) if math.isnan(loss) else {**terms})
            self._skipped_in_a_row = self._skipped_in_a_row + 1 if math.isnan(loss) else 0
            if self._skipped_in_a_row >= min(_MAX_SKIPPED_STEPS_IN_A_ROW, self.total_steps):
                raise UserError(
                    f"The loss or its gradient was not finite for {self._skipped_in_a_row} steps in a row. "
                    "Lower optimiser.learning_rate, or set precision=fp32. "
                    f"{self.folder.how_to_keep_progress}"
                )
        self._unread_losses = []

    def _end_epoch(self) -> EpochMetrics:
        """Score the model on dev, and record the epoch."""
        self._read_losses()
        progress, dev = self.progress, self.score_dev(self.task)
        losses = [loss for loss in progress.losses if loss is not None]
        skipped_steps = len(progress.losses) - len(losses)
        self._count_time()
        metrics = {
            "epoch": len(progress.epochs) + 1,
            "step": progress.step,
            "loss": fmean(losses) if losses else None,
            **_mean_terms(progress.terms),
            "learning_rate": self._learning_rate(progress.step - 1),
            "skipped_steps": skipped_steps,
            **_dev_metrics(dev),
            "minutes": round(progress.seconds / 60, 4),
        }
        progress.epochs.append(metrics)
        progress.losses, progress.terms = [], []
        self.processes.on_first(lambda: self.checkpointer.end_epoch(progress))
        if len(progress.epochs) == 1 and self.total_epochs > 1:  # A disk that is too small should show early.
            self._save()
        logger.info(
            "Epoch %d/%d: loss %.2f, dev %s%s",
            metrics["epoch"],
            self.total_epochs,
            metrics["loss"] if losses else math.nan,
            _describe_scores(dev),
            f", {skipped_steps} non-finite steps skipped" if skipped_steps else "",
        )
        return metrics

    # Passes. A GPU mostly waits for its host to launch kernels, so it is given few passes, compiled.

    def _suit_device(self, epoch: int, deadline: float) -> None:
        """Decide how far the stage's batches are merged, and whether its layers are compiled."""
        stage, processes = self.stage, self.processes
        if self.task.is_customised:  # A loss may compare the clips of a batch, and a graph would miss hooks.
            self._max_pass_seconds = 0.0
            return
        can_merge = self.train_step.batch_norms and stage.config.accumulate > processes.count
        self._max_pass_seconds = self._measure_pass(epoch) if can_merge and stage.config.batch_clips else 0.0

        steps, layers = self._plan_passes(epoch), learning_layers(self.task.model)
        steps_left = stage.first_step + stage.schedule.total_steps - self.progress.step
        layer_passes = steps_left * fmean(map(len, steps)) * len(layers)
        if repays_compiling(processes, layer_passes, deadline - time.monotonic()):
            merged = 2 * sum(len(each) > 1 for step in steps for each in step) > sum(map(len, steps))
            self.train_step.compiler = LayerCompiler(layers, merged)

    def _measure_pass(self, epoch: int) -> float:
        """Return the most audio that every process has room for in a pass."""
        dataset, processes = self.stage.dataset, self.processes
        seconds = dataset.seconds(epoch)
        longest = int(np.argmax(seconds))
        batch = dataset.load_step([[[longest] * processes.count]], epoch, processes).mine[0]
        rehearse, parameters = partial(self.train_step.rehearse, batch), self.train_step.parameter_count
        return min(
            processes.gather(seconds_that_fit(rehearse, seconds[longest], parameters, processes.device))
        )

    def _plan_passes(self, epoch: int) -> list[list[Pass]]:
        """Return the passes of each step in an epoch of the stage."""
        stage, count = self.stage, self.processes.count
        steps = stage.schedule.steps(epoch)
        if not (self._max_pass_seconds and stage.config.batch_clips):
            return [[[batch] for batch in batches] for batches in steps]
        seconds, clips = stage.dataset.seconds(epoch), stage.config.batch_clips * count
        return [merge_batches(batches, seconds, clips, self._max_pass_seconds * count) for batches in steps]

    # Scoring

    def score_dev(self, task: Task) -> dict[str, Scores]:
        """Return each head's greedy error rates on dev. A clip that failed counts as deleted words."""
        dataset = self.stage.dataset
        numbers = self.processes.my_part(range(len(self.data.dev)))
        my_hypotheses: dict[str, list[str]] = defaultdict(list)
        for start in range(0, len(numbers), _DEV_CLIPS_AT_ONCE):
            inputs = [dataset.dev_input(number) for number in numbers[start : start + _DEV_CLIPS_AT_ONCE]]
            for head, texts in task.transcribe(inputs, cached=dataset.cached).items():
                my_hypotheses[head] += texts
        my_references = [self.data.dev[number].text for number in numbers]

        references: list[str] = []
        hypotheses: dict[str, list[str]] = defaultdict(list)
        for their_references, their_hypotheses in self.processes.gather((my_references, my_hypotheses)):
            references += their_references
            for head, texts in their_hypotheses.items():
                hypotheses[head] += texts
        failed = self.data.failed_dev_texts()
        return {
            head: score(references + failed, texts + [""] * len(failed)) for head, texts in hypotheses.items()
        }

    def _score_baseline(self) -> None:
        """Score the baseline once in a run, on the heads that are being trained, and then let it go."""
        baseline, self.baseline = self.baseline, None
        if baseline and not self.progress.start:
            dev = self.score_dev(baseline.to(self.processes.device))
            dev = {head: dev[head] for head in dev if head in self.task.model.heads}
            self.progress.start = {"epoch": 0, "step": 0, **_dev_metrics(dev)}
            logger.info("Before training: dev %s", _describe_scores(dev))

    # Stages

    def _stage_of(self, epoch: int) -> TrainingStage:
        return next(stage for stage in reversed(self.stages) if stage.first_epoch <= epoch)

    def _enter(self, stage: TrainingStage) -> None:
        self.stage = stage
        self.task.configure(stage.config)
        self.train_step = TrainStep(self.task, self.processes)
        self._max_pass_seconds = None
        seconds = stage.dataset.seconds(0)
        logger.info(
            "Training %s parameters on %d clips (%.2f h) for %d epochs (%d steps), on %s in %s.",
            f"{self.train_step.parameter_count:,}",
            len(seconds),
            sum(seconds) / 3600,
            stage.schedule.epochs,
            stage.schedule.total_steps,
            self._hardware(),
            self.train_step.precision,
        )

    def _leave_stage(self) -> None:
        """After the cache, go on from its best epoch. Deliver that too, in case the next stage cannot run."""
        if self.cache:
            self._save()
            self.processes.on_first(lambda: self.checkpointer.deliver(self.progress))
            self.checkpointer.restore_best()

    def _hardware(self) -> str:
        device, count = describe_device(self.processes.device), self.processes.count
        return device if count == 1 else f"{count} × {device}"

    # Saving and resuming

    def resume(self) -> None:
        """Take up the state that the folder holds, so that `fit` goes on from there."""
        progress, state = self.folder.load()
        self.progress = progress
        if progress.step:
            self._score_baseline()  # It may share its tensors with the model that is about to be restored.
            # The saved optimizers are those of the stage that took the last step.
            epochs_begun = len(progress.epochs) + bool(progress.losses)
            if (stage := self._stage_of(max(epochs_begun - 1, 0))) is not self.stage:
                self._enter(stage)
        self.train_step.load_state_dict(state)
        self.processes.on_first(lambda: self.checkpointer.resume(progress, state))

        # If other clips can be used now, the epochs have other lengths. The run keeps to its epoch.
        epoch_steps = [count for stage in self.stages for count in stage.schedule.epoch_steps]
        epochs_done = len(progress.epochs)
        if epochs_done < len(epoch_steps):
            progress.losses = progress.losses[: epoch_steps[epochs_done] - 1]
        step = sum(epoch_steps[:epochs_done]) + len(progress.losses)
        if step != progress.step:
            logger.warning(
                "Other clips can be used than when this run began. It now has %d steps.", self.total_steps
            )
            progress.step = step
        logger.info("Resuming at step %d.", progress.step)

    def _stop_or_save(self, deadline: float) -> bool:
        """Return whether the run is to stop. If it is not, save if a save is due."""
        if self._is_asked_to_stop:
            return True
        is_late, is_due = self.processes.on_first(
            lambda: (time.monotonic() >= deadline, self.checkpointer.is_due)
        )
        if is_due and not is_late:
            self._save()
        return is_late

    def _save(self) -> None:
        self._read_losses()
        self._count_time()
        self.processes.on_first(lambda: self.checkpointer.save(self.progress, self.train_step.state_dict()))

    def _count_time(self) -> None:
        now = time.monotonic()
        self.progress.seconds += now - self._timed_until
        self._timed_until = now

    def _finish(self) -> RunSummary:
        self._save()
        return self.processes.on_first(self._deliver)

    def _deliver(self) -> RunSummary:
        """Write the best model and the summary, and say which model that is."""
        progress, folder = self.progress, self.folder
        model, best = self.checkpointer.deliver(progress)
        summary = RunSummary(
            finished=len(progress.epochs) >= self.total_epochs,
            epochs=len(progress.epochs),
            planned_epochs=self.total_epochs,
            best_epoch=best["epoch"] if best else None,
            dev_cer=best["dev_cer"] if best else None,
            minutes=round(progress.seconds / 60, 2),
            device=self._hardware(),
            parameters=model.parameter_count(),
            skipped_clips=len(self.data.skipped),
        )
        folder.write_summary(summary)
        if not summary.finished:
            logger.warning(
                "Stopped %s, at step %d of %d. %s is the best model so far. Run again%s to resume.",
                "by a callback" if self._is_asked_to_stop else "at the time limit",
                progress.step,
                self.total_steps,
                folder.model,
                " with resume=True" if self.task.is_customised or self._after_epoch else "",
            )
        elif summary.best_epoch == 0:
            logger.warning(
                "No epoch beat the model that the run started from, so %s is that model.%s",
                folder.model,
                "" if self.cache else f" The best epoch is in {folder.best}.",
            )
        else:
            logger.info(
                "Wrote %s: epoch %s, dev CER %.2f.", folder.model, summary.best_epoch, summary.dev_cer
            )
        return summary


def _mean_terms(steps: Sequence[Mapping[str, float | None]]) -> dict[str, float | None]:
    """Average over the steps that were not skipped. A term that one of them lacks is zero in it."""
    taken = [terms for terms in steps if None not in terms.values()]
    names = dict.fromkeys(chain(*steps))
    return {name: fmean(terms.get(name) or 0.0 for terms in taken) if taken else None for name in names}


def _describe_scores(dev: dict[str, Scores]) -> str:
    return "; ".join(f"{head} CER {scores.cer:.2f}, WER {scores.wer:.2f}" for head, scores in dev.items())


def _dev_metrics(dev: dict[str, Scores]) -> dict[str, float]:
    return {
        "dev_cer": fmean(scores.cer for scores in dev.values()),
        "dev_wer": fmean(scores.wer for scores in dev.values()),
        **{f"dev_{head}_cer": scores.cer for head, scores in dev.items()},
    }


class TrainStep:
    """One update of the weights, which a non-finite batch cannot spoil. It reads nothing back from a GPU."""

    def __init__(self, task: Task, processes: Processes) -> None:
        self.task, self.processes = task, processes
        self._weights = [weight for weight in task.parameters() if weight.requires_grad]
        require(
            bool(self._weights), "Every weight is frozen, so nothing can learn. Leave some to be trained."
        )
        self.parameter_count = sum(weight.numel() for weight in self._weights)
        self.terms = StepTerms([], 1)  # Of the latest step.
        self.precision = choose_precision(task.config.precision, processes.device, self.parameter_count)
        self.optimizers = make_optimizers(task, self.precision)
        self.scaler = torch.amp.GradScaler(
            processes.device.type, init_scale=2.0**10, enabled=self.precision == "fp16"
        )
        self.batch_norms = [module for module in task.modules() if isinstance(module, MaskedBatchNorm)]
        self.compiler: LayerCompiler | None = None
        self._has_trained = False
        self._parallel = None
        if processes.count > 1:
            for batch_norm in self.batch_norms:
                batch_norm.sum_over_processes = processes.sum
            self._parallel = DistributedDataParallel(task, find_unused_parameters=task.is_customised)

    def __call__(self, batches: MicroBatches, learning_rate: float) -> Tensor:
        """Learn from the batches together, and return their mean loss for a clip, on the device.

        If the loss or a gradient is not finite, return NaN. The weights, the batch-norm statistics and
        the optimizers are then as they were.
        """
        old_statistics = self._copy_statistics()
        loss = self._try_compiled(batches, old_statistics) if self.compiler else None
        if loss is None:
            loss = self._accumulate_gradients(batches)
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_(self._weights, self.task.config.optimiser.max_gradient_norm)

        statistics = self._copy_statistics()
        is_finite = torch.cat([loss[None], norm[None], statistics]).isfinite().all()
        for optimizer in self.optimizers:
            step_optimizer(optimizer, learning_rate, skip=~is_finite)
        self._set_statistics(statistics.where(is_finite, old_statistics))
        self.scaler.update()
        self._drop_gradients()
        return loss.where(is_finite, torch.nan)

    def rehearse(self, batch: Batch) -> None:
        """Take the memory that learning from the batch would take, and change nothing."""
        statistics = self._copy_statistics()
        with self._training_on(batch):
            self.task(batch)
        self._set_statistics(statistics)

    def _try_compiled(self, batches: MicroBatches, old_statistics: Tensor) -> Tensor | None:
        """If anything fails, forward or backward, undo the attempt and give up the compiler."""
        try:
            return self._accumulate_gradients(batches)
        except Exception as error:
            logger.warning("Going on uncompiled, which is only slower: %s", first_line(error))
        self.compiler = None
        self._set_statistics(old_statistics)
        self._drop_gradients()
        return None

    def _accumulate_gradients(self, batches: MicroBatches) -> Tensor:
        device, parallel = self.processes.device, self._parallel
        total, self.terms = torch.zeros((), device=device), StepTerms([], batches.total_clips)
        for count, batch in enumerate(batches.mine, 1):
            # The processes exchange their gradients only once, after the last batch.
            with parallel.no_sync() if parallel and count < len(batches.mine) else nullcontext():
                with self._training_on(batch):
                    losses = (parallel or self.task)(batch)
                    loss = summed_loss(losses) / batches.total_clips
                # The processes' gradients are averaged, and these are parts of a sum.
                self.scaler.scale(loss * self.processes.count).backward()
            total += loss.detach()
            self.terms.passes.append({name: term.detach() for name, term in losses.items()})
        return self.processes.sum(total)

    @contextmanager
    def _training_on(self, batch: Batch) -> Iterator[None]:
        """The context of a forward pass."""
        if not (self._has_trained and self.task.model.training):  # This takes the host milliseconds.
            self.task.train()
            self._has_trained = True
        for batch_norm in self.batch_norms:
            batch_norm.clips_in_a_batch = len(batch.inputs) // batch.merged if batch.merged > 1 else None
        with (
            torch.autocast(self.processes.device.type, _DTYPES[self.precision], self.precision != "fp32"),
            sdpa_kernel(_ATTENTION_BACKENDS),
            self.compiler.applied(batch) if self.compiler else nullcontext(),
        ):
            yield

    def _drop_gradients(self) -> None:
        for weight in self._weights:
            weight.grad = None

    def _statistics(self) -> list[Tensor]:
        return [each for norm in self.batch_norms for each in (norm.running_mean, norm.running_var)]

    def _copy_statistics(self) -> Tensor:
        """Return the running statistics of all batch norms, end to end."""
        return torch.cat(self._statistics() or [torch.zeros(0, device=self.processes.device)])

    def _set_statistics(self, values: Tensor) -> None:
        if buffers := self._statistics():
            torch._foreach_copy_(buffers, values.split([len(buffer) for buffer in buffers]))

    def state_dict(self) -> dict[str, Any]:
        return {
            "model": self.task.checkpoint_weights(),
            "optimisers": [optimizer.state_dict() for optimizer in self.optimizers],
            "scaler": self.scaler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        try:
            self.task.load_checkpoint_weights(state["model"])
            saved = migrate_optimizer_states(state["optimisers"], self.optimizers, self.task.model)
            for optimizer, optimizer_state in zip(self.optimizers, saved, strict=True):
                optimizer.load_state_dict(optimizer_state)
            if state["scaler"]:  # It is empty if the run began on a device that needs no scaling.
                self.scaler.load_state_dict(state["scaler"])
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, LookupError, TypeError, ValueError):
            message = "checkpoints/last.pt is another run's. Put this run's own back."
            if self.task.is_customised:
                message = (
                    "Your task's weights are not those in checkpoints/last.pt, so it cannot resume this run."
                )
            raise UserError(message) from None


def choose_precision(setting: str, device: torch.device, parameters: int) -> str:
    """Return what the setting means when so many `parameters` learn on this device: fp32, bf16 or fp16."""
    if setting != "auto":
        return setting
    if device.type == "cuda":
        return "bf16" if has_fast_bf16(device) else "fp16"
    return "bf16" if has_fast_bf16(device) and parameters >= _MIN_PARAMETERS_FOR_BF16_ON_A_CPU else "fp32"
