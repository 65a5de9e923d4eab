"""A model on disk: `config.json`, `model.safetensors` and `tokenizer.model`, with no pickle.

A Whisper has the files that transformers writes instead.
"""

from pathlib import Path

import safetensors.torch
from torch import Tensor

from newaconf import settings
from newaconf.errors import UserError
from newaconf.files import read_json, to_json, write_outputs
from newaconf.model.config import ModelConfig
from newaconf.model.network import Model
from newaconf.model.whisper import Whisper
from newaconf.model.whisper_folder import is_whisper, load_whisper, whisper_files
from newaconf.text.tokenizer import Tokenizer

FORMAT_VERSION = 1
CONFIG_FILE, WEIGHTS_FILE, TOKENIZER_FILE = "config.json", "model.safetensors", "tokenizer.model"


def is_model_folder(path: Path) -> bool:
    return (path / CONFIG_FILE).is_file() and "format_version" in read_json(path / CONFIG_FILE)


def model_files(model: Model) -> dict[str, bytes]:
    """The content of the model's folder. The configuration is last: it marks the folder as whole."""
    weights = {name: tensor.cpu().contiguous() for name, tensor in model.state_dict().items()}
    config = settings.as_dict(model.config)
    if (
        model.config.encoder.positions == "relative"
    ):  # So that porting again gives the bytes that 0.1.0 wrote.
        del config["encoder"]["positions"]
    return {
        WEIGHTS_FILE: safetensors.torch.save(weights),
        TOKENIZER_FILE: model.tokenizer.serialised,
        CONFIG_FILE: to_json({"format_version": FORMAT_VERSION, **config}).encode(),
    }


def save_model(model: Model | Whisper, folder: Path, *, overwrite: bool = False) -> None:
    files = whisper_files(model) if isinstance(model, Whisper) else model_files(model)
    write_outputs({folder / name: data for name, data in files.items()}, overwrite=overwrite)


def read_config(folder: Path) -> ModelConfig:
    values = read_json(folder / CONFIG_FILE)
    version = values.pop("format_version", None)
    if version != FORMAT_VERSION:
        raise UserError(
            f"{folder} has format {version}, and this release reads {FORMAT_VERSION}. Upgrade newaconf."
        )
    return settings.build(ModelConfig, values, folder / CONFIG_FILE)


def read_weights(path: Path) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load_file(path)
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is damaged or cut short ({error}). Copy it again.") from None


def load_model(folder: Path, language: str | None = None) -> Model | Whisper:
    """`language` is the one that a Whisper is told to write, and has no effect on a Conformer."""
    if is_whisper(folder):
        return load_whisper(folder, language)
    config = read_config(folder)
    for name in (WEIGHTS_FILE, TOKENIZER_FILE):
        if not (folder / name).is_file():
            raise UserError(f"{folder} has no {name}. Copy the whole model folder.")
    tokenizer = Tokenizer.load(folder / TOKENIZER_FILE)
    return Model.from_weights(config, tokenizer, read_weights(folder / WEIGHTS_FILE), folder)
