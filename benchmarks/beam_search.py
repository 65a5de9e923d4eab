"""The CTC beam search against pyctcdecode and ctc-beam-decoder: one thread each, the same log-probabilities.

The peers need an environment of their own:
    python -m venv peers && peers/bin/pip install numpy kenlm pygtrie ctc-beam-decoder
    peers/bin/pip install --no-deps pyctcdecode
    python benchmarks/beam_search.py --peers peers/bin/python [--device cuda]
"""

import argparse
import json
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from slr43 import Split, estimate_lm, load_model, load_split, tuned

from newaconf.decode import BeamSearch, beam_search
from newaconf.inference import Recognizer
from newaconf.lm.arpa_writer import write_arpa
from newaconf.model import ConformerConfig, ConformerModel, describe_device
from newaconf.scoring import score
from newaconf.utils.tables import markdown_table

REPEATS = 3


def fastest(work: Callable[[], Any]) -> tuple[float, Any]:
    """The shortest of a few runs, so that compiling and warming up do not count. Results are on the host."""
    seconds = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        result = work()
        seconds.append(time.perf_counter() - start)
    return min(seconds), result


def run_peers(python: str, folder: Path, search: BeamSearch, test: Split) -> dict[str, Any]:
    np.savez(folder / "log_probs.npz", *(clip.cpu().numpy() for clip in test.log_probs))
    (folder / "pieces.json").write_text(json.dumps(search.model.tokenizer.pieces))
    subprocess.run([python, Path(__file__).with_name("beam_search_peers.py"), folder], check=True)
    return json.loads((folder / "peers.json").read_text())


def compare_with_encoder(search: BeamSearch, test: Split) -> str:
    full_size = Recognizer(ConformerModel(ConformerConfig(), search.model.tokenizer), search.model.device)
    encoder, _ = fastest(
        lambda: full_size.map_encoded(
            test.audio, lambda encoded: encoded.lengths.tolist(), full_size.sample_rate
        )
    )
    narrow, _ = fastest(lambda: test.decode(search.with_settings(replace(search.settings, beam=16))))
    return f"At beam 16 the search takes {narrow / encoder:.1%} of the full-size encoder's {encoder:.2f} s."


def compare_searches(search: BeamSearch, test: Split, counts: Sequence[int]) -> str:
    """Where the batched search overtakes the compiled one, beside the choice that `repays_a_gpu` makes."""
    rows = []
    for count in counts:
        clips = [search.prepare_clip(clip) for clip in test.log_probs[:count]]
        row = [str(len(clips))]
        for batched in (False, True):
            with patch.object(beam_search, "repays_a_gpu", return_value=batched):
                row.append(f"{1000 * fastest(partial(search.transcripts, clips))[0]:.0f}")
        lengths = [len(clip) for clip in test.log_probs[:count]]
        chosen = beam_search.repays_a_gpu(search.model.device, lengths, search.settings.beam)
        rows.append([*row, "batched" if chosen else "compiled"])
    return markdown_table(["Clips", "Compiled, one thread (ms)", "Batched (ms)", "Chosen"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--peers", help="the Python of the peers' environment")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    torch.set_num_threads(1)

    asr = load_model(options.device)
    dev, test = load_split(asr, "dev"), load_split(asr, "test")
    with tempfile.TemporaryDirectory() as folder:
        write_arpa(estimate_lm(), Path(folder, "lm.arpa"))
        untuned = asr.beam_search(Path(folder, "lm.arpa"))
        best = tuned(untuned, dev)
        results = run_peers(options.peers, Path(folder), untuned, test) if options.peers else {}
    for search in (untuned, best):
        results[f"newaconf: {search.settings}"] = fastest(lambda search=search: test.decode(search))

    audio_seconds = sum(map(len, test.audio)) / asr.sample_rate
    print(
        f"{describe_device(asr.model.device)}. Greedy WER {test.greedy.wer:.2f}, CER {test.greedy.cer:.2f}.\n"
    )
    baseline, rows = next(iter(results.values()))[0], []
    for name, (seconds, texts) in results.items():
        scores = score(test.texts, texts)
        speeds = f"{audio_seconds / seconds:.0f}", f"{baseline / seconds:.1f}"
        rows.append([name, f"{scores.wer:.2f}", f"{scores.cer:.2f}", *speeds])
    print(markdown_table(["Decoder", "WER", "CER", "RTFx", "Speed against the first"], rows, left_columns=1))
    if asr.model.device.type != "cpu":
        print(f"\n{compare_with_encoder(best, test)}")
        print(f"\n{compare_searches(untuned, test, (1, 4, 16, 64))}")


if __name__ == "__main__":
    main()
