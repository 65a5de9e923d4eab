"""w2v-BERT in int8 against transformers in float32, on the same layers and threads.

    python benchmarks/encoding_speed.py [MODEL DEV_MANIFEST]

With a trained model, it also scores the manifest in int8 and in fp32.
"""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch
import transformers
from slr43 import SHARED

import newaconf
from newaconf.audio import Clip, Samples, read_audio
from newaconf.data import read_manifest
from newaconf.model import pad
from newaconf.port import locate, open_model
from newaconf.scoring import score

ENCODER, RATE, ROUNDS = "facebook/w2v-bert-2.0", 16_000, 3


def speed(encode: Callable[[Samples], object], clips: list[Samples]) -> float:
    start = time.perf_counter()
    for clip in clips:
        encode(clip)
    return sum(map(len, clips)) / RATE / (time.perf_counter() - start)


@torch.no_grad()
def compare_speed() -> None:
    model = open_model(ENCODER)
    layers, extractor = len(model.parts.layers), transformers.SeamlessM4TFeatureExtractor()
    transformers.logging.set_verbosity_error()
    peer = transformers.Wav2Vec2BertModel.from_pretrained(locate(ENCODER), num_hidden_layers=layers).eval()
    encoders = {
        "newaconf": lambda clip: model.encode_lower(*pad([torch.from_numpy(clip)], model.device), layers),
        "transformers": lambda clip: peer(**extractor(clip, sampling_rate=RATE, return_tensors="pt")),
    }
    audio = read_audio(Clip(SHARED / "data/limbu/kana.mp3", 30, 30), RATE)[: 30 * RATE]
    for encode in encoders.values():
        encode(audio[:RATE])
    speeds: dict[tuple[int, str], list[float]] = {}
    for _ in range(ROUNDS):  # In turns, so that a busy moment costs all alike.
        for seconds in (5, 30):
            clips = [audio[start : start + seconds * RATE] for start in range(0, len(audio), seconds * RATE)]
            for name, encode in encoders.items():
                speeds.setdefault((seconds, name), []).append(speed(encode, clips))
    print(f"Audio seconds per second, {layers} layers, {torch.get_num_threads()} threads:")
    for seconds in (5, 30):
        ours, theirs = (median(speeds[seconds, name]) for name in encoders)
        print(f"  {seconds} s clips: {ours:.1f} against transformers' {theirs:.1f}, or {ours / theirs:.1f}x")


def compare_errors(model: str, manifest: Path) -> None:
    dev = read_manifest(manifest)
    for precision in ("int8", "fp32"):
        asr = newaconf.load(model, device="cpu", precision=precision)
        transcripts = asr.transcribe([each.clip for each in dev], lm=False)
        scores = score([each.text for each in dev], [each.text for each in transcripts])
        print(f"{precision}: CER {scores.cer:.2f}")


if __name__ == "__main__":
    if sys.argv[1:]:
        compare_errors(sys.argv[1], Path(sys.argv[2]))
    else:
        compare_speed()
