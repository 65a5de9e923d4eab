"""A Whisper on disk: the folder that transformers writes. Only opening or saving one imports transformers."""

import json
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from newaconf.errors import UserError, first_line
from newaconf.files import read_json, read_text
from newaconf.model.weights import refuse_faults
from newaconf.model.whisper_claims import check_settings, check_size, check_tokens
from newaconf.settings import require

_CONFIG_FILE, _GENERATION_FILE = "config.json", "generation_config.json"
# One of each is needed. For some, transformers would put a default in its place and say nothing.
_NEEDED = (
    ("model.safetensors", "model.safetensors.index.json"),
    (_GENERATION_FILE,),
    ("preprocessor_config.json", "processor_config.json"),
    ("tokenizer.json", "merges.txt"),
    ("tokenizer.json", "vocab.json"),
)
_PROCESSOR_FILES = {
    *(_CONFIG_FILE, "preprocessor_config.json", "processor_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt"),
    *("added_tokens.json", "special_tokens_map.json", "normalizer.json"),
}
# The generation settings that describe the model. Others choose a way to decode, which here is greedy,
# and transformers refuses to save those that greedy decoding would not use.
_KEPT_SETTINGS = re.compile(
    r".*(_token_id|_to_id|suppress_tokens)|language|forced_decoder_ids|is_multilingual"
    r"|alignment_heads|max_initial_timestamp_index"
)


def read_whisper(folder: Path) -> tuple[Any, Any]:
    """The network in float32, and its processor."""
    _check_files(folder)
    check_settings(folder)
    try:
        with _quiet():
            processor = _load_processor(folder)
            network, report = _load_network(folder)
    except (UserError, ImportError, MemoryError):
        raise
    except Exception as error:  # transformers, tokenizers and safetensors each have errors of their own.
        raise UserError(f"{folder} is damaged or cut short ({first_line(error)}). Copy it again.") from None
    _check_parts(network, processor, report, folder)
    return network, processor


def whisper_files(network: Any, processor: Any) -> dict[str, bytes]:
    """The content of the model's folder. The configuration is last: it marks the folder as whole."""
    with tempfile.TemporaryDirectory() as scratch, _quiet():
        # The extractor also gets a file of its own, which is where other tools look for it.
        try:
            for part in (network, processor, processor.feature_extractor):
                part.save_pretrained(scratch)
        except Exception as error:  # safetensors and tokenizers report a full disk with errors of their own.
            raise UserError(
                f"Cannot write in {scratch} ({first_line(error)}). Make room, or set TMPDIR elsewhere."
            ) from None
        paths = sorted(Path(scratch).iterdir(), key=lambda path: (path.name == _CONFIG_FILE, path))
        return {path.name: path.read_bytes() for path in paths}


def _load_processor(folder: Path) -> Any:
    """From copies of its files: transformers takes no BOM, and does not say which file is at fault."""
    from transformers import WhisperProcessor

    with tempfile.TemporaryDirectory() as scratch:
        for path in sorted(folder.iterdir()):
            if path.name in _PROCESSOR_FILES:
                text = json.dumps(read_json(path)) if path.suffix == ".json" else read_text(path)
                Path(scratch, path.name).write_bytes(text.encode())
        return WhisperProcessor.from_pretrained(scratch, trust_remote_code=False)


def _load_network(folder: Path) -> tuple[Any, dict[str, Any]]:
    """The network, and transformers' report of the tensors that did not fit it."""
    from transformers import GenerationConfig, WhisperConfig, WhisperForConditionalGeneration

    generation = read_json(folder / _GENERATION_FILE)
    config = WhisperConfig.from_dict(
        read_json(folder / _CONFIG_FILE) | {"return_dict": True, "output_attentions": False}
    )
    check_size(config, folder)
    return WhisperForConditionalGeneration.from_pretrained(
        folder,
        config=config,
        generation_config=GenerationConfig(
            **{key: value for key, value in generation.items() if _KEPT_SETTINGS.fullmatch(key)}
        ),
        dtype=torch.float32,
        use_safetensors=True,
        attn_implementation="sdpa",  # Or else config.json could name a kernel to download and run,
        use_kernels=False,  # and on a GPU transformers would fetch some unasked.
        ignore_mismatched_sizes=True,  # The report names them.
        output_loading_info=True,
    )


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

    verbosity = logging.get_verbosity()
    logging.set_verbosity(logging.CRITICAL)
    # Not disable_progress_bar(): that and its opposite also switch the Hub client's bars.
    hook = logging.set_tqdm_hook(lambda bar, given, named: bar(*given, **named | {"disable": True}))
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)
