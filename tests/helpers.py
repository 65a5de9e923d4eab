"""Small models, audio and manifests for tests."""

import json
import re
import resource
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

from newaconf.card import CARD_FILES
from newaconf.model import ConformerConfig, ConformerModel, EncoderConfig, FrontendConfig
from newaconf.text import Tokenizer

ROOT = Path(__file__).resolve().parent.parent
RATE = 16_000
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
GPUS = [pytest.param("pretend", marks=pytest.mark.pretend_gpu), pytest.param("cuda", marks=pytest.mark.gpu)]
TINY_ENCODER = {"layers": 2, "width": 32, "heads": 2, "kernel_size": 7, "subsampling_channels": 4}
TONES = {"क": 300, "ख": 700, "ग": 1400, "म": 2600}


def tiny_model(pieces=("<unk>", "▁", *TONES), edges="zeros", seed=0, transducer=None, **encoder):
    """Random weights, with no bias or statistic left at a value that would hide a fault."""
    torch.manual_seed(seed)
    config = ConformerConfig(
        FrontendConfig(edges=edges), EncoderConfig(**TINY_ENCODER | encoder), transducer=transducer
    )
    model = ConformerModel(config, Tokenizer.from_pieces(pieces))
    for name, tensor in model.state_dict().items():
        if name.endswith(("_bias", "norm.bias", "running_mean", "running_var")):
            tensor.add_(0.3 * torch.rand_like(tensor))
    return model.eval()


def noise(samples, seed=0):
    return np.random.default_rng(seed).normal(0, 0.1, samples).astype(np.float32)


@cache
def _unbroken_speech():
    samples, _ = soundfile.read(ROOT / "recipes/newari/demo/nepali/dev.opus", dtype="float32")
    frames = samples[: len(samples) // 320 * 320].reshape(-1, 320)
    return frames[frames.std(1) > 0.01].ravel()


def bursts(samples, seed=0):
    """The demo's synthetic speech less its pauses, so that the VAD passes all of it."""
    speech = _unbroken_speech().take(7919 * seed + np.arange(samples), mode="wrap")
    return speech + noise(samples, seed) / 30


def tone_corpus(folder, count, seed=0, name="train"):
    """A manifest of a language in which each letter is a tone. A tiny model learns it in seconds."""
    random = np.random.default_rng(seed)
    folder.mkdir(parents=True, exist_ok=True)
    time = np.arange(RATE // 6) / RATE
    rows = []
    for number in range(count):
        letters = random.permutation(list(TONES))[: random.integers(2, 5)]
        tones = [0.3 * np.sin(2 * np.pi * TONES[letter] * time) for letter in letters]
        audio = np.concatenate([0 * time, *tones, 0 * time])
        soundfile.write(folder / f"{name}{number}.wav", audio + 0.05 * noise(len(audio), number), RATE)
        rows.append({"audio_filepath": f"{name}{number}.wav", "text": "".join(letters)})
    return write_jsonl(folder / f"{name}.jsonl", rows)


def read_jsonl(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def write_jsonl(path, rows):
    path.write_bytes("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode())
    return path


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.DOTALL | re.MULTILINE)


def snapshot(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def network_files(folder):
    """A model folder's files, less its card and its language model."""
    return {path: content for path, content in snapshot(folder).items() if path.name not in CARD_FILES}


@contextmanager
def file_size_limit(size):
    """As on a full disk, a write fails if it would make a file larger than this."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
