"""The queue, with a thread in the place of the second process."""

import threading
import time
from contextlib import closing, suppress

import pytest
import torch

from newaconf.utils import work_queue
from newaconf.utils.errors import UserError
from newaconf.utils.processes import Process, launch
from newaconf.utils.work_queue import WorkQueue

ITEMS = {7: "a", 3: "b", 5: "c"}


@pytest.fixture
def share(monkeypatch):
    """Maps ITEMS to upper case here, once `their_work` has begun on an item there."""
    for name, value in {"POLL_SECONDS": 0.005, "PULSE_SECONDS": 0.005, "CHUNK_BYTES": 7}.items():
        monkeypatch.setattr(work_queue, f"_{name}", value)
    monkeypatch.setattr(work_queue, "_PATIENCE_SECONDS", 0.5)
    store, has_begun = torch.distributed.HashStore(), threading.Event()
    first, second = (WorkQueue(Process(torch.device("cpu"), rank, 2, store)) for rank in range(2))

    def run(their_work):
        def serve():
            with suppress(SystemExit):
                second.serve(lambda briefing: lambda item: has_begun.set() or their_work(briefing + item))

        thread = threading.Thread(target=serve)
        thread.start()
        try:
            with closing(first):
                return dict(first.map(lambda item: has_begun.wait() and item.upper(), ITEMS, "their "))
        finally:
            thread.join()

    return run


def test_a_process_that_is_at_work_is_waited_for_however_long_it_takes(share):
    results = share(lambda item: time.sleep(1) or item)
    assert results in ({7: "their a", 3: "B", 5: "C"}, {7: "A", 3: "their b", 5: "C"})


def test_the_work_of_a_process_that_dies_is_done_by_the_first(share, caplog):
    def die(_):
        raise SystemExit

    assert share(die) == {7: "A", 3: "B", 5: "C"}
    assert "stopped answering" in caplog.text


def test_a_mistake_in_another_process_is_raised_in_the_first(share):
    def refuse(_):
        raise UserError("No such model.")

    with pytest.raises(UserError, match="No such model"):
        share(refuse)


def test_several_processes_do_not_pass_over_the_gpu_that_was_named():
    with pytest.raises(UserError, match="cannot all use cuda:1"):
        launch(print, torch.device("cuda:1"), 2)
