"""Taking a .nemo archive apart and packing a changed one."""

import io
import tarfile
from dataclasses import dataclass

import torch
import yaml


@dataclass
class Archive:
    config: dict
    tensors: dict
    others: dict

    @classmethod
    def read(cls, path):
        with tarfile.open(path) as tar:
            members = {member.name: tar.extractfile(member).read() for member in tar if member.isfile()}
        config = yaml.safe_load(members.pop("./model_config.yaml"))
        return cls(config, torch.load(io.BytesIO(members.pop("./model_weights.ckpt"))), members)

    def write(self, path, mode="w"):
        weights = io.BytesIO()
        torch.save(self.tensors, weights)
        config = yaml.safe_dump(self.config, sort_keys=False).encode()
        members = {"./model_config.yaml": config, "./model_weights.ckpt": weights.getvalue(), **self.others}
        with tarfile.open(path, mode) as tar:
            for name, content in members.items():
                member = tarfile.TarInfo(name)
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
        return path


def tensors_from_keys(path):
    """Random tensors with the names, shapes and types of a `*-keys.tsv`."""
    torch.manual_seed(0)
    rows = (line.split("\t") for line in path.read_text().splitlines() if not line.startswith("#"))
    return {
        name: torch.empty(yaml.safe_load(shape)).uniform_(0, 0.02).to(getattr(torch, dtype))
        for name, shape, dtype in rows
    }
