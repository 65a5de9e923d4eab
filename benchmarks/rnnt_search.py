"""The CPU time of an RNN-T with a language model, against greedy decoding's, on one thread.

The model is the small IndicConformer, and then the same with its head widened to the released model's size.
The added weights are zeros, so it does a full-size head's work and gives the same transcripts.
OUT keeps the language model for the next run.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from slr43 import SHARED
from untuned_fusion import System, language_model, nepali

import newaconf
from newaconf.data import read_manifest
from newaconf.decode import Decoder, GreedyDecoder, Transcript
from newaconf.inference.batches import inference_mode
from newaconf.model import Encoded, Transducer
from newaconf.scoring import score
from newaconf.utils.tables import markdown_table

RELEASED_WIDTH = 640  # Of the predictor and of the joint.


@torch.no_grad()
def widened(small: Transducer) -> Transducer:
    config = replace(small.config, predictor_width=RELEASED_WIDTH, joint_width=RELEASED_WIDTH)
    wide = Transducer(config, small.from_encoder.in_features, small.blank).eval()
    for (name, weights), target in zip(small.named_parameters(), wide.parameters(), strict=True):
        if name.startswith("lstm"):  # Each of the four gates is widened.
            weights, target = weights.unflatten(0, (4, -1)), target.unflatten(0, (4, -1))
        target.zero_()[tuple(map(slice, weights.shape))] = weights
    return wide


def timed(work: Callable[[], list[Transcript]]) -> tuple[float, list[Transcript]]:
    start = time.process_time()
    transcripts = work()
    return time.process_time() - start, transcripts


def decode(decoder: Decoder[Any], batches: list[Encoded]) -> list[Transcript]:
    return decoder.transcripts([clip for batch in batches for clip in decoder.prepare(batch)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--split", choices=("dev", "test"), default="test")
    parser.add_argument("--beams", type=int, nargs="+", default=[16])
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)

    source = SHARED / "checkpoints/indicconformer/small.nemo"
    system = System("indicconformer-rnnt", source, "rnnt", nepali(), "ne")
    asr = newaconf.load(source, language="ne", device="cpu")
    model, utterances = asr.model, read_manifest(system.corpus.splits[options.split])
    clips, references = [each.clip for each in utterances], [each.text for each in utterances]
    search = asr.beam_search(language_model(system, "large", options.out), head="rnnt")
    searches = {
        f"Beam {beam}": search.with_settings(replace(search.settings, beam=beam)) for beam in options.beams
    }

    batches: list[Encoded] = []  # As `transcribe` makes them.

    def keep(encoded: Encoded) -> list[None]:
        batches.append(encoded)
        return [None] * len(encoded.lengths)

    asr.map_encoded(clips, keep)

    rows = []
    for head in (model.transducer, widened(model.transducer)):
        model.transducer, greedy = head, []
        for name, search in {"Greedy": None, **searches}.items():
            whole, transcripts = timed(partial(asr.transcribe, clips, head="rnnt", search=search))
            with inference_mode(model):
                alone, _ = timed(partial(decode, search or GreedyDecoder(model, "rnnt"), batches))
            greedy = greedy or [alone, whole]
            cells = [
                f"{own:.1f} s, {own / base:.1f}x" for own, base in zip((alone, whole), greedy, strict=True)
            ]
            scores = score(references, [each.text for each in transcripts])
            rows.append([str(head.config.joint_width), name, f"{scores.cer:.2f} / {scores.wer:.2f}", *cells])
    header = ["Head's width", "Decoding", "CER / WER", "Decoding alone", "All of `transcribe`"]
    print(markdown_table(header, rows, left_columns=2))


if __name__ == "__main__":
    main()
