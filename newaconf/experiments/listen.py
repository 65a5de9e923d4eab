"""Running a CTC head over a recording of any length, a window at a time."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from newaconf.audio.levels import SAMPLE_RATE, above_noise, frame_levels
from newaconf.audio.pauses import cut_at_pauses
from newaconf.audio.read import AudioError, Clip, Samples, stream_audio
from newaconf.decode.alignment.clips import Hearing
from newaconf.decode.alignment.costs import Alphabet, Costs
from newaconf.decode.alignment.edges import Pauses
from newaconf.model.conformer import Encoded
from newaconf.model.network import Model
from newaconf.model.whisper import Whisper
from newaconf.progress import progress_bar
from newaconf.recognizer import Recognizer
from newaconf.errors import UserError

# Features are normalised over a window, and models learn from short clips with little silence. So windows
# are cut at pauses, and kept about as short as those clips.
_WINDOW_SECONDS = 8.0
_WINDOWS_AT_ONCE = 32


def listen(recognizer: Recognizer, recording: Clip) -> Hearing:
    """A recording that cannot be read, or that holds no speech, raises `AudioError`."""
    model = _require_ctc(recognizer.model)
    alphabet, rate = Alphabet(model.tokenizer), recognizer.sample_rate
    frame_seconds = model.config.frontend.hop * model.config.encoder.subsampling_factor / rate

    def to_costs(encoded: Encoded) -> list[Costs]:
        clips = zip(model.ctc_log_probs(encoded.frames).cpu().numpy(), encoded.lengths.tolist(), strict=True)
        return [alphabet.costs(log_probs[:length]) for log_probs, length in clips]

    with progress_bar("Finding pauses", None):
        windows = cut_at_pauses(recording, _WINDOW_SECONDS)
        if not windows:
            raise AudioError(f"{recording}: no speech was found")
        pauses = Pauses(above_noise(frame_levels(stream_audio(recording, SAMPLE_RATE))))

    costs, audio = [], _read_windows(recording, windows, rate)
    with progress_bar("Listening", len(windows)) as advance:
        while batch := list(islice(audio, _WINDOWS_AT_ONCE)):
            costs += recognizer.map_encoded(batch, to_costs, rate)
            advance(len(batch))
    times = []
    for window, result in zip(windows, costs, strict=True):
        if isinstance(result, AudioError):
            raise AudioError(f"{window}: {result}")
        times.append(window.offset - recording.offset + frame_seconds * np.arange(len(result)))
    return Hearing(alphabet, np.concatenate(costs), np.concatenate(times), pauses)


def _require_ctc(model: Model | Whisper) -> Model:
    if isinstance(model, Whisper):
        raise UserError("Aligning needs a CTC head, and a Whisper has none. Use a CTC or hybrid Conformer.")
    if not model.config.ctc:
        raise UserError(
            "Aligning needs a CTC head, and this model has only an RNN-T head. "
            "Use another model, or train one with `newaconf train --head hybrid`."
        )
    return model


def _read_windows(recording: Clip, windows: Sequence[Clip], rate: int) -> Iterator[Samples]:
    """The samples of `windows`, which are in order and do not overlap, from one pass over the file."""
    blocks = stream_audio(recording, rate)
    block, position = np.zeros(0, np.float32), 0
    for window in windows:
        start = round((window.offset - recording.offset) * rate)
        stop = start + round((window.duration or 0) * rate)
        parts = [block[max(start - position, 0) : stop - position]]
        while position + len(block) < stop and (following := next(blocks, None)) is not None:
            block, position = following, position + len(block)
            if position + len(block) > start:  # Even an empty view would hold on to its block.
                parts.append(block[max(start - position, 0) : stop - position])
        yield np.concatenate(parts)
