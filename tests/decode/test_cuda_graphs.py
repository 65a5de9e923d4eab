import subprocess
import sys
from contextlib import contextmanager, nullcontext

import pytest
import torch

from newaconf.decode import cuda_graphs
from newaconf.decode.cuda_graphs import GraphedStep
from tests.helpers import ROOT


class PlayedCuda:
    """Streams and graphs that note what is done with them, and fail where torch's do."""

    def __init__(self, monkeypatch, capture_works):
        self.events, self.current, self.capturing, self.capture_works = [], "main", False, capture_works
        played = self

        class Stream(str):
            def wait_stream(self, other):
                played.events.append(f"{self} waits for {other}")

        class Graph:
            def replay(self):
                played.events.append(f"replayed on {played.current}")

        monkeypatch.setattr(cuda_graphs, "_cannot_capture", set())
        monkeypatch.setattr(cuda_graphs, "_side_stream", lambda device: Stream("side"))
        monkeypatch.setattr(torch.cuda, "current_stream", lambda: Stream(self.current))
        monkeypatch.setattr(torch.cuda, "device", nullcontext)
        monkeypatch.setattr(torch.cuda, "stream", self.stream)
        monkeypatch.setattr(torch.cuda, "graph", self.graph)
        monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)

    @contextmanager
    def stream(self, stream):
        before, self.current = self.current, stream
        yield
        self.current = before

    @contextmanager
    def graph(self, graph, stream, capture_error_mode):
        before, self.current, self.capturing = self.current, stream, True
        yield
        self.capturing = False
        if not self.capture_works:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
        self.current = before

    def step(self):
        self.events.append(f"{'captured' if self.capturing else 'ran'} on {self.current}")


@pytest.mark.parametrize("capture_works", [True, False])
def test_each_call_runs_one_step_and_the_first_warms_up_the_captured_stream(
    monkeypatch, caplog, capture_works
):
    cuda = PlayedCuda(monkeypatch, capture_works)
    for _ in range(2):
        step = GraphedStep(cuda.step, torch.device("cuda"))
        step()
        step()
    first = ["side waits for main", "ran on side", "captured on side", "main waits for side"]
    assert cuda.events == ([*first, "replayed on main"] * 2 if capture_works else first + ["ran on main"] * 3)
    assert caplog.text.count("capture failed") == (not capture_works)


def count_on_a_gpu(sabotaged):
    total = torch.zeros(1, device="cuda")

    def add_one():
        total.add_(1)
        if sabotaged:
            total.item()

    step = GraphedStep(add_one, total.device)
    for _ in range(5):
        step()
    assert total.item() == 5
    assert torch.cuda.current_stream() == torch.cuda.default_stream()


@pytest.mark.gpu
@pytest.mark.parametrize("sabotaged", [False, True])
def test_on_a_gpu_capture_works_and_a_real_failure_falls_back(sabotaged):
    """In a process of its own, so that a broken capture cannot spoil the other tests."""
    code = f"from tests.decode.test_cuda_graphs import count_on_a_gpu; count_on_a_gpu({sabotaged})"
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert ("capture failed" in done.stderr) == sabotaged
