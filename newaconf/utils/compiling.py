"""Compiling inner loops with numba, on their first use.

Only plain loops are quick to compile. Each numpy function that they call is compiled along with them, even
one that allocates an array, and a sort takes seconds. So it is best if callers pass the arrays in.
"""

import logging
from collections.abc import Callable
from functools import partial
from pickle import UnpicklingError
from typing import Any

import numba
from numba.core import event

logger = logging.getLogger(__name__)

Function = Callable[..., Any]

_CURE = "Set NUMBA_CACHE_DIR to a folder that can be written, or every run will compile it again."


def compiled(purpose: str, *, allocates: bool = False) -> Callable[[Function], Function]:
    """Compile a function on its first call, and keep the code on disk. While it runs, other threads can.

    `purpose` names it in the message that explains the wait. Unless it `allocates` arrays or lists, numba
    need not count references, and both compiling and running are quicker.
    """

    def decorate(function: Function) -> Function:
        return _Compiled(
            partial(numba.njit, function, nogil=True, no_cfunc_wrapper=True, _nrt=allocates), purpose
        )

    return decorate


def inlined(function: Function) -> Function:
    """Compile a function into the compiled code that calls it. It may not allocate."""
    return numba.njit(function, forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False)


class _Compiled(event.Listener):
    """A numba function that says when it is compiled, and that runs whatever happens to its cache."""

    def __init__(self, jit: Callable[..., Any], purpose: str) -> None:
        self._jit, self._purpose, self._has_said = jit, purpose, False
        try:
            self._dispatcher, self._is_kept = jit(cache=True), True
        except RuntimeError:  # No cache can be written, as in a read-only container.
            self._dispatcher, self._is_kept = jit(), False
        event.register("numba:compile", self)

    def __call__(self, *arguments: Any) -> Any:
        try:
            return self._run(*arguments)
        except OSError as error:  # From the cache, since compiled code opens no files.
            if self._dispatcher.signatures:  # Only saving it failed.
                logger.warning("Cannot keep the code of %s: %s. %s", self._purpose, error.strerror, _CURE)
            else:
                self._dispatcher, self._is_kept = self._jit(), False
            return self._dispatcher(*arguments)

    def _run(self, *arguments: Any) -> Any:
        try:
            return self._dispatcher(*arguments)
        except (EOFError, UnpicklingError):  # numba does not flush its files, so a power cut may tear one.
            self._dispatcher.recompile()  # This empties the function's cache.
            return self._dispatcher(*arguments)

    def on_start(self, compilation: event.Event) -> None:
        """numba calls this before it compiles any function, and not when it finds one in its cache."""
        if compilation.data["dispatcher"] is self._dispatcher and not self._has_said:
            self._has_said = True
            level, outlook = (
                (logging.INFO, "It is kept for later runs.") if self._is_kept else (logging.WARNING, _CURE)
            )
            logger.log(
                level, "Compiling %s for this computer, which takes a moment. %s", self._purpose, outlook
            )

    def on_end(self, compilation: event.Event) -> None:
        pass
