"""Greedy decoding with either head."""

from newaconf.decode.ctc_greedy import ctc_greedy
from newaconf.decode.rnnt_greedy import rnnt_greedy
from newaconf.decode.transcript import Transcript, dandas, spell
from newaconf.model.config import Head
from newaconf.model.conformer import Encoded
from newaconf.model.network import Model


def decode_greedily(model: Model, head: Head, encoded: Encoded) -> list[Transcript]:
    if head == "rnnt" and model.transducer:
        clips = rnnt_greedy(model.transducer, encoded.frames, encoded.lengths)
    else:
        clips = ctc_greedy(model.ctc_log_probs(encoded.frames), encoded.lengths)
    return [spell(model, *each) for each in zip(clips, dandas(model, encoded), strict=True)]
