"""Choosing where a model runs, and at what precision."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from newaconf.errors import UserError


def choose_device(name: str | torch.device | None) -> torch.device:
    """The device called `name`, once it is known to work. By default, CUDA if there is any."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError):
        raise UserError(
            f"The device '{name}' is not available. Use cpu, or cuda where there is a GPU."
        ) from None
    return device


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"CPU ({torch.get_num_threads()} threads)" if device.type == "cpu" else str(device)


@contextmanager
def exact_float32() -> Iterator[None]:
    """Keep cuDNN from rounding float32 to TF32, which would make a clip's result depend on its batch."""
    cudnn: Any = torch.backends.cudnn
    previous = cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision
    cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "ieee"
    try:
        yield
    finally:
        cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = previous
