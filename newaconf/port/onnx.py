"""`export`: a Conformer's heads as a folder of ONNX graphs, for sherpa-onnx and onnx-asr."""

import importlib.util
import logging
from functools import partial
from pathlib import Path

from newaconf.model import CONFIG_FILE, WEIGHTS_FILE, AcousticModel, ConformerModel, FrontendConfig
from newaconf.port.source import open_model
from newaconf.utils.errors import require
from newaconf.utils.files import Content, StrPath, check_writable, to_json, write_outputs

logger = logging.getLogger(__name__)

_GRAPHS = ("model", "model-samples", "encoder-model", "decoder", "joiner", "decoder_joint-model")
_SUFFIXES = {".onnx": False, ".int8.onnx": True}  # Whether the graph is in int8.
_GRAPH_FILES = [stem + suffix for stem in _GRAPHS for suffix in _SUFFIXES]
_TOKEN_FILES = ("vocab.txt", "tokens.txt")  # onnx-asr's name, and sherpa-onnx's.
_MEL_COUNTS = (80, 128)
_MAX_PARAMETERS = 500_000_000  # One ONNX file holds 2 GB.
_SHERPA_LOADERS = {"ctc": "from_omnilingual_asr_ctc and model-samples.onnx", "rnnt": "from_transducer"}


def export_onnx(
    model: AcousticModel | StrPath, out_dir: StrPath, *, language: str | None = None, overwrite: bool = False
) -> None:
    """Write every head of a model, or of what `open_model` finds, in `out_dir`, in fp32 and in int8.

    The folder also gets the tokens, and a `config.json` that names the default head.
    """
    if not isinstance(model, AcousticModel):
        model = open_model(model, language=language)
    model = model.as_a(ConformerModel, "Exporting")
    folder = Path(out_dir)
    _check_exportable(model, folder, overwrite)
    if model.danda_head:
        logger.warning("The danda head is left out, so transcripts will not end in a danda.")
    tokens = "".join(f"{piece} {index}\n" for index, piece in enumerate((*model.tokenizer.pieces, "<blk>")))
    config: dict[str, object] = {
        "model_type": f"nemo-conformer-{model.default_head}",
        "features_size": model.config.frontend.mels,
        "subsampling_factor": model.config.encoder.subsampling_factor,
    }
    if model.transducer:
        config["max_tokens_per_step"] = model.transducer.config.max_symbols
    logger.info("Tracing the model's graphs, which takes a while.")
    files = _graph_files(model) | {CONFIG_FILE: to_json(config).encode()}
    files |= dict.fromkeys(_TOKEN_FILES, tokens.encode())
    write_outputs(
        {folder / name: content for name, content in files.items()},
        overwrite=overwrite,
        # An earlier model's other head would spell with the wrong pieces.
        stale=[folder / name for name in _GRAPH_FILES if name not in files],
    )
    logger.info(
        "Wrote %s. For the model's default head, load it as '%s' in onnx-asr, or with %s in sherpa-onnx.",
        folder,
        config["model_type"],
        _SHERPA_LOADERS[model.default_head],
    )


def _graph_files(model: ConformerModel) -> dict[str, Content]:
    from newaconf.port.onnx_graphs import trace_graphs  # It needs the `onnx` extra.

    return {
        stem + suffix: partial(graph.write, int8=int8)
        for stem, graph in trace_graphs(model.eval()).items()
        for suffix, int8 in _SUFFIXES.items()
    }


def _check_exportable(model: ConformerModel, folder: Path, overwrite: bool) -> None:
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
    for name in (*_GRAPH_FILES, *_TOKEN_FILES, CONFIG_FILE):
        check_writable(folder / name, overwrite=overwrite)
    require(
        importlib.util.find_spec("onnxscript") is not None,
        'Exporting needs more packages. In newaconf\'s folder, run: pip install ".[onnx]"',
    )
