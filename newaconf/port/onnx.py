"""A model's encoder and CTC head as ONNX, laid out as sherpa-onnx and onnx-asr expect NeMo's to be."""

import importlib.util
import logging
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from newaconf.files import check_writable, to_json, write_outputs
from newaconf.model.base import AcousticModel
from newaconf.model.config import FrontendConfig
from newaconf.model.network import Model
from newaconf.model.padding import padding_mask
from newaconf.model.storage import CONFIG_FILE, WEIGHTS_FILE
from newaconf.settings import require

logger = logging.getLogger(__name__)

_GRAPH_FILE = "model.onnx"
_TOKEN_FILES = ("tokens.txt", "vocab.txt")  # sherpa-onnx's name, and onnx-asr's.
_MEL_COUNTS = (80, 128)
_MAX_PARAMETERS = 500_000_000  # One ONNX file holds 2 GB.
_OPSET = 18
_IMPOSSIBLE = -100.0


class _Graph(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, audio_signal: Tensor, length: Tensor) -> Tensor:
        """Features [batch, mels, frames] with lengths [batch], to [batch, fewer frames, pieces + 1]."""
        # sherpa-onnx never reads a last frame that is only partly filled, and a word may be emitted there.
        factor = self.model.config.encoder.subsampling_factor
        encoded = self.model.encoder(audio_signal.mT, length // factor * factor)
        log_probs = self.model.log_probs(encoded.frames)
        blank = torch.where(torch.arange(self.model.blank + 1) == self.model.blank, 0.0, _IMPOSSIBLE)
        past_the_end = padding_mask(encoded.lengths, log_probs.shape[1])[..., None]
        return torch.where(past_the_end, blank.to(log_probs), log_probs)


def export_onnx(model: AcousticModel, folder: Path, *, overwrite: bool = False) -> None:
    model = model.as_a(Model, "Exporting")
    _check(model, folder, overwrite)
    if model.danda_head:
        logger.warning("The danda head is left out, so transcripts will not end in a danda.")
    tokens = "".join(f"{piece} {index}\n" for index, piece in enumerate((*model.tokenizer.pieces, "<blk>")))
    config = {
        "model_type": "nemo-conformer-ctc",
        "features_size": model.config.frontend.mels,
        "subsampling_factor": model.config.encoder.subsampling_factor,
    }
    files = {name: tokens.encode() for name in _TOKEN_FILES}
    files |= {CONFIG_FILE: to_json(config).encode(), _GRAPH_FILE: _serialise(model)}
    write_outputs({folder / name: data for name, data in files.items()}, overwrite=overwrite)


def _check(model: Model, folder: Path, overwrite: bool) -> None:
    require(model.config.ctc, "Only a CTC head is exported. Train one with `newaconf train --head hybrid`.")
    frontend = model.config.frontend
    require(
        frontend.mels in _MEL_COUNTS and frontend == FrontendConfig(mels=frontend.mels, edges=frontend.edges),
        "sherpa-onnx and onnx-asr compute NeMo's usual features themselves, and this model needs others.",
    )
    require(model.parameter_count() <= _MAX_PARAMETERS, "This model is too large for one ONNX file.")
    require(
        not (folder / WEIGHTS_FILE).exists(),
        f"{folder} holds a model, whose {CONFIG_FILE} would be lost. Export to {folder / 'onnx'}, say.",
    )
    check_writable(folder / _GRAPH_FILE, overwrite=overwrite)
    require(
        importlib.util.find_spec("onnxscript") is not None,
        "Exporting needs another package. Run: pip install onnxscript",
    )


def _serialise(model: Model) -> bytes:
    example = (
        torch.zeros(2, model.config.frontend.mels, 99, device=model.device),
        torch.tensor([99, 50], device=model.device),
    )
    free = torch.export.Dim.DYNAMIC
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # It warns of packages that it does not need.
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            _Graph(model).eval(),
            example,
            output_names=["logprobs"],
            dynamic_shapes=({0: free, 2: free}, {0: free}),
            opset_version=_OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph:  # Each has a stack trace, with this computer's paths.
        node.metadata_props.clear()
    program.model.metadata_props.update(
        model_type="EncDecCTCModelBPE",
        vocab_size=str(len(model.tokenizer)),
        subsampling_factor=str(model.config.encoder.subsampling_factor),
        normalize_type="per_feature",
        feat_dim=str(model.config.frontend.mels),
    )
    return program.model_proto.SerializeToString()
