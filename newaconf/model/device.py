"""Choosing where a model runs, and at what precision."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from newaconf.utils.errors import UserError, first_line

logger = logging.getLogger(__name__)

_GPU_ADVICE = "If this torch has no kernels for it, take a newer GPU (on Kaggle, a T4) or a torch that has."
_FIRST_CUDA_GENERATION_WITH_BF16 = 8


def choose_device(name: str | torch.device | None) -> torch.device:
    """Return the named device, once it is known to work. The default is CUDA if it works, or the CPU."""
    has_gpu = torch.cuda.is_available()
    if name is None:
        problem = _device_error("cuda") if has_gpu else None
        if problem:
            logger.warning("Using the CPU, because the GPU does not work (%s). %s", problem, _GPU_ADVICE)
        return torch.device("cuda" if has_gpu and not problem else "cpu")
    if problem := _device_error(name):
        advice = "Use cpu, or cuda where there is a GPU."
        if has_gpu and str(name).startswith("cuda"):
            advice = f"It says: {problem}. {_GPU_ADVICE}"
        raise UserError(f"The device '{name}' is not available. {advice}")
    return torch.device(name)


def _device_error(name: str | torch.device) -> str | None:
    """Why a device cannot compute, or None. Allocating is no test, since that needs no kernel."""
    try:
        torch.ones(2, device=name).exp().sum().item()
    except (RuntimeError, AssertionError, ImportError) as error:
        return first_line(error)
    return None


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"CPU ({torch.get_num_threads()} threads)" if device.type == "cpu" else str(device)


def has_fast_bf16(device: torch.device) -> bool:
    """Whether the device multiplies in bfloat16 natively. Elsewhere torch emulates it, which is slow."""
    if device.type == "cuda":
        # torch.cuda.is_bf16_supported() would say yes on a T4, which only emulates it.
        return torch.cuda.get_device_capability(device)[0] >= _FIRST_CUDA_GENERATION_WITH_BF16
    # Every CPU with AMX has these instructions too, and oneDNN uses AMX only if it finds both.
    has_instructions = torch.cpu._is_avx512_bf16_supported()
    return device.type == "cpu" and torch.backends.mkldnn.is_available() and has_instructions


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
