"""Compiling the searches' inner loops with numba."""

from collections.abc import Callable
from typing import Any

import numba


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiled on its first call, and kept on disk. It lets other threads run."""
    try:
        return numba.njit(function, cache=True, nogil=True)
    except RuntimeError:  # No cache can be written, as in a read-only container.
        return numba.njit(function, nogil=True)
