"""Training in several processes, each with a GPU of its own. The first of them writes the run's files."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar, cast

import torch
from torch import Tensor, distributed

from newaconf.utils.errors import UserError
from newaconf.utils.processes import TIMEOUT, Process, launch

Value = TypeVar("Value")


@dataclass(frozen=True)
class Processes:
    """The `count` processes of a run, as the one numbered `rank` sees them."""

    device: torch.device
    rank: int = 0
    count: int = 1

    def my_part(self, items: Sequence[Value]) -> Sequence[Value]:
        """Return this process's share. No item goes to two processes, and none is left over."""
        return items[self.rank :: self.count]

    def gather(self, value: Value) -> list[Value]:
        """Wait for every process, and return the value of each, in order."""
        values = [value] * self.count
        if self.count > 1:
            distributed.all_gather_object(values, value)
        return values

    def on_first(self, work: Callable[[], Value]) -> Value:
        """Do `work` in the first process alone. All get its result, or its error."""
        outcome: Value | Exception | None
        try:
            outcome = work() if self.rank == 0 else None
        except (UserError, OSError) as error:
            outcome = error
        outcome = self.gather(outcome)[0]
        if isinstance(outcome, Exception):
            raise outcome
        return cast(Value, outcome)

    def sum(self, tensor: Tensor) -> Tensor:
        """Return the sum over all processes, through which gradients flow back to each."""
        return _AllReduce.apply(tensor) if self.count > 1 else tensor


class _AllReduce(torch.autograd.Function):
    """A sum with a gradient. torch's own, in `torch.distributed.nn`, is deprecated."""

    @staticmethod
    def forward(_: object, tensor: Tensor) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total)
        return total

    @staticmethod
    def backward(_: object, gradient: Tensor) -> Tensor:
        return _AllReduce.apply(gradient)


def run_in_processes(work: Callable[[Processes], Value], device: torch.device, count: int) -> Value:
    """Do `work` in the processes that `launch` provides, joined in a group that can exchange tensors."""
    return launch(partial(_work_in_group, work), device, count)


def _work_in_group(work: Callable[[Processes], Value], process: Process) -> Value:
    device, rank, count, store = process
    if store is None:
        return work(Processes(device))
    # A depthwise convolution's gradient has other strides only in axes of size one, which costs nothing.
    warnings.filterwarnings("ignore", "Grad strides do not match")
    # With gloo beside nccl, the processes can confer on the host without waiting for their GPUs.
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, store=store, rank=rank, world_size=count, timeout=TIMEOUT)
    result = work(Processes(device, rank, count))
    # After an error the group stays, or the others would crash before this process had said what is wrong.
    distributed.destroy_process_group()
    return result
