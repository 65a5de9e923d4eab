"""What a run learns: the family's own task, or a user's. Distillation is a subclass."""

from collections.abc import Sequence

from torch import nn

from newaconf.model import AcousticModel
from newaconf.train.config import TrainConfig
from newaconf.train.dataset import Manifests, TrainingData
from newaconf.train.distributed import Processes
from newaconf.train.model_changes import ModelChanges, check_changed_model, outlines_of
from newaconf.train.run_folder import RunFolder
from newaconf.train.tasks import Task, TaskMaker, default_task
from newaconf.utils.errors import require

_HOW_TO_GIVE = "'task' must be a subclass of Task, or a function that makes one from a model and a config"


class Objective:
    """Makes the task of a run. A subclass may also bring clips, whose labels `texts` can spell."""

    texts: Sequence[str] = ()
    preset: str | None = None  # The default for a new model, if that is not `scratch`.

    def __init__(self, make_task: TaskMaker | None = None) -> None:
        is_maker = callable(make_task) and not isinstance(make_task, nn.Module)
        require(make_task is None or is_maker, f"{_HOW_TO_GIVE}. Give the class itself, without calling it.")
        self._make_task = make_task

    def open(self, folder: RunFolder, processes: Processes) -> dict[str, object]:
        """Get ready, and return the inputs by which a run is known again. A user's task has only its name."""
        maker = getattr(self._make_task, "func", self._make_task)  # It may be a `functools.partial`.
        return {"task": getattr(maker, "__name__", type(maker).__name__)} if maker else {}

    def task(self, model: AcousticModel, config: TrainConfig, changes: ModelChanges | None) -> Task:
        """Return the task for `model` with the user's `changes`."""
        model.set_dropout(config.dropout)  # Every task does this, so it must not count as the user's change.
        outlines = outlines_of(model)
        task = self._task_for(changes.applied_to(model) if changes else model, config)
        require(isinstance(task, Task), f"{_HOW_TO_GIVE}. It gave a {type(task).__name__}.")
        require(
            not any(map(nn.parameter.is_lazy, task.parameters())),
            "A task's layers cannot be lazy. The frames' width is `model.ctc_head.in_features`.",
        )
        task.is_customised = bool(self._make_task or (changes and not changes.only_freezes))
        if task.is_customised:
            check_changed_model(task, outlines)
        return task

    def add_clips(self, task: Task, data: TrainingData, manifests: Manifests, deadline: float) -> bool:
        """Add the objective's own clips to `data`. Return False if the time runs out first."""
        return True

    def _task_for(self, model: AcousticModel, config: TrainConfig) -> Task:
        return (self._make_task or default_task)(model, config)
