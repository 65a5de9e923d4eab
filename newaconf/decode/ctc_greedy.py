"""Greedy CTC decoding."""

from torch import Tensor

from newaconf.model.padding import padding_mask


def ctc_greedy(log_probs: Tensor, lengths: Tensor) -> list[list[int]]:
    """The piece ids on each clip's best path. `log_probs` is [batch, frames, pieces + 1], blank last."""
    best = log_probs.argmax(-1).cpu()
    emitted = (best != log_probs.shape[-1] - 1) & ~padding_mask(lengths.cpu(), best.shape[1])
    emitted[:, 1:] &= best[:, 1:] != best[:, :-1]
    return [path[kept].tolist() for path, kept in zip(best, emitted, strict=True)]
