"""What any kind of model does with its tensors as a whole."""

import hashlib
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from newaconf.errors import UserError, first_few

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def hash_weights(weights: Mapping[str, Tensor], more: bytes = b"") -> str:
    """It is the same in any container and on any device."""
    digest = hashlib.sha256(more)
    for _, tensor in sorted(weights.items()):
        digest.update(tensor.numpy(force=True).tobytes())
    return digest.hexdigest()


def refuse_faults(
    weights: Mapping[str, Tensor],
    source: object,
    *,
    missing: Collection[str],
    unexpected: Collection[str],
    misshapen: Collection[str],
) -> None:
    floats = {name: tensor for name, tensor in weights.items() if tensor.dtype in _FLOATS}
    faults = {
        "lacks tensors that its configuration calls for": missing,
        "has tensors that its configuration has no place for": unexpected,
        "has tensors that do not fit its configuration and tokenizer": misshapen,
        "has tensors that are not floats of 16, 32 or 64 bits": [
            name for name in weights if name not in floats
        ],
        # NaN and infinity both survive a sum, which is far quicker than testing each value.
        "has tensors that hold NaN or infinity": [
            name for name, tensor in floats.items() if not tensor.sum(dtype=torch.float32).isfinite()
        ],
    }
    for fault, names in faults.items():
        if names:
            raise UserError(f"{source} {fault}: {first_few(list(names))}.")
