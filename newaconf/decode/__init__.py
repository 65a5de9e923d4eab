"""Tensors in, hypotheses out: greedy decoding, the beam searches, and their fusion with a language model.

`ctc_beam_compiled` and `viterbi` are outside this face, because they load numba.
"""

from newaconf.decode.base import (
    LONGEST_TAIL_SECONDS,
    RESULT_FIELDS,
    UNTUNED,
    WITHOUT_LM,
    Decoder,
    Hypothesis,
    SearchSettings,
    Transcript,
    final_dandas,
)
from newaconf.decode.beam_search import BeamSearch, CtcBeamSearch, RnntBeamSearch, SearchInput
from newaconf.decode.ctc_beam import plain_search
from newaconf.decode.ctc_beam_batched import batched_search
from newaconf.decode.ctc_frames import SearchFrames, TopSymbols
from newaconf.decode.fusion import Fusion
from newaconf.decode.greedy import GreedyDecoder, ctc_greedy, decode_greedily, rnnt_greedy
from newaconf.decode.word_list import WordList, bare_words, entry_bonuses
