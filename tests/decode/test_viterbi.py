from itertools import groupby, product

import numpy as np
import pytest
import torch
from torchaudio.functional import forced_align

from newaconf.decode.viterbi import Trellis

BLANK, FIRST_PIECE = 0, 3


@pytest.mark.parametrize("seed", range(20))
def test_the_plain_path_costs_what_torchaudios_does(seed):
    random = np.random.default_rng(seed)
    words = [(FIRST_PIECE + random.integers(3, size=random.integers(1, 4))).tolist() for _ in range(4)]
    pieces = [piece for word in words for piece in word]
    costs = random.integers(256, size=(random.integers(24, 60), FIRST_PIECE + 3)).astype(np.uint8)
    _, scores = forced_align(-torch.tensor(costs[None]).float(), torch.tensor([pieces]), blank=BLANK)

    trellis = Trellis.for_ctc(words, BLANK)
    columns = trellis.columns[trellis.cheapest_path(costs)]
    assert [column for column, _ in groupby(columns) if column != BLANK] == pieces
    assert costs[np.arange(len(costs)), columns].sum() == -scores.sum()


@pytest.mark.parametrize("words", [[[3, 3]], [[3], [3]], [[3], [4]], [[3, 4], [4]], [[3], [4], [3]]])
@pytest.mark.parametrize("frames", range(1, 6))
def test_the_plain_path_is_the_best_of_all_or_none_if_frames_are_too_few(words, frames):
    costs = np.random.default_rng(frames).integers(256, size=(frames, 5)).astype(np.uint8)
    pieces, each_frame = [piece for word in words for piece in word], np.arange(frames)
    totals = [
        costs[each_frame, labels].sum()
        for labels in product((BLANK, 3, 4), repeat=frames)
        if [label for label, _ in groupby(labels) if label != BLANK] == pieces
    ]
    trellis = Trellis.for_ctc(words, BLANK)
    path = trellis.cheapest_path(costs)
    found = None if path is None else costs[each_frame, trellis.columns[path]].sum()
    assert found == min(totals, default=None)
