"""What the batched CTC search would ask of a GPU and of its host, counted on a CPU.

It also checks that the batched and the compiled search agree on every test clip of slr43.
`--english facebook/wav2vec2-base-960h` adds the share of frames that are skipped for a confident model.
"""

import argparse
import gc
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from slr43 import SHARED, estimate_lm, load_model, load_split
from torch import Tensor
from torch.overrides import TorchFunctionMode

import newaconf
from newaconf.data import read_manifest
from newaconf.decode import UNTUNED, BeamSearch, CtcBeamSearch, SearchFrames, Transcript, beam_search
from newaconf.decode.ctc_beam_batched import BLOCK, CtcBeams, lay_out
from newaconf.lm.query import TableModel
from newaconf.model import describe_device
from newaconf.utils.tables import markdown_table

sys.path.append(str(Path(__file__).resolve().parents[1]))
from tests import pretend_gpu


class TimeInTorch(TorchFunctionMode):
    """Adds up the CPU time of torch's calls and of whole steps, whose work a GPU would do."""

    seconds = 0.0

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        start = time.process_time()
        result = function(*arguments, **options or {})
        self.seconds += time.process_time() - start
        return result

    def as_one_call(self, step: Callable[[CtcBeams], None]) -> Callable[[CtcBeams], None]:
        return lambda beams: torch.overrides.handle_torch_function(step, (), beams)


def decode(search: BeamSearch, clips: Sequence[Tensor], *, batched: bool) -> list[Transcript]:
    with patch.object(beam_search, "repays_a_gpu", return_value=batched):
        return search.transcripts([search.prepare_clip(clip) for clip in clips])


def searched_lengths(search: BeamSearch, clips: Sequence[Tensor]) -> tuple[list[int], str]:
    """The frames that are searched in each clip, and the share that is skipped."""
    prepared = [search.prepare_clip(clip).frames for clip in clips]
    lengths = SearchFrames(prepared, search.lexicon, search.settings).lengths
    return lengths, f"{1 - (sum(lengths) - len(clips)) / sum(map(len, clips)):.1%}"


def count(search: BeamSearch, clips: Sequence[Tensor]) -> tuple[float, int, int]:
    """The operations of a frame, and the other operations and the waits of the job, on a pretend GPU."""
    search.model.to("pretend")
    search = search.with_settings(replace(search.settings, beam=2))  # The beam changes no count.
    prepared, step, by_step = [search.prepare_clip(clip) for clip in clips], CtcBeams.step, []

    def counted_step(beams: CtcBeams) -> None:
        with pretend_gpu.counting() as counts:
            step(beams)
        assert not counts.waits
        by_step.append(counts.operations.total())

    with patch.object(beam_search, "repays_a_gpu", return_value=True):
        search.transcripts(prepared[:1])  # This copies the language model to the device.
        with patch.object(CtcBeams, "step", counted_step), pretend_gpu.counting() as counts:
            search.transcripts(prepared)
    return max(by_step) / BLOCK, counts.operations.total() - sum(by_step), counts.waits.total()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--english", help="a CTC model of English")
    options = parser.parse_args()
    torch.set_num_threads(1)
    pretend_gpu.register()

    asr = load_model("cpu")
    test = load_split(asr, "test")
    clips, audio_seconds = test.log_probs, sum(map(len, test.audio)) / asr.sample_rate
    search = CtcBeamSearch(asr.model, TableModel(estimate_lm()), UNTUNED["ctc"])
    expected = decode(search, clips, batched=False)
    gc.collect()  # A full collection takes longer than what is timed.
    with TimeInTorch() as in_torch, patch.object(CtcBeams, "step", in_torch.as_one_call(CtcBeams.step)):
        start = time.process_time()
        found = decode(search, clips, batched=True)
        on_host = (time.process_time() - start - in_torch.seconds) / audio_seconds
    same = sum(
        (one.text, one.words) == (other.text, other.words) for one, other in zip(found, expected, strict=True)
    )
    lengths, skipped = searched_lengths(search, clips)
    layout = lay_out(lengths).rows
    in_a_frame, others, waits = count(search, clips)

    rows = [
        ["Operations for a frame", f"{in_a_frame:.1f}"],
        ["Frames, one after another, and lanes", f"{len(layout)} and {layout.shape[1]}"],
        ["Padding", f"{(layout < 0).mean():.0%}"],
        ["Other operations, for all the clips", others],
        ["Waits of the host, for all the clips", waits],
        ["Host time for a second of audio", f"{on_host * 1e6:.0f} µs, or RTFx {round(1 / on_host, -3):,.0f}"],
        ["Clips with the compiled search's words, times and confidences", f"{same} of {len(clips)}"],
        ["Frames that are skipped", skipped],
    ]
    if options.english:
        english = newaconf.load(options.english, device="cpu")
        utterances = read_manifest(SHARED / "data/librispeech/parakeet-expected.jsonl")[::10]
        clips = [english.log_probs(each.clip) for each in utterances]
        rows.append(
            ["Frames that are skipped in English", searched_lengths(english.beam_search(False), clips)[1]]
        )
    print(f"{describe_device(torch.device('cpu'))}\n\n{markdown_table(['', 'Count'], rows, left_columns=1)}")


if __name__ == "__main__":
    main()
