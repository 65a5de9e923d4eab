"""The two containers of a NeMo model: a `.nemo` archive and a Lightning `.ckpt`."""

import io
import tarfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import IO, Any

from torch import Tensor

from newaconf.errors import UserError
from newaconf.port.inert_pickle import Placeholder, StoredTensor, TorchFile
from newaconf.settings import parse_yaml

_CONFIG_MEMBER, _WEIGHTS_MEMBER = "model_config.yaml", "model_weights.ckpt"
_MAX_MEMBERS = 1000
_MAX_ATTACHMENT_BYTES = 16 << 20
_MAX_CONFIG_VALUES = 1_000_000
# Weights hardly compress, so an archive that unpacks to more than both of these is not a model.
_MAX_EXPANSION, _ALWAYS_ALLOWED_BYTES = 4, 256 << 20


@dataclass(frozen=True)
class Checkpoint:
    """NeMo's configuration and tensors as the file has them, and the tokenizers packed with them."""

    path: Path
    config: Mapping[str, Any]
    tensors: dict[str, Tensor]
    attachments: Mapping[str, bytes] = field(default_factory=dict)


def read_checkpoint(path: Path) -> Checkpoint:
    with path.open("rb") as stream:
        is_torch_file = stream.read(4) == b"PK\x03\x04"
    return _read_lightning(path) if is_torch_file else _read_archive(path)


def _read_archive(path: Path) -> Checkpoint:
    """Nothing is unpacked to disk, so no member's name or link can lead anywhere."""
    try:
        with tarfile.open(path) as archive:
            members = _list_members(archive, path)

            def opened(name: str, max_bytes: float = _MAX_ATTACHMENT_BYTES) -> IO[bytes]:
                if name not in members:
                    raise UserError(f"{path} has no {name}, so it is not a whole .nemo archive.")
                if members[name].size > max_bytes:
                    raise UserError(f"{path}: {name} is larger than {max_bytes} bytes.")
                return archive.extractfile(members[name]) or io.BytesIO()

            config = parse_yaml(opened(_CONFIG_MEMBER).read(), f"{path}: {_CONFIG_MEMBER}")
            attachments = {name: opened(name).read() for name in members if name.endswith(".model")}
            stream = opened(_WEIGHTS_MEMBER, float("inf"))
            if not isinstance(archive.fileobj, io.BufferedReader):
                stream = io.BytesIO(stream.read())  # Each backward seek would decompress from the start.
            weights = TorchFile(stream, path)
            tensors = _read_tensors(weights, weights.content, path)
    except (tarfile.TarError, EOFError, zlib.error):
        raise UserError(
            f"{path} is not a .nemo archive or a Lightning .ckpt, or is cut short. "
            "If it was downloaded, fetch it again."
        ) from None
    return Checkpoint(path, _plain_config(config, path), tensors, attachments)


def _list_members(archive: tarfile.TarFile, path: Path) -> dict[str, tarfile.TarInfo]:
    max_bytes = max(_MAX_EXPANSION * path.stat().st_size, _ALWAYS_ALLOWED_BYTES)
    members = {}
    for count, member in enumerate(archive, 1):
        name = PurePosixPath(member.name)
        if count > _MAX_MEMBERS or member.offset_data + member.size > max_bytes:
            raise UserError(f"{path} is cut short, or unpacks to far more than a model of its size would.")
        if (
            name.is_absolute()
            or ".." in name.parts
            or member.issparse()
            or not (member.isfile() or member.isdir())
        ):
            raise UserError(f"{path} is refused: its member '{member.name}' is not a plain file inside it.")
        if member.isfile():
            members[str(name)] = member
    return members


def _read_lightning(path: Path) -> Checkpoint:
    with path.open("rb") as stream:
        file = TorchFile(stream, path)
        content = file.content if isinstance(file.content, dict) else {}
        config = _plain_config(content.get("hyper_parameters", {}), path).get("cfg")
        if not isinstance(config, dict):
            raise UserError(
                f"{path} holds no NeMo configuration (hyper_parameters.cfg). "
                "Give the .nemo archive, or the .ckpt that Lightning wrote in training."
            )
        return Checkpoint(path, config, _read_tensors(file, content.get("state_dict"), path))


def _read_tensors(file: TorchFile, state: Any, path: Path) -> dict[str, Tensor]:
    if not isinstance(state, dict):
        raise UserError(f"{path} holds no state dict.")
    for name, stored in state.items():
        if not isinstance(name, str) or not isinstance(stored, StoredTensor):
            raise UserError(f"{path}: '{name}' in its state dict is not a tensor.")
    return {name: file.read(stored) for name, stored in state.items()}


def _plain_config(config: Any, path: Path) -> dict[str, Any]:
    """A tree of dicts, lists and scalars, with the values taken out of OmegaConf's nodes."""
    remaining = _MAX_CONFIG_VALUES

    def plain(node: Any) -> Any:
        nonlocal remaining
        remaining -= 1
        if remaining < 0:  # Shared nodes let a small file describe a huge tree.
            raise RecursionError
        if isinstance(node, Placeholder) and isinstance(node.state, dict):
            return plain(node.state.get("_content", node.state.get("_val")))
        if isinstance(node, dict):
            return {key: plain(value) for key, value in node.items() if isinstance(key, str)}
        if isinstance(node, list | tuple):
            return [plain(item) for item in node]
        return node

    try:
        result = plain(config)
    except RecursionError:
        raise UserError(f"{path}: its configuration is too large, or contains itself.") from None
    if not isinstance(result, dict):
        raise UserError(f"{path}: its configuration is not a mapping.")
    return result
