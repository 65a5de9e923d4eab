"""Values that are computed from layers' weights, and kept for as long as those stay the same."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

Value = TypeVar("Value")

# The attributes in which a module keeps its hooks.
_HOOK_KINDS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_TORCHS_ATTRIBUTES = {*vars(nn.Module()), "_compiled_call_impl"}


def hooks_of(module: nn.Module) -> list[Callable[..., object]]:
    return [hook for kind in _HOOK_KINDS for hook in getattr(module, kind).values()]


def own_attributes(module: nn.Module) -> dict[str, Any]:
    """All but the module's tensors, children and hooks, and whatever else torch keeps in every module."""
    return {name: value for name, value in vars(module).items() if name not in _TORCHS_ATTRIBUTES}


def is_intercepted(module: nn.Module) -> bool:
    """Whether a hook or a patch makes a call to the module do more than its class says."""
    has_hooks = any(getattr(module, kind) or getattr(torch_module, f"_global{kind}") for kind in _HOOK_KINDS)
    return has_hooks or "forward" in vars(module)


def is_watched(module: nn.Module) -> bool:
    """Whether a hook or a patch would see what happens anywhere within the module."""
    return any(map(is_intercepted, module.modules()))


def is_plain(layer: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether the layer's weights say all that it does, so that values derived from them can stand for it."""
    return type(layer) is kind and not is_intercepted(layer)


class _Stamp:
    """Tells whether a parameter has changed since the stamp was made."""

    _SAMPLES = 16

    def __init__(self, parameter: Tensor) -> None:
        self._version = self._version_of(parameter)
        # Fused optimizers and writes to `.data` do not raise the version, so a few values are watched too.
        self._watched = parameter.detach().reshape(-1)[:: parameter.numel() // self._SAMPLES + 1]
        self._values = self._watched.clone()
        self._parameter = parameter.detach()
        self._checksums = self._checksums_of(self._parameter)

    def matches(self, parameter: Tensor) -> bool:
        """This is quick enough for every product, but can miss a write to part of `.data`."""
        return self._version_of(parameter) == self._version and torch.equal(self._watched, self._values)

    def is_intact(self) -> bool:
        """This reads every value."""
        return torch.equal(self._checksums_of(self._parameter), self._checksums)

    @staticmethod
    def _checksums_of(parameter: Tensor) -> Tensor:
        """A sum for each row, which is weighted so that the order of its values counts."""
        rows = parameter.reshape(len(parameter), -1)
        return rows @ torch.linspace(1, 2, rows.shape[1], dtype=rows.dtype)

    @staticmethod
    def _version_of(parameter: Tensor) -> tuple[int, int]:
        return parameter.data_ptr(), 0 if parameter.is_inference() else parameter._version


class _Entry(NamedTuple):
    kind: str
    stamps: list[_Stamp]
    value: Any

    def matches(self, kind: str, parameters: Sequence[Tensor]) -> bool:
        is_alike = (kind, len(parameters)) == (self.kind, len(self.stamps))
        return is_alike and all(map(_Stamp.matches, self.stamps, parameters))


# These are kept outside the layers, since oneDNN's tensors can be neither copied nor pickled.
_entries: WeakKeyDictionary[nn.Module, _Entry] = WeakKeyDictionary()
_lock = threading.Lock()


def derived(
    layers: Sequence[nn.Linear | nn.Conv2d | nn.LayerNorm], kind: str, make: Callable[[], Value]
) -> Value:
    """What `make` computes from the layers' parameters. The first layer keeps one `kind` at a time."""
    parameters = [each for layer in layers for each in (layer.weight, layer.bias) if each is not None]
    if not parameters[0].is_cpu:  # A GPU would take longer to check the stamps.
        with torch.no_grad():
            return make()
    seen = _entries.get(layers[0])
    if seen and seen.matches(kind, parameters):
        return seen.value
    with _lock, torch.no_grad():
        entry = _entries.get(layers[0])  # Another thread may have made it meanwhile.
        if not (entry and entry.matches(kind, parameters)):
            entry = _entries[layers[0]] = _Entry(kind, list(map(_Stamp, parameters)), make())
    return entry.value


def forget_outdated(model: nn.Module) -> None:
    """Drop the values whose weights have changed in any way. This takes one pass over those weights."""
    with _lock:
        for layer in model.modules():
            if (entry := _entries.get(layer)) and not all(stamp.is_intact() for stamp in entry.stamps):
                del _entries[layer]
