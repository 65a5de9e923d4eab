"""Who speaks when on one microphone.

Clustering the embeddings gives several guesses. Each is refined in rounds: a model of each voice is fitted to
the recording itself, and Viterbi gives each frame to a voice. The guess that then fits best is kept. The
embeddings say who is speaking, and the cepstra say exactly when that changes, with or without a pause.
"""

from dataclasses import dataclass

import numpy as np

from newaconf.audio import Clip, Samples
from newaconf.audio.segmentation import speech_frames
from newaconf.audio.vad import VoiceActivity
from newaconf.diarisation.clustering import SpectralClustering, unit
from newaconf.diarisation.features import WINDOW_FRAMES, VoiceFeatures, voice_features
from newaconf.diarisation.turns import Floats, Indices, best_path, to_turns
from newaconf.formats import Turn
from newaconf.utils.progress import track

MAX_SPEAKERS = 20
_MAX_CLUSTERED = 1500  # Windows, taken evenly from the whole recording.
_TIMBRE_WEIGHT = 0.3  # Of a window's mean cepstrum beside its embedding, in half of the guesses.
_EXTRA_CLUSTERS = (0, 2, 5)
_ROUNDS = 3
# Scores are log likelihoods of one frame. A cosine between embeddings is weighted to count as one.
_COSINE_WEIGHT, _MAX_FRAME_EVIDENCE = 20.0, 5.0
_CHANGE_COST, _CHANGE_COST_IN_PAUSE = 18.0, 5.0
_CHANGE_WEIGHT_IN_FIT = 3.0  # A guess that splits one voice changes speaker often.
_DISTANCE_WEIGHT = 6.0
_FOLDS, _FOLD_FRAMES = 4, 62
_PRIOR_FRAMES = 100  # A voice's Gaussian starts from this many frames of the whole recording's.
# One more speaker is believed if the cosine distance of the nearest two, plus the gain in fit, is enough.
# Two samples of one voice differ by chance, and the more so the fewer frames the smaller one has.
_GAIN_WEIGHT, _DISTINCT, _CHANCE, _CHANCE_FRAMES = 0.15, 0.17, 0.12, 32
_MIN_SPEAKER_FRAMES = 47


def turns_from_voices(source: Clip | Samples, activity: VoiceActivity, count: int | None) -> list[Turn]:
    """The turns of `count` speakers, or of as many as seem to differ. The first to speak is "speaker 1"."""
    speech = speech_frames(activity)
    if count == 1 or not speech.any():
        return to_turns(speech[None])
    voices = _Voices(voice_features(source, speech))
    path = (voices.best_guess(count) if count else voices.most_that_differ()).path
    speaks = np.zeros((path.max() + 1, len(speech)), bool)
    speaks[path, speech] = True
    return to_turns(speaks[np.argsort(speaks.argmax(1))])


@dataclass(frozen=True)
class _Guess:
    """The speaker of each frame of speech, how well that fits, and the distance of the nearest two."""

    path: Indices
    fit: float
    distance: float

    def fewest_frames(self, count: int) -> int:
        """The frames of whichever of `count` speakers has least to say."""
        return int(np.bincount(self.path, minlength=count).min())

    def merit(self, count: int) -> float:
        """By fit alone, two manners of a storyteller's speech would beat a listener who says little."""
        frames = self.fewest_frames(count)
        return self.fit + _DISTANCE_WEIGHT * self.distance * frames / (frames + _PRIOR_FRAMES)


class _Voices:
    """The speech of one recording, and the ways to divide it among speakers."""

    def __init__(self, features: VoiceFeatures) -> None:
        self._windows, self._embeddings = features.windows, features.embeddings.astype(np.float32)
        self._cepstra = features.cepstra - features.cepstra.mean(0, np.float32)
        self._cepstra /= self._cepstra.std(0).clip(min=1e-3)
        is_after_pause = np.diff(features.frames, prepend=0) > 1
        self._change_costs = np.where(is_after_pause, _CHANGE_COST_IN_PAUSE, _CHANGE_COST)
        self._clustered = slice(None, None, -(-len(self._windows) // _MAX_CLUSTERED))
        points = self._embeddings[self._clustered]
        timbres = unit(np.stack([self._cepstra[a:b, 1:].mean(0) for a, b in self._windows[self._clustered]]))
        with_timbre = unit(np.hstack([points, _TIMBRE_WEIGHT * timbres]))
        self._graphs = SpectralClustering(points), SpectralClustering(with_timbre)

    def best_guess(self, count: int) -> _Guess:
        starts = [labels for graph in self._graphs for labels in graph.guesses(count, _EXTRA_CLUSTERS)]
        guesses = map(self._refine, track(starts, f"Trying {count} speakers"))
        return max(guesses, key=lambda guess: guess.merit(count))

    def most_that_differ(self) -> _Guess:
        """Try one more speaker at a time, until twice in a row that only splits a voice."""
        best = previous = self._refine(np.zeros(len(self._windows[self._clustered]), np.int64))
        best_count = 1
        for count in range(2, MAX_SPEAKERS + 1):
            guess = self.best_guess(count)
            evidence = guess.distance + _GAIN_WEIGHT * (guess.fit - previous.fit)
            frames = guess.fewest_frames(count)
            if frames >= _MIN_SPEAKER_FRAMES and evidence > max(_DISTINCT, _CHANCE + _CHANCE_FRAMES / frames):
                best, best_count = guess, count
            if count == best_count + 2:
                break
            previous = guess
        return best

    def _refine(self, labels: Indices) -> _Guess:
        """Start from `labels` for the windows that were clustered. A voice that wins no frame is dropped."""
        centres = unit(np.eye(labels.max() + 1)[labels].T @ self._embeddings[self._clustered])
        scores = self._likeness(centres)
        for _ in range(_ROUNDS):
            path = np.unique(best_path(scores, self._change_costs), return_inverse=True)[1]
            centres = self._centres(path)
            likeness, likelihoods = self._likeness(centres), self._likelihoods(path)
            evidence = (likelihoods - likelihoods.max(1, keepdims=True)).clip(min=-_MAX_FRAME_EVIDENCE)
            scores = likeness + evidence
        changes = _CHANGE_WEIGHT_IN_FIT * self._change_costs[1:][np.diff(path) != 0].sum()
        fit = ((likeness + likelihoods)[np.arange(len(path)), path].sum() - changes) / len(path)
        distances = (1 - centres @ centres.T)[np.triu_indices(len(centres), 1)]
        return _Guess(path, fit, distances.min(initial=1))

    def _centres(self, path: Indices) -> Floats:
        """Each voice's embedding, [speakers, width], mostly from long windows that are its own."""
        running = np.eye(path.max() + 1, dtype=np.int32)[np.append(0, path)].cumsum(0, np.int32)
        counts = running[self._windows[:, 1]] - running[self._windows[:, 0]]
        weights = counts**3 / counts.sum(1, keepdims=True) ** 2
        return unit(weights.T.astype(np.float32) @ self._embeddings)

    def _likeness(self, centres: Floats) -> Floats:
        """The score of each voice in the windows around each frame: [speech, speakers]."""
        totals = np.zeros((len(self._cepstra), len(centres)), np.float32)
        weights = np.zeros((len(totals), 1), np.float32)
        tapers = [np.hanning(length + 2)[1:-1, None] for length in range(WINDOW_FRAMES + 1)]
        for (start, stop), cosines in zip(self._windows.tolist(), self._embeddings @ centres.T, strict=True):
            totals[start:stop] += tapers[stop - start] * cosines
            weights[start:stop] += tapers[stop - start]
        return _COSINE_WEIGHT * totals / weights

    def _likelihoods(self, path: Indices) -> Floats:
        """The log likelihood of each cepstrum under a Gaussian for each voice: [speech, speakers].

        A frame's Gaussians are fitted without its own stretch, or a mistake would confirm itself.
        """
        cepstra, folds = self._cepstra, np.arange(len(path)) // _FOLD_FRAMES % _FOLDS
        prior = _PRIOR_FRAMES * (cepstra.T @ cepstra / len(path) + 1e-3 * np.eye(cepstra.shape[1]))
        likelihoods = np.zeros((len(path), path.max() + 1), np.float32)
        for fold, speaker in np.ndindex(_FOLDS, path.max() + 1):
            own = cepstra[(folds != fold) & (path == speaker)]
            mean = own.sum(0) / (len(own) + _PRIOR_FRAMES // 4)
            own -= mean
            root = np.linalg.cholesky((own.T @ own + prior) / (len(own) + _PRIOR_FRAMES))
            whitened = (cepstra[folds == fold] - mean) @ np.linalg.inv(root).T.astype(np.float32)
            likelihoods[folds == fold, speaker] = (
                -np.square(whitened).sum(1) / 2 - np.log(root.diagonal()).sum()
            )
        return likelihoods
