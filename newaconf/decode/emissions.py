"""What a CTC search reads: the likeliest symbols of each frame."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from newaconf.decode.lexicon import Lexicon


class Emissions(NamedTuple):
    """Each is [frames + 1, choices], best first. On the added last frame the only choice is the end."""

    symbols: Tensor
    log_probs: Tensor


def likeliest(log_probs: Tensor, lexicon: Lexicon, choices: int) -> Emissions:
    """From one clip's [frames, pieces + 1]. <unk> spells nothing, so it is never a choice."""
    table = torch.nn.functional.pad(log_probs.float(), (0, 1, 0, 1), value=-math.inf)
    table[-1, lexicon.end] = 0
    if lexicon.unknown is not None:
        table[:, lexicon.unknown] = -math.inf
    best = table.topk(min(choices, log_probs.shape[1]))
    return Emissions(best.indices, best.values)
