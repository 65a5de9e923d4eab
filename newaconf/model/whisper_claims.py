"""What a Whisper's files claim, checked before transformers acts on it."""

import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from newaconf.audio.read import HIGHEST_RATE
from newaconf.files import read_json
from newaconf.model.config import MAX_FFT_SIZE, MAX_LAYERS, MAX_MELS
from newaconf.settings import require

TASK = "transcribe"

_SETTINGS_FILES = ("config.json", "preprocessor_config.json", "processor_config.json")
_INDEX_FILE = "model.safetensors.index.json"
# Each makes transformers read other files than those that are checked here, or fetch a model or a kernel.
_REDIRECTIONS = ("audio_tokenizer", "configuration_files", "quantization_config", "transformers_weights")
# transformers loops or allocates by these, with no weights to bear them out.
_HIGHEST = {
    **dict.fromkeys(("encoder_layers", "decoder_layers", "num_hidden_layers"), MAX_LAYERS),
    "num_labels": 10_000,
    "feature_size": MAX_MELS,
    "n_fft": MAX_FFT_SIZE,
    "sampling_rate": HIGHEST_RATE,
    "chunk_length": 120,
}


def check_settings(folder: Path) -> None:
    for path in (folder / name for name in _SETTINGS_FILES):
        if path.is_file():
            _check_section(read_json(path), path)
    other = folder / "audio_tokenizer_config.json"
    require(not other.exists(), f"{other} names another model, and is no part of a Whisper. Remove it.")
    if (index := folder / _INDEX_FILE).is_file():
        shards = read_json(index).get("weight_map")
        beside = [path.name for path in folder.glob("*.safetensors")]
        require(
            isinstance(shards, dict) and all(name in beside for name in shards.values()),
            f"{index} must name only .safetensors files that lie beside it. Copy the whole folder.",
        )


def check_size(config: Any, folder: Path) -> None:
    """transformers would fill whatever the weights lack with random numbers, however many it takes."""
    width = config.d_model
    rows = [config.vocab_size, config.max_source_positions, config.max_target_positions, config.num_mel_bins]
    for stack in ("encoder", "decoder"):
        layers, inner = (getattr(config, f"{stack}_{name}") for name in ("layers", "ffn_dim"))
        rows += [width, layers * (4 * width + 2 * abs(inner))]
    stored_bytes = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    require(
        abs(width) * sum(map(abs, rows)) <= stored_bytes,
        f"{folder} is damaged or cut short: config.json describes more than its weights hold. Copy it again.",
    )


def check_tokens(generation: Any, size: int, path: Path) -> None:
    """Each token that decoding uses must be one of the model's `size`."""

    def check(key: str, tokens: object, end: int) -> None:
        require(
            isinstance(tokens, list) and all(type(token) is int and 0 <= token < end for token in tokens),
            f"{path}: '{key}' must hold token ids from 0 to {size - 1}. Copy the file again.",
        )

    check("decoder_start_token_id", [generation.decoder_start_token_id], size)
    for key in ("lang_to_id", "task_to_id"):
        ids = getattr(generation, key)
        check(key, list(ids.values()) if isinstance(ids, dict) else None, size)
    for key in ("suppress_tokens", "begin_suppress_tokens"):  # A smaller model may keep a larger one's lists.
        check(key, getattr(generation, key) or [], 2**31)
    require(TASK in generation.task_to_id, f"{path} has no task '{TASK}'. Copy the file again.")


def _check_section(section: Mapping[str, Any], path: Path) -> None:
    for key, value in section.items():
        require(key not in _REDIRECTIONS, f"{path}: '{key}' is not supported. Save the model without it.")
        if key in _HIGHEST:
            require(
                type(value) is int and 1 <= value <= _HIGHEST[key],
                f"{path}: '{key}' must be from 1 to {_HIGHEST[key]}, not {reprlib.repr(value)}.",
            )
        elif isinstance(value, dict):
            _check_section(value, path)
