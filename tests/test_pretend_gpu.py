"""The pretend GPU refuses what CUDA refuses, and counts the waits that CUDA reports."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn

from tests.helpers import GPUS
from tests.pretend_gpu import counting, run_in_fork

MIXED = [
    lambda x: x + torch.ones(3),
    lambda x: torch.cat([x, torch.ones(3)]),
    lambda x: nn.Linear(3, 3)(x),
    lambda x: torch.ones(3)[x.long()],
    lambda x: torch.zeros(()).add_(x.sum()),
    lambda x: x.gather(0, torch.tensor([0])),
    lambda x: x.normal_(generator=torch.Generator()),
    lambda x: x.numpy(),
]
WAITING = [
    lambda x: x.sum().item(),
    lambda x: x.tolist(),
    lambda x: x.nonzero(),
    lambda x: x[x > 0],
    lambda x: x[[0, 2]],
    lambda x: torch.tensor([1, 2], device=x.device),
]
NOT_WAITING = [
    lambda x: x * torch.tensor(2.0),
    lambda x: x[x.argsort()],
    lambda x: torch.ones(3).to(x.device, non_blocking=True),
    lambda x: torch.where(x > 0, x, 0),
]


@pytest.mark.parametrize("device", GPUS)
def test_mixed_devices_are_refused(device):
    for mistake in MIXED:
        with pytest.raises((RuntimeError, TypeError), match="device"):
            mistake(torch.ones(3, device=device))


@pytest.mark.parametrize("device", GPUS)
def test_waits_are_those_that_cuda_reports(device):
    x = torch.ones(3, device=device)
    for work in WAITING + NOT_WAITING:
        if device == "pretend":
            with counting() as counts:
                work(x)
            assert counts.waits.total() == (work in WAITING)
            continue
        torch.cuda.set_sync_debug_mode("error")
        try:
            with pytest.raises(RuntimeError, match="synchronizing") if work in WAITING else nullcontext():
                work(x)
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.pretend_gpu
def test_views_share_memory_and_cost_nothing():
    x = torch.zeros(2, 3, device="pretend")
    with counting() as counts:
        x.T[1:].unsqueeze(0).add_(1)
        torch._foreach_mul_([x, x], 2)
    assert counts.operations == {"add_": 1, "_foreach_mul_": 1}
    assert x.tolist() == [[0, 4, 4], [0, 4, 4]]


def test_a_failure_comes_back_from_the_fork_and_the_device_does_not():
    assert "on the same device" in run_in_fork(lambda: MIXED[0](torch.ones(3, device="pretend")))
    with pytest.raises(RuntimeError, match="pretend"):
        torch.device("pretend")
