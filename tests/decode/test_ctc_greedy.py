from itertools import groupby

import torch

from newaconf.decode.ctc_greedy import ctc_greedy


def test_it_merges_repeats_then_drops_blanks_within_each_length():
    torch.manual_seed(0)
    log_probs, lengths = torch.randn(200, 12, 3), torch.randint(0, 13, [200])
    paths = (clip[:length].argmax(-1).tolist() for clip, length in zip(log_probs, lengths, strict=True))
    assert ctc_greedy(log_probs, lengths) == [
        [piece for piece, _ in groupby(path) if piece != 2] for path in paths
    ]
