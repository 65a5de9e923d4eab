"""Hashes of a user's code and of the values that it uses, by which a run knows that they have not changed."""

import dis
import hashlib
import sys
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator, Mapping, Set
from dataclasses import is_dataclass
from enum import Enum
from functools import cached_property, partial
from numbers import Number
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from newaconf.model import hooks_of, own_attributes
from newaconf.utils.files import digest

_PLAIN = (str, bytes, Number, np.generic, range, slice, PurePath, Enum, torch.dtype, type(None))


def code_hashes(label: str, value: object) -> dict[str, str]:
    """Return a hash of `value` under `label`, and one for each variable that its functions read.

    A function counts by its bytecode, since its file may have changed since it was imported, or not exist.
    An installed library counts only by its names, unless `value` itself comes from it.
    """
    maker = value.func if isinstance(value, partial) else value
    describer = _Describer(getattr(maker, "__module__", None) or "")
    hashes = {label: digest(describer.describe(value))}
    return hashes | {f"'{name}' in the {label}": digest(each) for name, each in describer.variables.items()}


class _Describer:
    """Turns any object into plain values that are the same in every process."""

    def __init__(self, own_module: str) -> None:
        self.variables: dict[str, list[object]] = defaultdict(list)
        self._own_package = own_module.partition(".")[0]
        self._seen: dict[int, object] = {}  # It holds each object, so that no other takes its id.

    def describe(self, value: Any) -> object:
        if isinstance(value, _PLAIN):
            return repr(value)
        if isinstance(value, tuple):
            return list(map(self.describe, value))
        if isinstance(value, Set):
            return sorted(digest(self.describe(each)) for each in value)
        if isinstance(value, CodeType):
            return [value.co_code.hex(), value.co_names, self.describe(value.co_consts)]
        name = getattr(value, "__qualname__", None) or type(value).__qualname__
        if id(value) in self._seen:
            return name
        self._seen[id(value)] = value
        return [name, self.describe(self._contents(value))]

    def _contents(self, value: Any) -> object:
        match value:
            case list():
                return tuple(value)
            case Mapping():
                return tuple(value.items())
            case Tensor():
                return value.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy()
            case np.ndarray():
                return value.tolist() if value.dtype.hasobject else hashlib.sha256(value.tobytes()).digest()
            case partial():
                return value.func, value.args, value.keywords
            case MethodType():
                return value.__func__, value.__self__
            case property():
                return value.fget
            case cached_property():
                return value.func
            case ModuleType():
                return value.__name__
            case FunctionType() if self._is_own(value.__globals__.get("__name__", "")):
                self._note_variables(value)
                return value.__code__, value.__defaults__, value.__kwdefaults__
            case type():
                own = (vars(each).items() for each in value.__mro__ if self._is_own(each.__module__))
                return [[each for each in members if _is_written(*each)] for members in own]
            case nn.Module():
                tensors = value._parameters, value._buffers
                return type(value), own_attributes(value), tensors, hooks_of(value), value._modules
        if hasattr(value, "__wrapped__"):  # A library's decorator.
            return value.__wrapped__
        # A library's other objects, such as a logger, hold what differs from one process to the next.
        module = type(value).__module__
        is_data = is_dataclass(value) or isinstance(value, Namespace | SimpleNamespace)
        if is_data or module.startswith("newaconf.") or self._is_own(module):
            state = object.__getstate__(value)
            return type(value), state
        return None

    def _note_variables(self, function: FunctionType) -> None:
        """Describe the globals that the function reads, and the variables that it closes over."""
        codes = list(_with_inner(function.__code__))
        steps = (step for code in codes for step in dis.get_instructions(code))
        names = [step.argval for step in steps if step.opname == "LOAD_GLOBAL"]
        values = {name: function.__globals__[name] for name in names if name in function.__globals__}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            try:
                values[name] = cell.cell_contents
            except ValueError:  # It has not been assigned yet.
                continue
        values.pop("__class__", None)
        for name, value in values.items():
            if isinstance(value, ModuleType) and self._is_own(value.__name__):
                value = [vars(value).get(attribute) for code in codes for attribute in code.co_names]
            self.variables[name].append(self.describe(value))

    def _is_own(self, module: str) -> bool:
        """Whether the module with this name is the user's."""
        package = module.partition(".")[0]
        if package == "newaconf" or (package in sys.stdlib_module_names and package != "__main__"):
            return False
        path = PurePath(getattr(sys.modules.get(package), "__file__", None) or "")
        return package == self._own_package or {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)


def _is_written(name: str, member: object) -> bool:
    """Whether a class's member is one that its author wrote, and not Python's own bookkeeping."""
    return isinstance(member, FunctionType) or not name.startswith(("__", "_abc_"))
