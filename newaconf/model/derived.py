"""Values that are computed from layers' weights, and kept for as long as those stay the same."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

Value = TypeVar("Value")


class _Stamp:
    """Tells whether a parameter has changed since the stamp was made."""

    _SAMPLES = 16

    def __init__(self, parameter: Tensor) -> None:
        self._version = self._version_of(parameter)
        # Fused optimizers and writes to `.data` do not raise the version, so a few values are watched too.
        self._watched = parameter.detach().reshape(-1)[:: parameter.numel() // self._SAMPLES + 1]
        self._values = self._watched.clone()

    def matches(self, parameter: Tensor) -> bool:
        return self._version_of(parameter) == self._version and torch.equal(self._watched, self._values)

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
