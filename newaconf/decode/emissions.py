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


def penalise_blank(clip: Emissions, blank: int, penalty: float) -> Emissions:
    """The same symbols, with their probabilities once `penalty` is taken from the blank's logit."""
    is_blank = clip.symbols == blank
    of_blank = clip.log_probs.masked_fill(~is_blank, -math.inf).amax(1, keepdim=True).clamp(max=0)
    total = torch.logaddexp(of_blank - penalty, (-of_blank.expm1()).log())
    log_probs, order = (clip.log_probs - penalty * is_blank - total).sort(descending=True, stable=True)
    return Emissions(clip.symbols.gather(1, order), log_probs)
