"""What the RNN-T search did in each step, and the way back from there to texts with times."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from newaconf.decode.base import SearchResult, Token

STEPS_IN_A_RUN = 8  # The host asks which clips are finished only between runs.
# A slot's move in a step is this, or else a piece: the slot that it extends * `symbols` + the piece.
BLANK_MOVE = -1


class Trail:
    """The moves of every slot, [steps, clips, beam]. `symbols` is the number of pieces, plus the blank.

    The number of steps is not known beforehand, so they are written in place for one run of them at a time.
    """

    def __init__(self, clips: int, beam: int, symbols: int, device: torch.device) -> None:
        self._symbols = symbols
        self._step = torch.zeros(1, dtype=torch.long, device=device)
        self._moves = torch.full((STEPS_IN_A_RUN, clips, beam), BLANK_MOVE, device=device)
        self._probabilities = torch.zeros(self._moves.shape, device=device)
        self._peaks = torch.zeros(STEPS_IN_A_RUN, clips, 1, device=device)
        self._runs: list[tuple[Tensor, Tensor, Tensor]] = []
        self._final_scores = torch.zeros(clips, beam, device=device)
        self._final_hashes = torch.zeros(clips, beam, dtype=torch.long, device=device)

    def add_step(self, clips: Tensor, moves: Tensor, probabilities: Tensor, peaks: Tensor) -> None:
        """Note the moves of these clips, their pieces' probabilities, and what was taken from the scores."""
        place = self._step, clips
        self._moves[place], self._probabilities[place], self._peaks[place] = moves, probabilities, peaks
        self._step += 1

    def end_run(self) -> None:
        self._runs.append((self._moves.clone(), self._probabilities.clone(), self._peaks.clone()))
        self._moves.fill_(BLANK_MOVE)
        self._peaks.zero_()
        self._step.zero_()

    def end_clips(self, clips: Tensor, scores: Tensor, hashes: Tensor) -> None:
        """Note the last scores of these clips, and the hashes of their texts: both [clips, beam]."""
        self._final_scores[clips], self._final_hashes[clips] = scores, hashes

    def best(self, count: int) -> list[list[SearchResult]]:
        """Trace the `count` best texts of each clip back to the first step."""
        columns = zip(*self._runs, strict=True)
        moves, probabilities, peaks = (torch.cat(column).numpy(force=True) for column in columns)
        offsets = peaks.sum(0, np.float64)  # On the host: MPS has no float64.
        scores = self._final_scores.numpy(force=True) + offsets
        finalists = [
            (clip, slot, score)
            for clip, hashes in enumerate(self._final_hashes.tolist())
            for slot, score in _by_text(hashes, scores[clip])[:count]
        ]
        clips, slots, _ = map(np.array, zip(*finalists, strict=True))
        paths = np.empty((len(finalists), len(moves)), np.int64)  # The slot that each is in after each step.
        for step in reversed(range(len(moves))):
            paths[:, step], move = slots, moves[step, clips, slots]
            slots = np.where(move == BLANK_MOVE, slots, move // self._symbols)

        results: list[list[SearchResult]] = [[] for _ in scores]
        for (clip, _, score), path in zip(finalists, paths, strict=True):
            steps = np.flatnonzero(moves[np.arange(len(path)), clip, path] != BLANK_MOVE)
            place = steps, clip, path[steps]
            pieces = (moves[place] % self._symbols).tolist()
            frames = (steps - np.arange(len(steps))).tolist()  # A piece's frame is the blanks before it.
            tokens = list(map(Token, pieces, frames, probabilities[place].clip(max=1).tolist()))
            results[clip].append(SearchResult(pieces, score, tokens))
        return results


def _by_text(hashes: Sequence[int], scores: NDArray) -> list[tuple[int, float]]:
    """Add up the slots of one beam that spell the same text. Each text's best slot and total, best first."""
    texts: dict[int, tuple[int, float]] = {}
    for slot in np.argsort(-scores, kind="stable")[: np.isfinite(scores).sum()].tolist():
        best, total = texts.get(hashes[slot], (slot, -math.inf))
        texts[hashes[slot]] = best, float(np.logaddexp(total, scores[slot]))
    return sorted(texts.values(), key=lambda text: -text[1])
