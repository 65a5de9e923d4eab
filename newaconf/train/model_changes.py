"""What a user has done to a model in memory: frozen weights, hooks, classes and attributes.

A run starts from a model's folder, which holds none of these. So they are noted, and made again on the model
that the run trains. What it delivers is a folder too, so they must not alter what the model computes.
"""

import copy
import inspect
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, cast

import torch
from torch import Tensor, nn

from newaconf.inference import inference_mode
from newaconf.model import (
    AcousticModel,
    CtcModel,
    Whisper,
    hooks_of,
    load_model,
    own_attributes,
    pad,
    use_precision,
)
from newaconf.train.tasks import CtcTask, Task
from newaconf.utils.errors import UserError, first_few, first_line, require
from newaconf.utils.files import StrPath, digest

_HOW_TO_SAVE = (
    "Keep what serves only training in a Task, or apply it only while the module is `training`. Or make the "
    "model a family of its own: give its class a FAMILY name, and append it to newaconf.model.FAMILIES."
)


class Outline(NamedTuple):
    """A module's class, and those of its attributes that are numbers or strings."""

    kind: type
    attributes: dict[str, object]

    @classmethod
    def of(cls, module: nn.Module) -> Self:
        # transformers notes on a network which folder it came from.
        keys = (key for key in own_attributes(module) if not key.startswith("_") and key != "name_or_path")
        values = {key: getattr(module, key) for key in keys}
        return cls(
            type(module), {key: each for key, each in values.items() if isinstance(each, int | float | str)}
        )


def outlines_of(model: nn.Module) -> dict[str, Outline]:
    return {name: Outline.of(module) for name, module in model.named_modules()}


@dataclass(frozen=True)
class ModelChanges:
    """How a model differs from the one in its folder. `shell` is a copy of it without its weights."""

    shell: AcousticModel
    frozen: list[str]
    gradient_hooks: dict[str, list[Any]]  # By the name of the parameter.
    modules: dict[str, dict[str, object]]  # As `_changed_modules` gives them.

    @classmethod
    def of(cls, model: AcousticModel, stored: AcousticModel) -> Self | None:
        """Compare `model` with the `stored` one, which was loaded from its folder."""
        learning = {name for name, weight in stored.named_parameters() if weight.requires_grad}
        weights = list(model.named_parameters())
        frozen = [name for name, weight in weights if name in learning and not weight.requires_grad]
        hooks = {name: list(each._backward_hooks.values()) for name, each in weights if each._backward_hooks}
        modules = _changed_modules(model, outlines_of(stored))
        return cls(_shell_of(model), frozen, hooks, modules) if frozen or hooks or modules else None

    @property
    def only_freezes(self) -> bool:
        return not (self.gradient_hooks or self.modules)

    def fingerprint(self) -> str:
        """A hash of where the changes are. It says nothing of what their code does."""
        return digest([self.frozen, list(self.gradient_hooks), self.modules])

    def applied_to(self, model: AcousticModel) -> AcousticModel:
        """Return the user's model, with the weights, the heads and the tokenizer of `model`."""
        _fill(self.shell, model)
        for name, module in self.shell.named_modules():
            vars(module).update(self.modules.get(name, {}))
        for name, weight in self.shell.named_parameters():
            for hook in self.gradient_hooks.get(name, ()):
                weight.register_hook(hook)
            if name in self.frozen:
                weight.requires_grad_(False)
        return self.shell


def _changed_modules(model: nn.Module, outlines: Mapping[str, Outline]) -> dict[str, dict[str, object]]:
    """Name each module that is hooked or unlike its outline, with the attributes that have other values."""
    changed = {}
    for name, module in model.named_modules():
        now, before = Outline.of(module), outlines.get(name, Outline(object, {}))
        values = {
            key: each for key, each in now.attributes.items() if before.attributes.get(key, each) != each
        }
        # torch makes a new class for each module that has a parametrisation, so classes go by their names.
        if values or repr(now.kind) != repr(before.kind) or _is_hooked(module):
            changed[name] = values
    return changed


def _is_hooked(module: nn.Module) -> bool:
    """transformers leaves hooks of its own in a network that has been asked for its hidden states."""
    origins = (str(getattr(hook, "__module__", "")) for hook in hooks_of(module))
    return any(not each.startswith("transformers.") for each in origins) or bool(_replaced_methods(module))


def _replaced_methods(module: nn.Module) -> list[str]:
    return [key for key in vars(module) if inspect.isfunction(getattr(type(module), key, None))]


def _shell_of(model: AcousticModel) -> AcousticModel:
    for name, module in model.named_modules():
        if methods := _replaced_methods(module):  # The function would still call the user's own module.
            raise UserError(
                f"The model's {f'{name}.{methods[0]}'.lstrip('.')} has been replaced by a function, which "
                "would not follow it into the copy that is trained. Use a hook or a subclass."
            )
    # A hook stays the very same object, so that the user sees what it records. A module's method is copied.
    modules = {id(each) for each in model.modules()}
    hooks = (hook for each in model.modules() for hook in hooks_of(each))
    shared: dict[int, Any] = {
        id(each): each for each in hooks if id(getattr(each, "__self__", 0)) not in modules
    }
    shared |= {id(each): torch.empty(0) for each in model.state_dict(keep_vars=True).values()}
    try:
        return copy.deepcopy(model, shared)
    except (RuntimeError, TypeError) as error:
        raise UserError(
            f"A run trains a copy, and this model cannot be copied: {first_line(error)}"
        ) from None


def _fill(shell: nn.Module, source: nn.Module) -> nn.Module:
    """Give `shell` the tensors and the attributes of `source`, all the way down."""
    for name, child in list(shell.named_children()):
        if name not in source._modules and child.state_dict():  # A head that is not trained is dropped.
            delattr(shell, name)
    vars(shell).update(own_attributes(source))
    shell._parameters.update(source._parameters)
    shell._buffers.update(source._buffers)
    for name, twin in source._modules.items():
        own = shell._modules.get(name)
        setattr(shell, name, twin if own is None or twin is None else _fill(own, twin))
    return shell


# Checks before training


def require_savable(model: AcousticModel) -> None:
    try:
        model.check_savable("The trained model could not be saved, because it")
    except UserError as error:
        raise UserError(f"{error} {_HOW_TO_SAVE}") from None


def load_stored(folder: StrPath) -> AcousticModel:
    """Load the folder in which a user's model has just been saved."""
    try:
        return load_model(folder)
    except UserError as error:
        raise UserError(f"The trained model could not be loaded again. {_HOW_TO_SAVE}") from error


def check_changed_model(task: Task, outlines: Mapping[str, Outline]) -> None:
    """Refuse a model that the run could not train or deliver. `outlines` show it as it was built."""
    model = task.model
    require_savable(model)
    changed = {
        model.get_submodule(name): name or "the model itself" for name in _changed_modules(model, outlines)
    }
    if not changed:
        return
    if isinstance(task, CtcTask) and task.config.cache.enabled:
        skipped = [changed[each] for each in _skipped_by_cache(task, outlines[""].kind) if each in changed]
        require(
            not skipped,
            f"Training from the feature cache would skip your changes to {first_few(skipped)}. "
            "Make them above the frozen layers, or set 'cache.enabled' to false.",
        )
    with tempfile.TemporaryDirectory(prefix="newaconf-") as folder, _own_weights_moved(task):
        model.save(folder)
        pairs = zip(_outputs(model), _outputs(load_stored(folder)), strict=True)
        require(
            all(a.shape == b.shape and torch.allclose(a, b, rtol=1e-3, atol=1e-3) for a, b in pairs),
            "The trained model could not be saved: without your changes to "
            f"{first_few(list(changed.values()))}, which its folder cannot hold, it computes something else. "
            + _HOW_TO_SAVE,
        )


def _skipped_by_cache(task: CtcTask, family: type) -> Iterator[nn.Module]:
    """Yield the modules whose code a step from the feature cache may leave out."""
    model, parts = task.model, task.model.parts
    lower = set(nn.ModuleList([*parts.stem, *parts.layers[: task.cached_layers]]).parameters())

    def not_wholly_above(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            weights = set(child.parameters())
            if not weights or not weights.isdisjoint(lower):
                yield from (child, *not_wholly_above(child))

    uncalled = ("forward", "encode", "encode_lower")
    if _is_hooked(model) or any(getattr(type(model), each) is not getattr(family, each) for each in uncalled):
        yield model
    yield from not_wholly_above(model)


@contextmanager
def _own_weights_moved(task: Task) -> Iterator[None]:
    """Move the task's own weights as training will. An adapter such as LoRA does nothing until then."""
    of_model, random = set(task.model.parameters()), torch.Generator().manual_seed(0)
    before = {each: each.data for each in task.parameters() if each.requires_grad and each not in of_model}
    for weight, values in before.items():
        weight.data = values + torch.randn(values.shape, generator=random).to(values)
    try:
        yield
    finally:
        for weight, values in before.items():
            weight.data = values


def _outputs(model: AcousticModel) -> list[Tensor]:
    """Return what the encoder and each head make of a second of noise."""
    noise = 0.1 * torch.randn(model.sample_rate, generator=torch.Generator().manual_seed(0))
    audio = pad([noise], model.device)
    with inference_mode(model), use_precision("fp32"):
        frames = model(*audio).frames
        if isinstance(model, Whisper):
            return [frames, model.loss(*audio, *pad([torch.tensor(model.labels("a"))], model.device))]
        outputs, ctc_model = [frames], cast(CtcModel, model)
        if "ctc" in model.heads:
            outputs.append(ctc_model.log_probs(frames))
        if transducer := ctc_model.transducer:
            predicted = transducer.predict_targets(audio[1].new_zeros(1, 1))
            outputs.append(transducer.join(transducer.from_encoder(frames), predicted[:, -1:]))
        return outputs
