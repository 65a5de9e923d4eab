"""Compiling the searches' inner loops with numba."""

from collections.abc import Callable
from typing import Any

import numba


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiled on its first call, and kept on disk. It lets other threads run."""
    try:
        return numba.njit(function, cache=True, nogil=True)
    except (
        RuntimeError
    ):  # Neither the package's folder nor the user's cache can be written, as in a container.
        return numba.njit(function, nogil=True)
