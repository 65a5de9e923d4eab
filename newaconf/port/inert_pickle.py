"""Reading what `torch.save` wrote, without running it.

The pickle may rebuild tensors and plain containers. Every other name in it becomes a `Placeholder`,
which only records what it is given: nothing is imported, and nothing that the file names is called.
"""

import math
import pickle
import zipfile
from collections import OrderedDict
from dataclasses import dataclass
from typing import IO, Any, Self

import torch
from torch import Tensor

from newaconf.errors import UserError

_STORAGE_TYPES = {
    "BFloat16Storage": torch.bfloat16,
    "BoolStorage": torch.bool,
    "ByteStorage": torch.uint8,
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "IntStorage": torch.int32,
    "LongStorage": torch.int64,
}


class Placeholder:
    """Stands in for any class or function that the pickle names, and for whatever that would return."""

    state: Any = None

    def __new__(cls, *_: Any, **__: Any) -> Self:
        return super().__new__(cls)

    def __call__(self, *_: Any, **__: Any) -> Self:
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def _ignore(self, *_: Any) -> None:
        """Accept the items that a pickle adds to a container."""

    __setitem__ = append = extend = add = _ignore


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor lies in the file. It is read only if it is wanted, as optimiser state is not."""

    member: str
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]


# The pure-Python unpickler, because the compiled one allocates a memo as large as the file claims.
class _InertUnpickler(pickle._Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # Each is made afresh, since a pickle can set attributes on whatever it is handed.
        match module, name:
            case "collections", "OrderedDict":
                return lambda items=(): OrderedDict(items) if isinstance(items, list) else OrderedDict()
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda storage, offset, shape, stride, *_: StoredTensor(
                    storage[0], storage[1], offset, shape, stride
                )
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch", _ if name in _STORAGE_TYPES:
                return _STORAGE_TYPES[name]
        return type("Placeholder", (Placeholder,), {})

    def persistent_load(self, identity: Any) -> tuple[str, torch.dtype]:
        _, dtype, key, *_ = identity
        return f"data/{key}", dtype


class TorchFile:
    """`content` is the saved object, with a `StoredTensor` for each tensor; `read` fetches those."""

    def __init__(self, stream: IO[bytes], source: object) -> None:
        self._source = source
        self._unspent_bytes = stream.seek(0, 2)
        try:
            self._archive = zipfile.ZipFile(stream)
            members = self._archive.infolist()
            # torch.save never compresses, so the members cannot hold more than the file does.
            if sum(member.file_size for member in members) > self._unspent_bytes:
                raise ValueError("its members are compressed")
            self._root = members[0].filename.partition("/")[0]
            with self._archive.open(f"{self._root}/data.pkl") as pickled:
                self.content = _InertUnpickler(pickled).load()
        except Exception as error:  # A damaged pickle can raise anything.
            raise self._damaged(error) from None

    def read(self, stored: StoredTensor) -> Tensor:
        try:
            # A stride of zero could make a few bytes claim any size. Tied weights are stored only once.
            self._unspent_bytes -= math.prod(map(int, stored.shape)) * stored.dtype.itemsize // 2
            if self._unspent_bytes < 0:
                raise ValueError("its tensors are larger than the file")
            data = bytearray(self._archive.read(f"{self._root}/{stored.member}"))
            storage = torch.frombuffer(data, dtype=stored.dtype)
            view = storage.as_strided(stored.shape, stored.stride, stored.offset)
            return view.clone(memory_format=torch.contiguous_format)
        except Exception as error:
            raise self._damaged(error) from None

    def _damaged(self, error: Exception) -> UserError:
        return UserError(
            f"{self._source} is not a whole PyTorch checkpoint ({error}). "
            "If it was downloaded, fetch it again."
        )
