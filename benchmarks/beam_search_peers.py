"""The half of beam_search.py that runs in the peers' environment."""

import json
import sys
import time
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import numpy as np

REPEATS = 3


def main(folder: Path) -> None:
    stored = np.load(folder / "log_probs.npz")
    clips = [stored[f"arr_{index}"] for index in range(len(stored))]
    labels = [*json.loads((folder / "pieces.json").read_text()), ""]
    results = {}
    for peer in map(import_module, ["pyctcdecode", *filter(find_spec, ["ctc_beam_decoder"])]):
        decoder = peer.build_ctcdecoder(labels, kenlm_model_path=str(folder / "lm.arpa"), alpha=0.4, beta=1.5)
        seconds = []
        for _ in range(REPEATS):
            start = time.perf_counter()
            texts = [decoder.decode(clip, beam_width=128) for clip in clips]
            seconds.append(time.perf_counter() - start)
        results[peer.__name__.replace("_", "-")] = min(seconds), texts
    (folder / "peers.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
