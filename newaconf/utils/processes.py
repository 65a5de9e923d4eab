"""Running one function in several processes, each with a GPU of its own: torchrun's, or else new ones."""

import itertools
import logging
import multiprocessing
import os
import shutil
import socket
import tempfile
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from functools import cache
from multiprocessing.connection import Connection
from typing import NamedTuple, TypeVar

import torch
from torch import distributed
from torch.multiprocessing import ProcessExitedException, spawn

from newaconf.utils.errors import UserError, require
from newaconf.utils.progress import console

Value = TypeVar("Value")

# One process may finish reading a large corpus long before another.
TIMEOUT = timedelta(hours=6)
REPORTED_ERRORS = (UserError, OSError, torch.OutOfMemoryError)  # These reach the user as one message.
_SECONDS_FOR_THE_FIRST_TO_REPORT = 15

_launch_numbers = itertools.count()


class Process(NamedTuple):
    """The one numbered `rank` of `world_size` processes. They share a `store`, unless this one runs alone."""

    device: torch.device
    rank: int = 0
    world_size: int = 1
    store: "distributed.Store | None" = None


def launch(work: Callable[[Process], Value], device: torch.device, count: int) -> Value:
    """Do `work` in each of `count` processes, and return what the first of them returns.

    If torchrun has started this process as one of several, those are the processes, and each gets its own
    result. Only the first one logs anything but errors.
    """
    require(
        count == 1 or device.index is None,
        f"Several processes cannot all use {device}. Leave --device out, and name their GPUs in "
        "CUDA_VISIBLE_DEVICES.",
    )
    if distributed.is_torchelastic_launched():
        # The store outlives both this call and a restart of the processes.
        prefix = f"newaconf/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_launch_numbers)}"
        return _do_own_part(work, device, distributed.PrefixStore(prefix, _store_of_torchrun()))
    if count == 1:
        return work(Process(device))
    return _spawn_workers(work, device, count)


@cache
def _store_of_torchrun() -> "distributed.Store":
    store, _, _ = next(distributed.rendezvous("env://", timeout=TIMEOUT))
    return store


def _spawn_workers(work: Callable[[Process], Value], device: torch.device, count: int) -> Value:
    """Start the workers and pass on what they log, until one sends a result or an error."""
    inbox, outbox = multiprocessing.Pipe(duplex=False)
    # torch would add a warning for each worker that it ends after another has been killed.
    logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.ERROR)
    level = logging.getLogger("newaconf").getEffectiveLevel()
    with tempfile.TemporaryDirectory() as folder:
        workers = spawn(_worker, (count, work, device, folder, level, outbox), count, join=False)
        try:
            while not workers.join(timeout=0.02):
                while inbox.poll():
                    match inbox.recv():
                        case logging.LogRecord() as record:
                            logging.getLogger(record.name).handle(record)
                        case Exception() as error:
                            raise error
                        case result:
                            return result
            raise KeyboardInterrupt  # Nothing else makes the workers end without a word.
        except ProcessExitedException as error:
            if error.exit_code > 0:
                raise
            raise UserError(
                f"A process was killed by signal {-error.exit_code}. Run again to resume."
            ) from None
        finally:
            for process in workers.processes:
                process.kill()
            for process in workers.processes:
                process.join()
            console.show_cursor()  # A worker may have been ended while its progress bar hid it.


def _worker(
    rank: int,
    count: int,
    work: Callable[[Process], object],
    device: torch.device,
    folder: str,
    log_level: int,
    outbox: Connection,
) -> None:
    """Set this process up as torchrun would, and send its log and its outcome to its parent."""
    watchdog = threading.Thread(target=_exit_with_parent, args=(folder,), daemon=True)
    watchdog.start()
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count)
    )
    # gloo and NCCL would listen on the machine's network, though all their peers are here.
    for name in {"lo", "lo0"} & {name for _, name in socket.if_nameindex()}:
        os.environ.update(GLOO_SOCKET_IFNAME=name, NCCL_SOCKET_IFNAME=name)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(torch.get_num_threads() // count, 1))
    logger = logging.getLogger("newaconf")
    logger.handlers, logger.propagate = [_PipeHandler(outbox)], False
    logger.setLevel(log_level)
    try:
        result = _do_own_part(work, device, distributed.FileStore(f"{folder}/store", count))
        if rank == 0:
            outbox.send(result)
    except REPORTED_ERRORS as error:
        outbox.send(error)
    # The parent ends all the workers together. If one left first, the others would crash on its connection.
    watchdog.join()


def _exit_with_parent(folder: str) -> None:
    """torch only sends an orphan SIGINT, and only on Linux. A job that a script began with `&` ignores it."""
    if parent := multiprocessing.parent_process():
        parent.join()
        shutil.rmtree(folder, ignore_errors=True)  # The store in it may hold transcripts.
        os._exit(1)


class _PipeHandler(logging.Handler):
    """Sends a worker's log to its parent, which shows it wherever the user has asked."""

    def __init__(self, pipe: Connection) -> None:
        super().__init__()
        self._pipe = pipe

    def emit(self, record: logging.LogRecord) -> None:
        record.msg, record.args = record.getMessage(), None  # The arguments may not pickle.
        self._pipe.send(record)


def _do_own_part(work: Callable[[Process], Value], device: torch.device, store: "distributed.Store") -> Value:
    rank, count = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    logger = logging.getLogger("newaconf")
    level, was_quiet = logger.level, console.quiet
    if rank:
        logger.setLevel(logging.ERROR)
        console.quiet = True
    try:
        return work(Process(_take_own_gpu() if device.type == "cuda" else device, rank, count, store))
    except (UserError, OSError):
        if rank:  # The first process usually has the same error, and the user should see it only once.
            time.sleep(_SECONDS_FOR_THE_FIRST_TO_REPORT)
        raise
    finally:
        logger.setLevel(level)
        console.quiet = was_quiet


def _take_own_gpu() -> torch.device:
    wanted, present = int(os.environ["LOCAL_WORLD_SIZE"]), torch.cuda.device_count()
    if wanted > present:
        raise UserError(f"{wanted} processes need as many GPUs, and there are {present}. Lower --nproc.")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    return device
