"""Short runs from scratch, each of which changes one thing, scored on slr43's dev clips.

CORPUS is the `source` folder that divide_slr43.py writes. Finished runs in OUT are not repeated.
"""

import argparse
import logging
from collections import Counter
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from newaconf.data.manifest import read_sentences
from newaconf.text.aksharas import aksharas
from newaconf.text.normalise import normalise
from newaconf.text.tokenizer import UNKNOWN, WORD_START, Tokenizer, train_tokenizer
from newaconf.train import audio_store, feeder, loop
from newaconf.train.config import load_config
from newaconf.train.run import train

BASE = (
    "epochs=14 batch_seconds=40 encoder.layers=4 encoder.feed_forward_factor=2 encoder.positions=rotary "
    "encoder.subsampling_channels=16 augmentation.speed_change=0.1 "
    "optimiser.decay=linear optimiser.learning_rate=6e-3 optimiser.weight_decay=0.1"
)
VARIANTS = {
    "base": "",
    "lower-rate": "optimiser.learning_rate=3e-3 optimiser.weight_decay=0.01",
    "higher-rate": "optimiser.learning_rate=1.2e-2",
    "consistency": "consistency_weight=0.2 epochs=7 batch_seconds=20 spec_augment.time_masks=8",
    "bpe-128": "",
    "bpe-dropout": "",
    "aksharas": "",
    "characters": "",
    "no-speeds": "augmentation.speed_change=0",
    "no-intermediate": "intermediate_ctc_weight=0",
    "adamw": "optimiser.name=adamw optimiser.learning_rate=3e-3",
    "relative": "encoder.positions=relative",
    "like-nemo": "encoder.kernel_size=31 encoder.scale_input=true "
    "spec_augment={frequency_width:27,time_masks:2,time_width:70,time_share:1}",
}


def make_tokenizer(name: str, texts: list[str]) -> Tokenizer:
    if name not in ("aksharas", "characters"):
        return train_tokenizer(texts, 128 if name.startswith("bpe") else 80)
    pieces = [UNKNOWN, WORD_START, *sorted(set("".join(texts)) - {" "})]
    if name == "characters":
        return Tokenizer.from_pieces(pieces)
    counts = Counter(each for text in texts for each in aksharas(text) if len(each) > 1)
    return Tokenizer.from_pieces([*pieces, *(each for each, _ in counts.most_common(128 - len(pieces)))])


def resampling_pieces(self: feeder.Feeder, planned: list, epoch: int, steps=feeder.Feeder.steps):
    tokenizer, examples = self._learner.model.tokenizer, self._corpus.train
    for index, example in enumerate(examples):
        text = tokenizer.decode(example.targets.tolist())
        pieces = np.array(tokenizer._processor.encode(text, enable_sampling=True, alpha=0.1), np.int32)
        if not self._learner.why_unfit(int(example.seconds * 16_000), pieces):
            examples[index] = replace(example, targets=pieces)
    return steps(self, planned, epoch)


def averaging(self: loop.Loop, states: list = [], end_epoch=loop.Loop._end_epoch):  # noqa: B006
    metrics = end_epoch(self)
    states[:] = [*states[-3:], {name: each.clone() for name, each in self.model.state_dict().items()}]
    if metrics["epoch"] == self.schedule.epochs:
        self.model.load_state_dict(
            {name: torch.stack([s[name] for s in states]).mean(0) for name in states[0]}
        )
        print(f"  with the last four epochs averaged: {self._score_dev()['ctc'].cer:.2f}")
    return metrics


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("names", nargs="*", default=VARIANTS)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    audio_store.read_audio = cache(audio_store.read_audio)
    loop.Loop._end_epoch = averaging

    manifests = options.corpus / "train.jsonl", options.corpus / "dev.jsonl"
    texts = [normalise(text) for text in read_sentences(manifests[0])]
    for name in options.names:
        tokenizer = options.out / name / "tokenizer.model"
        tokenizer.parent.mkdir(parents=True, exist_ok=True)
        tokenizer.write_bytes(make_tokenizer(name, texts).serialised)
        changes = [each.replace(":", ": ") for each in f"{BASE} {VARIANTS.get(name, name)}".split()]
        config = load_config("default", changes, fine_tuning=False)
        with mock.patch.object(
            feeder.Feeder, "steps", resampling_pieces if name == "bpe-dropout" else feeder.Feeder.steps
        ):
            run = train(*manifests, tokenizer.parent, config, tokenizer=tokenizer, device="cpu")
        print(f"| {name} | {run.dev_cer:.2f} | {run.minutes:.1f} |", flush=True)


if __name__ == "__main__":
    main()
