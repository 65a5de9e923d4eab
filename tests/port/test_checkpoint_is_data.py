import io
import os
import pickle
import sys
import tarfile

import pytest
import torch

from newaconf.errors import UserError
from newaconf.port.checkpoint import read_checkpoint
from newaconf.port.inert_pickle import TorchFile
from tests.port.archives import Archive


class Call:
    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


def lightning(path, config=None, **tensors):
    torch.save({"state_dict": tensors, "hyper_parameters": {"cfg": config or {}}}, path)
    return path


def test_calls_in_a_pickle_are_not_made(tmp_path):
    marker = str(tmp_path / "ran")
    calls = [Call(os.mkdir, marker), Call(exec, f"open({marker!r}, 'w')"), Call(__import__, "this")]
    checkpoint = read_checkpoint(lightning(tmp_path / "a.ckpt", {"calls": calls, "size": 3}, w=torch.ones(2)))
    assert (checkpoint.config["size"], checkpoint.tensors["w"].tolist()) == (3, [1, 1])
    assert not (tmp_path / "ran").exists()
    assert "this" not in sys.modules


def test_an_omegaconf_configuration_that_torch_refuses_is_read_without_omegaconf(shared, monkeypatch):
    folder = shared / "checkpoints/nepconformer"
    with pytest.raises(pickle.UnpicklingError, match="DictConfig"):
        torch.load(folder / "small.ckpt")
    monkeypatch.setitem(sys.modules, "omegaconf", None)
    checkpoint, archive = read_checkpoint(folder / "small.ckpt"), Archive.read(folder / "small.nemo")
    assert checkpoint.config["encoder"] == archive.config["encoder"]
    torch.testing.assert_close(checkpoint.tensors, dict(archive.tensors), atol=0, rtol=0)


def test_views_parameters_and_half_precision_are_read_as_torch_reads_them():
    base = torch.arange(24.0).view(4, 6)
    saved = {
        "view": base.T[1::2, 1:],
        "half": base.half(),
        "brain": base.bfloat16(),
        "count": torch.tensor(7),
    }
    stream = io.BytesIO()
    torch.save(saved | {"parameter": torch.nn.Parameter(base)}, stream)
    file = TorchFile(stream, "it")
    found = {name: file.read(stored) for name, stored in file.content.items()}
    torch.testing.assert_close(found, saved | {"parameter": base}, atol=0, rtol=0)


def test_a_tensor_larger_than_its_file_is_refused(tmp_path):
    with pytest.raises(UserError, match="larger than the file"):
        read_checkpoint(lightning(tmp_path / "a.ckpt", w=torch.ones(1).expand(10**6, 10**6)))


def test_a_configuration_that_doubles_and_doubles_is_refused(tmp_path):
    tree = []
    for _ in range(60):
        tree = [tree, tree]
    with pytest.raises(UserError, match="too large"):
        read_checkpoint(lightning(tmp_path / "a.ckpt", {"tree": tree}))


@pytest.mark.parametrize(
    ("name", "kind"), [("../out", tarfile.REGTYPE), ("model_config.yaml", tarfile.SYMTYPE)]
)
def test_members_that_lead_outside_are_refused(tmp_path, name, kind):
    member = tarfile.TarInfo(name)
    member.type = kind
    with tarfile.open(tmp_path / "a.nemo", "w") as tar:
        tar.addfile(member, io.BytesIO())
    with pytest.raises(UserError, match="not a plain file inside it"):
        read_checkpoint(tmp_path / "a.nemo")


@pytest.mark.parametrize("name", ["small.nemo", "small.ckpt"])
@pytest.mark.parametrize("kept", [0, 100, 3_000_000])
def test_a_cut_off_download_says_so(shared, tmp_path, name, kept):
    (tmp_path / name).write_bytes((shared / "checkpoints/nepconformer" / name).read_bytes()[:kept])
    with pytest.raises(UserError, match="fetch it again"):
        read_checkpoint(tmp_path / name)
