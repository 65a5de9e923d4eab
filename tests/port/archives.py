"""Taking a .nemo archive apart and packing a changed one."""

import io
import tarfile
import zipfile
from dataclasses import dataclass

import torch
import yaml

from newaconf.port.nemo_weights import nemo_name
from tests.helpers import tiny_model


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

    @classmethod
    def tiny(cls):
        model = tiny_model(layers=1)
        sizes = {
            "n_layers": 1,
            "d_model": 32,
            "n_heads": 2,
            "conv_kernel_size": 7,
            "subsampling_conv_channels": 4,
        }
        config = {
            "nemo_version": "2.5.0",
            "preprocessor": {
                "_target_": "AudioToMelSpectrogramPreprocessor",
                "features": 80,
                "window_size": 0.025,
            },
            "encoder": {"_target_": "ConformerEncoder", **sizes},
            "decoder": {"_target_": "ConvASRDecoder", "vocabulary": list(model.tokenizer.pieces)},
            "tokenizer": {"type": "bpe", "model_path": "nemo:a.model"},
        }
        tensors = {nemo_name(name): tensor for name, tensor in model.state_dict().items()}
        return cls(config, tensors, {"./a.model": model.tokenizer.serialised})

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


def torch_zip(pickled, members=(), compression=zipfile.ZIP_STORED):
    """The bytes of a file like torch.save's, around any pickle."""
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", compression) as archive:
        for name, content in {"data.pkl": pickled, **dict(members)}.items():
            archive.writestr(f"archive/{name}", content)
    return stream.getvalue()


def tensors_from_keys(path):
    """Random tensors with the names, shapes and types of a `*-keys.tsv`."""
    torch.manual_seed(0)
    rows = (line.split("\t") for line in path.read_text().splitlines() if not line.startswith("#"))
    return {
        name: torch.empty(yaml.safe_load(shape)).uniform_(0, 0.02).to(getattr(torch, dtype))
        for name, shape, dtype in rows
    }
