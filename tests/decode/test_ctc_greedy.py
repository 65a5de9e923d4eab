import math
from itertools import groupby

import pytest
import torch

from newaconf.decode.ctc_greedy import ctc_greedy


def test_it_merges_repeats_then_drops_blanks_within_each_length():
    torch.manual_seed(0)
    log_probs, lengths = torch.randn(200, 12, 3), torch.randint(0, 13, [200])
    for tokens, clip, length in zip(ctc_greedy(log_probs, lengths), log_probs, lengths, strict=True):
        runs = groupby(enumerate(clip[:length].argmax(-1).tolist()), key=lambda step: step[1])
        firsts = [next(run) for piece, run in runs if piece != 2]
        assert tokens == [
            (piece, frame, pytest.approx(math.exp(clip[frame, piece]))) for frame, piece in firsts
        ]
