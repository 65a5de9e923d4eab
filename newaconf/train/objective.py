"""What a run learns: the family's own task, or a user's. Distillation is a subclass."""

from collections.abc import Sequence

from torch import nn

from newaconf.model import AcousticModel, own_attributes
from newaconf.train.code_hashes import code_hashes
from newaconf.train.config import TrainConfig
from newaconf.train.dataset import Manifests, TrainingData
from newaconf.train.distributed import Processes
from newaconf.train.model_changes import ModelChanges, check_changed_model
from newaconf.train.run_folder import TASK_ATTRIBUTES, RunFolder
from newaconf.train.tasks import Task, TaskMaker, default_task
from newaconf.utils.errors import require

_HOW_TO_GIVE = "'task' must be a subclass of Task, or a function that makes one from a model and a config"
# The library sets these attributes of a task, from what a run compares anyway.
_OUR_ATTRIBUTES = {"config", "cached_layers", "is_customised", "_run_config", "_frozen", "_paused"}


class Objective:
    """Makes the task of a run. A subclass may also bring clips, whose labels `texts` can spell."""

    texts: Sequence[str] = ()

    def __init__(self, make_task: TaskMaker | None = None) -> None:
        is_maker = callable(make_task) and not isinstance(make_task, nn.Module)
        require(make_task is None or is_maker, f"{_HOW_TO_GIVE}. Give the class itself, without calling it.")
        self._make_task = make_task

    def open(self, folder: RunFolder, processes: Processes) -> dict[str, object]:
        """Get ready, and return the hashes by which a run knows that its objective is the same as before."""
        return {**processes.on_first(lambda: code_hashes("task", self._make_task))} if self._make_task else {}

    def task(
        self, model: AcousticModel, config: TrainConfig, changes: ModelChanges | None
    ) -> tuple[Task, dict[str, object]]:
        """Return the task for `model` with the user's `changes`, and any further hash that identifies it."""
        classes = {name: type(module) for name, module in model.named_modules()}
        task = self._task_for(changes.applied_to(model) if changes else model, config)
        require(isinstance(task, Task), f"{_HOW_TO_GIVE}. It gave a {type(task).__name__}.")
        task.is_customised = bool(self._make_task or (changes and changes.modules))
        # This comes before the check, which runs the model, since a hook may leave what it sees on the task.
        hashes = _attribute_hashes(task) if self._make_task else {}
        if task.is_customised:
            check_changed_model(task, classes, changes)
        return task, hashes

    def add_clips(self, task: Task, data: TrainingData, manifests: Manifests, deadline: float) -> bool:
        """Add the objective's own clips to `data`. Return False if the time runs out first."""
        return True

    def _task_for(self, model: AcousticModel, config: TrainConfig) -> Task:
        return (self._make_task or default_task)(model, config)


def _attribute_hashes(task: Task) -> dict[str, object]:
    """Return a hash of what a user's task has set on itself, which may come from a file."""
    attributes = {key: value for key, value in own_attributes(task).items() if key not in _OUR_ATTRIBUTES}
    return {TASK_ATTRIBUTES: code_hashes(TASK_ATTRIBUTES, (attributes, task._buffers))[TASK_ATTRIBUTES]}
