"""Giving a trained model another tokenizer, or other heads."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from newaconf.model.config import ModelConfig
from newaconf.model.network import Model
from newaconf.text.tokenizer import WORD_START, Tokenizer

# The tensors that have a row for each piece, and the blank last.
_BY_PIECE = ("ctc_head.", "transducer.output.", "transducer.embedding.")


def transfer(model: Model, config: ModelConfig, tokenizer: Tokenizer) -> Model:
    """`model` with the heads of `config` and the pieces of `tokenizer`.

    Rows move by piece, never by index. A head that `model` lacks starts from random weights.
    """
    mixture = _mixture(model.tokenizer.pieces, tokenizer.pieces)
    old, new = model.state_dict(), Model(config, tokenizer)
    for name, tensor in new.state_dict().items():
        if name in old and name.startswith(_BY_PIECE):
            tensor.copy_(torch.stack([old[name][rows].mean(0) for rows in mixture]))
        elif name in old:
            tensor.copy_(old[name])
    return new


def _mixture(old: Sequence[str], new: Sequence[str]) -> list[Tensor]:
    """For each new piece, and then the blank, the old rows whose mean it starts from.

    A piece with no known part starts from the mean of all pieces, whose score can never be the highest.
    """
    ids = {piece: index for index, piece in enumerate(old)}
    every_piece = torch.arange(len(old))
    parts = (_parts(piece, ids) for piece in new)
    return [*(torch.tensor(rows) if rows else every_piece for rows in parts), torch.tensor([len(old)])]


def _parts(piece: str, ids: Mapping[str, int]) -> list[int]:
    """The fewest old pieces that spell `piece`, passing over the characters that none covers."""
    # For each prefix: how many characters were passed over, how many parts were used, and which.
    best: list[tuple[int, int, list[int]]] = [(0, 0, [])]
    for end in range(1, len(piece) + 1):
        passed, count, parts = best[-1]
        options = [(passed + 1, count, parts)]
        for start, (passed, count, parts) in enumerate(best):
            if piece[start:end] in ids:
                options.append((passed, count + 1, [*parts, ids[piece[start:end]]]))
        best.append(min(options))
    passed, _, parts = best[-1]
    # A bare word boundary says nothing of the letters after it, and its row would tie with theirs.
    return [] if passed and parts == [ids.get(WORD_START)] else parts
