"""A Whisper on disk: the folder that transformers writes. Only opening or saving one imports transformers."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from newaconf.errors import UserError, first_line
from newaconf.files import read_json
from newaconf.model.weights import refuse_faults
from newaconf.model.whisper import Whisper
from newaconf.model.whisper_claims import check_settings, check_size, check_tokens
from newaconf.settings import require

_CONFIG_FILE, _GENERATION_FILE = "config.json", "generation_config.json"
# What to fetch from the Hub, where the same weights also lie in pickles and for other frameworks.
WHISPER_FILES = ("*.json", "merges.txt", "model.safetensors", "model-*.safetensors")
# One of each is needed. For some, transformers would put a default in its place and say nothing.
_NEEDED = (
    ("model.safetensors", "model.safetensors.index.json"),
    (_GENERATION_FILE,),
    ("preprocessor_config.json", "processor_config.json"),
    ("tokenizer.json", "merges.txt"),
)


def is_whisper(folder: Path) -> bool:
    path = folder / _CONFIG_FILE
    return path.is_file() and read_json(path).get("model_type") == "whisper"


def load_whisper(folder: Path, language: str | None = None) -> Whisper:
    """The model in float32, ready for inference."""
    _check_files(folder)
    check_settings(folder)
    from transformers import WhisperConfig, WhisperForConditionalGeneration, WhisperProcessor

    try:
        with _quiet():
            check_size(WhisperConfig.from_pretrained(folder), folder)
            processor = WhisperProcessor.from_pretrained(folder, trust_remote_code=False)
            network, report = WhisperForConditionalGeneration.from_pretrained(
                folder,
                dtype=torch.float32,
                use_safetensors=True,
                attn_implementation="sdpa",  # Or else config.json could name a kernel to download and run.
                ignore_mismatched_sizes=True,  # They are named below.
                output_loading_info=True,
            )
    except Exception as error:  # transformers, tokenizers and safetensors each have errors of their own.
        raise UserError(f"{folder} is damaged or cut short ({first_line(error)}). Copy it again.") from None
    _check_parts(network, processor, report, folder)
    return Whisper(network, processor, language).eval()


def whisper_files(model: Whisper) -> dict[str, bytes]:
    """The content of the model's folder. The configuration is last: it marks the folder as whole."""
    with tempfile.TemporaryDirectory() as scratch, _quiet():
        # The extractor also gets a file of its own, which is where other tools look for it.
        try:
            for part in (model.network, model.processor, model.processor.feature_extractor):
                part.save_pretrained(scratch)
        except Exception as error:  # safetensors and tokenizers report a full disk with errors of their own.
            raise UserError(
                f"Cannot write in {scratch} ({first_line(error)}). Make room, or set TMPDIR elsewhere."
            ) from None
        paths = sorted(Path(scratch).iterdir(), key=lambda path: (path.name == _CONFIG_FILE, path))
        return {path.name: path.read_bytes() for path in paths}


def _check_files(folder: Path) -> None:
    for names in _NEEDED:
        require(
            any((folder / name).is_file() for name in names),
            f"{folder} has no {names[0]}. Copy the whole folder, or save the model and its processor "
            "there with transformers' save_pretrained.",
        )
    generation = read_json(folder / _GENERATION_FILE)
    require(
        generation.get("is_multilingual") is not False,
        f"{folder} is an English-only Whisper. Use a multilingual one, such as openai/whisper-small.",
    )


def _check_parts(network: Any, processor: Any, report: dict[str, Any], folder: Path) -> None:
    """Refuse what transformers lets through: it fills a gap in the weights with random numbers."""
    refuse_faults(
        network.state_dict(),
        folder,
        missing=sorted(report["missing_keys"]),
        unexpected=sorted(report["unexpected_keys"]),
        misshapen=sorted(name for name, *_ in report["mismatched_keys"]),
    )

    config, generation, extractor = network.config, network.generation_config, processor.feature_extractor
    cure = "Copy it from the Whisper that this one was trained from."
    for key in ("lang_to_id", "task_to_id", "no_timestamps_token_id", "decoder_start_token_id"):
        require(bool(getattr(generation, key, None)), f"{folder / _GENERATION_FILE} has no '{key}'. {cure}")
    check_tokens(generation, config.vocab_size, folder / _GENERATION_FILE)
    require(
        processor.tokenizer.convert_tokens_to_ids("<|notimestamps|>") == generation.no_timestamps_token_id,
        f"The tokenizer in {folder} is not this model's. {cure}",
    )
    require(
        (extractor.feature_size, extractor.nb_max_frames)
        == (config.num_mel_bins, 2 * config.max_source_positions),
        f"The feature extractor in {folder} is not this model's. {cure}",
    )


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide transformers' own reports and progress bars, and leave its settings as they were."""
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.CRITICAL)
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
