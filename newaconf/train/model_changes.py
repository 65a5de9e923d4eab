"""What a user has done to a model in memory: frozen weights, hooks, classes and attributes.

A run starts from a model's folder, which holds none of these. So they are noted, and made again on the model
that the run trains. What it delivers is a folder too, so they must not alter what the model computes.
"""

import copy
import inspect
import tempfile
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self, cast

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
from newaconf.train.code_hashes import code_hashes
from newaconf.train.tasks import CtcTask, Task
from newaconf.utils.errors import UserError, first_few, first_line, require
from newaconf.utils.files import StrPath

_HOW_TO_SAVE = (
    "Keep what serves only training in a Task, or apply it only while the module is `training`. Or make the "
    "model a family of its own: give its class a FAMILY name, and append it to newaconf.model.FAMILIES."
)
_PLAIN = (bool, int, float, str)
_ENCODING_METHODS = ("forward", "encode", "encode_lower")  # A step from the feature cache calls none of them.


@dataclass(frozen=True)
class ModelChanges:
    """How a model differs from the one in its folder. `shell` is a copy of it without its weights."""

    shell: AcousticModel
    frozen: list[str]
    gradient_hooks: dict[str, list[Any]]  # By the name of the parameter.
    modules: dict[str, dict[str, object]]  # What differs in each module, by the module's name.

    @classmethod
    def of(cls, model: AcousticModel, stored: AcousticModel) -> Self | None:
        """Compare `model` with the `stored` one, which was loaded from its folder."""
        learning = {name for name, weight in stored.named_parameters() if weight.requires_grad}
        weights, twins = dict(model.named_parameters()), dict(stored.named_modules())
        frozen = [name for name, weight in weights.items() if name in learning and not weight.requires_grad]
        hooks = {
            name: list(each._backward_hooks.values())
            for name, each in weights.items()
            if each._backward_hooks
        }
        differences = {
            name: _differences(name, each, twins.get(name)) for name, each in model.named_modules()
        }
        modules = {name: each for name, each in differences.items() if each}
        return cls(_shell_of(model), frozen, hooks, modules) if frozen or hooks or modules else None

    def hashes(self) -> dict[str, str]:
        return code_hashes("model's changes", (self.frozen, self.gradient_hooks, self.modules))

    def applied_to(self, model: AcousticModel) -> AcousticModel:
        """Return the user's model, with the weights, the heads and the tokenizer of `model`."""
        _fill(self.shell, model)
        for name, module in self.shell.named_modules():
            differences = self.modules.get(name, {})
            vars(module).update({key: each for key, each in differences.items() if isinstance(each, _PLAIN)})
        for name, weight in self.shell.named_parameters():
            for hook in self.gradient_hooks.get(name, ()):
                weight.register_hook(hook)
            if name in self.frozen:
                weight.requires_grad_(False)
        return self.shell


def _differences(name: str, module: nn.Module, twin: nn.Module | None) -> dict[str, object]:
    differences: dict[str, object] = {}
    if twin is None or _class_name(type(module)) != _class_name(type(twin)):
        differences["its class"] = type(module)
    theirs = own_attributes(twin) if twin is not None else {}
    for key, value in own_attributes(module).items():
        if key in theirs:
            if isinstance(value, _PLAIN) and value != theirs[key]:
                differences[key] = value
        elif key != "trained_on" and ("its class" in differences or not key.startswith("_")):
            require(
                not inspect.isfunction(getattr(type(module), key, None)) or _is_method_of(value, [module]),
                f"The model's {name}.{key} has been replaced by a function, which would not follow it into "
                "the copy that is trained. Use a hook or a subclass.".replace(" .", " "),
            )
            differences[key] = value
    if hooks := _users_hooks(module):
        differences["its hooks"] = hooks
    return differences


def _users_hooks(module: nn.Module) -> list[Any]:
    """transformers leaves hooks of its own in a network that has been asked for its hidden states."""
    return [
        each
        for each in hooks_of(module)
        if not str(getattr(each, "__module__", "")).startswith("transformers.")
    ]


def _is_hooked(module: nn.Module) -> bool:
    return bool(_users_hooks(module)) or "forward" in vars(module)


def _class_name(kind: type) -> tuple[str, str]:
    """torch makes a new class for each module that has a parametrisation, so classes go by their names."""
    return kind.__module__, kind.__qualname__


def _is_method_of(function: object, modules: Collection[nn.Module]) -> bool:
    return inspect.ismethod(function) and any(function.__self__ is module for module in modules)


def _shell_of(model: AcousticModel) -> AcousticModel:
    modules = list(model.modules())
    # A hook stays the very same object, so that the user sees what it records.
    shared: dict[int, Any] = {
        id(hook): hook for each in modules for hook in hooks_of(each) if not _is_method_of(hook, modules)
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


def check_changed_model(task: Task, classes: Mapping[str, type], changes: ModelChanges | None) -> None:
    """Refuse a model that the run could not train or deliver as it is.

    `classes` has the class of each module as the library built it, before the `changes` and the task.
    """
    model = task.model
    require_savable(model)
    changed = {
        module: name or "the model itself"
        for name, module in model.named_modules()
        if _is_hooked(module)
        or _class_name(type(module)) != _class_name(classes.get(name, object))
        or (changes and name in changes.modules)
    }
    if not changed:
        return
    if isinstance(task, CtcTask) and task.config.cache.enabled:
        parts = model.parts
        lower = set(nn.ModuleList([*parts.stem, *parts.layers[: task.cached_layers]]).parameters())
        skipped = [each for child in model.children() for each in _skipped_by_cache(child, lower)]
        overrides = (
            getattr(type(model), each) is not getattr(classes[""], each) for each in _ENCODING_METHODS
        )
        if _is_hooked(model) or any(overrides):
            skipped.append(model)
        names = [changed[each] for each in skipped if each in changed]
        require(
            not names,
            f"Training from the feature cache would skip your changes to {first_few(names)}. "
            "Make them above the frozen layers, or set 'cache.enabled' to false.",
        )
    require(
        _computes_as_saved(model),
        "The trained model could not be saved: without your changes to "
        f"{first_few(list(changed.values()))}, which its folder cannot hold, it computes something else. "
        + _HOW_TO_SAVE,
    )


def _skipped_by_cache(module: nn.Module, lower: set[nn.Parameter]) -> Iterator[nn.Module]:
    """Yield all but the modules that lie wholly above the `lower` weights."""
    weights = set(module.parameters())
    if not weights or not weights.isdisjoint(lower):
        yield module
        for child in module.children():
            yield from _skipped_by_cache(child, lower)


def _computes_as_saved(model: AcousticModel) -> bool:
    with tempfile.TemporaryDirectory(prefix="newaconf-") as folder:
        model.save(folder)
        pairs = zip(_outputs(model), _outputs(load_stored(folder)), strict=True)
        return all(a.shape == b.shape and torch.allclose(a, b, rtol=1e-3, atol=1e-3) for a, b in pairs)


def load_stored(folder: StrPath) -> AcousticModel:
    """Load the folder in which a user's model has just been saved."""
    try:
        return load_model(folder)
    except UserError as error:
        raise UserError(f"The trained model could not be loaded again. {_HOW_TO_SAVE}") from error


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
