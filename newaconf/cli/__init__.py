"""The `newaconf` command: parse, call the library, print.

Each command imports what it needs when it runs, so that `--help` does not wait for torch.
"""

import atexit
import errno
import gc
import io
import logging
import os
import re
import sys
from contextlib import suppress
from pathlib import Path

import typer

from newaconf.cli import data, decoding, evaluation, models, recipe, serving, sharing, spotting
from newaconf.utils.errors import UserError

app = typer.Typer(
    help="Speech recognition for endangered languages, in Devanagari or any other script.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    *(data.prepare, data.stats, data.segment, data.pseudo_label, data.align),
    *(models.tokenizer, models.convert, models.train, models.distill, models.danda, models.export),
    *(decoding.transcribe, spotting.search, decoding.lm, decoding.tune),
    *(sharing.bundle, sharing.push, serving.serve),
    *(evaluation.score, evaluation.analyze, evaluation.benchmark, recipe.results),
):
    app.command()(command)
app.add_typer(recipe.app, name="recipe", hidden=True)


class _StandardError(logging.Handler):
    """Looks `sys.stderr` up for each record, because a progress bar swaps it to print above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        label = "" if record.levelno <= logging.INFO else f"{record.levelname.lower()}: "
        message = _CONTROLS.sub(lambda match: repr(match[0])[1:-1], record.getMessage())
        print(f"{label}{message}", file=sys.stderr)


# Messages quote files, and a terminal would obey these.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_handler = _StandardError()
_OUT_OF_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage")


def main(arguments: list[str] | None = None) -> None:
    if _HUGE_PAGES.exists():  # Or else much of a CPU's time goes on faulting tensors in, 4 kB at a time.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    _collect_less_garbage()
    logger = logging.getLogger("newaconf")
    logger.setLevel(logging.INFO)
    logger.addHandler(_handler)
    if isinstance(sys.stdout.buffer, io.RawIOBase):
        # With PYTHONUNBUFFERED, Python drops what a full disk does not take of a write. A buffer reports it.
        sys.stdout = open(sys.stdout.fileno(), "w", buffering=1, closefd=False)  # noqa: SIM115
    sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # type: ignore[union-attr]
    try:
        _run(arguments)
    except UserError as error:
        logger.error("%s", error)
        sys.exit(1)
    except RuntimeError as error:
        if type(error).__name__ != "OutOfMemoryError":  # By name, since torch may not be loaded.
            raise
        logger.error("The GPU is out of memory. Lower --batch-size, or use --device cpu.")
        sys.exit(1)
    except OSError as error:
        logger.error("%s", _describe(error))
        sys.exit(1)


def _collect_less_garbage() -> None:
    """Python looks through all of torch's objects several times as they load, and again as it exits."""
    gc.set_threshold(2000, 10, 50)
    atexit.register(gc.freeze)


def _run(arguments: list[str] | None) -> None:
    try:
        app(arguments, prog_name="newaconf")
    finally:
        with suppress(BrokenPipeError):  # Its reader wanted no more, as `head` does.
            _flush_results()


def _flush_results() -> None:
    """Results that were redirected to a full disk fail here, and not as Python exits."""
    try:
        sys.stdout.flush()
    except OSError as error:
        with suppress(OSError):
            sys.stdout.close()  # Or else Python would try again.
        error.filename = "Standard output"
        raise


def _describe(error: OSError) -> str:
    if error.errno in _OUT_OF_ROOM:
        where = error.filename or "Standard output, or a temporary file in TMPDIR"
        return f"{where}: {error.strerror}. Make room, and run the command again."
    return f"{error.filename}: {error.strerror}." if error.filename else str(error)
