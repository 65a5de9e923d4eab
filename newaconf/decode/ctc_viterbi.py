"""When each piece of a search's result was said. The search sums over alignments, and so keeps none."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from newaconf.decode.compiling import compiled
from newaconf.decode.emissions import Emissions
from newaconf.decode.tokens import Token


def likeliest_tokens(emissions: Emissions, pieces: Sequence[int], blank: int) -> list[Token]:
    """`pieces` on their likeliest path. Each has the frame on which it begins, and its probability there."""
    states = np.full(2 * len(pieces) + 1, blank)
    states[1::2] = pieces
    symbols, log_probs = (each[:-1].numpy(force=True) for each in emissions)
    frames, scores = _first_frames(symbols, log_probs, states, blank)
    return list(map(Token, pieces, frames[1::2].tolist(), np.exp(scores[1::2]).tolist()))


@compiled
def _first_frames(symbols: Any, log_probs: Any, states: Any, blank: int) -> Any:
    """For each state, the frame on which the best path enters it, and its log-probability there."""
    count = len(states)
    totals, row = np.full(count, -np.inf), np.empty(blank + 2)
    totals[0] = 0.0
    moves = np.zeros((len(symbols), count), np.int8)
    for frame in range(len(symbols)):
        row[:] = -np.inf
        for choice in range(symbols.shape[1]):
            row[symbols[frame, choice]] = log_probs[frame, choice]
        for state in range(count - 1, -1, -1):
            move = 1 if state >= 1 and totals[state - 1] > totals[state] else 0
            if state >= 2 and states[state] != states[state - 2] and totals[state - 2] > totals[state - move]:
                move = 2
            totals[state], moves[frame, state] = totals[state - move] + row[states[state]], move

    frames, scores = np.zeros(count, np.int64), np.zeros(count)
    state = count - 2 if count > 1 and totals[-2] > totals[-1] else count - 1
    for frame in range(len(symbols) - 1, -1, -1):
        for choice in range(symbols.shape[1]):
            if symbols[frame, choice] == states[state]:
                frames[state], scores[state] = frame, log_probs[frame, choice]
        state -= moves[frame, state]
    return frames, scores
