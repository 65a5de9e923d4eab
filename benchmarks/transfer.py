"""Ways to adapt a model to new speakers and a new tokenizer, scored on other clips of those speakers.

CORPUS is the `adaptation` folder that divide_slr43.py writes. Finished runs in OUT are not repeated.
"""

import argparse
import logging
from pathlib import Path

import torch
from newaconf.train.transfer import transfer

import newaconf
from newaconf.data.manifest import read_manifest, read_sentences
from newaconf.model.folder import load_model, save_model
from newaconf.scoring.rates import score
from newaconf.text.normalise import normalise
from newaconf.text.tokenizer import train_tokenizer
from newaconf.train.config import load_config
from newaconf.train.run import train

PLAIN = "epochs=12 batch_seconds=30"
VARIANTS = {
    "rows moved": "",
    "rows random": "",
    "head warm-up": "optimiser.head_warmup=0.15",
    "layer-wise rates": "optimiser.layer_decay=0.8",
    "muon": "optimiser.name=muon",
    "speeds": "augmentation.speed_change=0.1",
    # The authors warm up for 3,000 of 7,150 steps, and these epochs make 36.
    "paper": "epochs=12 optimiser.warmup_steps=15",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("source", "corpus", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("names", nargs="*", default=VARIANTS, help="variants, or key=value settings to try")
    options = parser.parse_args()
    logging.disable(logging.WARNING)

    manifests = options.corpus / "train.jsonl", options.corpus / "dev.jsonl"
    tokenizer = train_tokenizer(map(normalise, read_sentences(manifests[0])))
    source = load_model(options.source)
    moved = transfer(source, source.config, tokenizer)
    save_model(moved, options.out / "moved")
    torch.manual_seed(0)
    moved.ctc_head.reset_parameters()
    save_model(moved, options.out / "random")

    dev = read_manifest(manifests[1])
    heard = newaconf.load(options.source).transcribe([each.clip for each in dev])
    print(f"| untouched | {score([each.text for each in dev], [each.text for each in heard]).cer:.2f} |")
    for name in options.names:
        changes = VARIANTS.get(name, name).split()
        if name == "paper":  # It keeps the source's tokenizer.
            init, config = options.source, load_config("paper", changes, fine_tuning=True)
        else:
            init = options.out / ("random" if name == "rows random" else "moved")
            config = load_config("default", [*PLAIN.split(), *changes], fine_tuning=True)
        print(
            f"| {name} | {train(*manifests, options.out / name, config, init=init).dev_cer:.2f} |", flush=True
        )


if __name__ == "__main__":
    main()
