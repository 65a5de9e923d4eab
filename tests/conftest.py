import gc
import inspect
import os
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from newaconf.audio import Clip, read_audio
from newaconf.cli import main
from tests.helpers import RATE, ROOT, read_jsonl
from tests.pretend_gpu import run_in_fork

# Going through torch's and transformers' objects again and again takes the collector a tenth of the run.
gc.set_threshold(50_000)
# The first backward pass starts a thread for each GPU, after which a fork cannot take gradients. Exporting
# and compiling make torch believe in a GPU, so the first pass has to come before them.
torch.ones((), requires_grad=True).backward()


def pytest_collection_modifyitems(items):
    """The longest files come first, so that no core is left idle at the end."""
    items.sort(key=lambda item: item.path.parent.name not in ("recipes", "port", "train"))
    gc.freeze()


def pytest_pyfunc_call(pyfuncitem):
    """A test that needs the pretend GPU gets a process of its own, so that no other test sees the device."""
    if not pyfuncitem.get_closest_marker("pretend_gpu"):
        return None
    if torch.accelerator.is_available():
        pytest.skip("beside a real GPU, a fork cannot take gradients; run `make test-gpu`")
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}
    if failure := run_in_fork(lambda: pyfuncitem.obj(**arguments)):
        pytest.fail(failure, pytrace=False)
    return True


@pytest.fixture(scope="session", autouse=True)
def _own_feature_cache(tmp_path_factory):
    """Training writes to the user's cache. The Hub's stays where it is, for the slow tests."""
    from huggingface_hub import constants

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", constants.HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def shared():
    """The folder of real speech and upstream checkpoints. CI must have it."""
    folder = Path(os.environ.get("NEWACONF_SHARED", ROOT.parent / "shared")).resolve()
    if not (folder / "checkpoints").is_dir():
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(f"no reference data in {folder}; set NEWACONF_SHARED")
    return folder


@pytest.fixture(scope="session")
def slr43_test_audio(shared):
    """The clips of every expected.jsonl, decoded once."""
    folder = shared / "data/slr43"
    return [
        read_audio(Clip(folder / row["audio_filepath"]), RATE) for row in read_jsonl(folder / "test.jsonl")
    ]


@dataclass
class Outcome:
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    """Run the `newaconf` command in this process."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return Outcome(stop.value.code or 0, *capsys.readouterr())

    return run
