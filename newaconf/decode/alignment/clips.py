"""From a recording as a model heard it, and its transcript, to scored clips."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby, pairwise

import numpy as np

from newaconf.decode.alignment.costs import UNSPELLED, Alphabet, Costs
from newaconf.decode.alignment.cutting import choose_cuts
from newaconf.decode.alignment.edges import Pause, Pauses, Seconds
from newaconf.decode.alignment.locate import locate
from newaconf.decode.alignment.score import match_score
from newaconf.text.passage import WrittenWord, quote

# Fewer letters than this, heard where the text has none or has a number, are taken for noise.
_SPEECH_LETTERS = 2
# So few words, passed over at a cut, may well be spoken in the clip on either side.
_FEW_WORDS = 2


@dataclass(frozen=True)
class Hearing:
    """The `costs` of a recording's frames, and the time of each. Long silences have no frames."""

    alphabet: Alphabet
    costs: Costs
    times: Seconds
    pauses: Pauses


@dataclass(frozen=True)
class AlignedClip:
    """Words of the transcript with their audio, or either of them alone.

    `span` is its start and end in seconds. `fault` is why it is unfit, whatever its `score`.
    """

    text: str
    line: int | None
    span: tuple[float, float] | None
    score: float = 0.0
    fault: str | None = None


def align_words(hearing: Hearing, words: Sequence[WrittenWord], max_seconds: float) -> list[AlignedClip]:
    """Clips in order, which hold every word once and do not overlap."""
    return list(_Clipper(hearing, words, max_seconds).clips())


class _Clipper:
    """Gap `n` lies before the `n`th word that was found, so a clip runs from one gap to a later one."""

    def __init__(self, hearing: Hearing, words: Sequence[WrittenWord], max_seconds: float) -> None:
        self._hearing, self._words, self._max_seconds = hearing, words, max_seconds
        self._columns = list(map(cache(hearing.alphabet.columns), (word.text for word in words)))
        ends = [word.ends_sentence for word in words]
        self._sentence_starts = np.flatnonzero([True, *ends])
        times, pauses = hearing.times, hearing.pauses
        self._found = found = locate(hearing.costs, times, pauses, self._columns, ends, hearing.alphabet)
        self._gaps = pauses.gaps(times[found.first], times[found.last], np.array(ends)[found.words])

    def clips(self) -> Iterator[AlignedClip]:
        done = 0
        for before, after, words in self._runs():
            yield from self._leftovers(before, range(done, words.start))
            yield self._clip(before, after, words)
            done = words.stop
        yield from self._leftovers(len(self._gaps) - 1, range(done, len(self._words)))

    def _runs(self) -> Iterator[tuple[int, int, range]]:
        """The gaps on either side of each clip, and its words."""
        found = self._found.words
        for start, stop in pairwise(self._sentence_starts.tolist()):
            first, last = np.searchsorted(found, (start, stop)).tolist()
            if first == last:
                continue
            cuts = [first + cut for cut in choose_cuts(self._gaps[first : last + 1], self._max_seconds)]
            if len(cuts) == 2:  # A sentence that fits stands or falls whole.
                yield first, last, range(start, stop)
            else:
                yield from ((a, b, range(found[a], found[b - 1] + 1)) for a, b in pairwise(cuts))

    def _clip(self, before: int, after: int, words: range) -> AlignedClip:
        opening, closing = self._gaps[before].closing, self._gaps[after].opening
        fault = None
        if len(words) > after - before or self._few_words_lost_beside(before, after):
            fault = "words_not_found"
        elif not self._unspelled_are_plausible(before, after):
            fault = "unchecked"
        frames = slice(self._frame_at(opening, before), self._frame_at(closing, after))
        return self._scored(words, (opening.clip_start, closing.clip_end), frames, fault)

    def _leftovers(self, index: int, words: range) -> Iterator[AlignedClip]:
        """The `words` that were passed over at a gap, and any speech in it."""
        gap = self._gaps[index]
        span = gap.opening.clip_start, gap.closing.clip_end
        frames = slice(self._frame_at(gap.opening, index), self._frame_at(gap.closing, index))
        has_speech = span[0] < span[1] and self._holds_speech(frames)
        sentences = [
            list(group) for _, group in groupby(words, lambda word: self._sentence_starts.searchsorted(word, "right"))
        ]
        if has_speech and len(sentences) == 1 and span[1] - span[0] <= self._max_seconds:
            # One sentence in the place of other speech: a wrong line, or one that the model finds hard.
            unspelled = any(self._columns[word] == [UNSPELLED] for word in words)
            yield self._scored(words, span, frames, "unchecked" if unspelled else None)
            return
        for sentence in sentences:
            quoted = [self._words[word] for word in sentence]
            yield AlignedClip(quote(quoted), quoted[0].line, None, fault="words_not_found")
        if has_speech:
            yield AlignedClip("", None, span, fault="untranscribed")

    def _scored(self, words: range, span: tuple[float, float], frames: slice, fault: str | None) -> AlignedClip:
        quoted, columns = self._words[words.start : words.stop], self._columns[words.start : words.stop]
        if span[1] - span[0] > self._max_seconds:
            return AlignedClip(quote(quoted), quoted[0].line, span, fault="too_long")
        score = match_score(self._hearing.costs[frames], columns, self._hearing.alphabet)
        return AlignedClip(quote(quoted), quoted[0].line, span, score, fault)

    def _frame_at(self, pause: Pause, gap: int) -> int:
        """The frame at which a pause divides the model's output, leaving each word its own pieces."""
        found, times = self._found, self._hearing.times
        earliest = found.last[gap - 1] + 1 if gap else 0
        latest = found.first[gap] if gap < len(found.words) else len(times)
        return int(min(max(times.searchsorted(pause.centre), earliest), latest))

    def _few_words_lost_beside(self, before: int, after: int) -> bool:
        """Only the words of the clip's own sentence count."""
        found, sentences = self._found.words, self._sentence_starts
        sentence = sentences.searchsorted(found[before], "right")
        earliest = max(sentences[sentence - 1], found[before - 1] + 1 if before else 0)
        latest = min(sentences[sentence], found[after] if after < len(found) else len(self._words))
        return any(0 < lost <= _FEW_WORDS for lost in (found[before] - earliest, latest - found[after - 1] - 1))

    def _unspelled_are_plausible(self, before: int, after: int) -> bool:
        """A word with no pieces matches any speech. So it must take some, and no more than one phrase."""
        found, times = self._found, self._hearing.times
        unspelled = [index for index in range(before, after) if self._columns[found.words[index]] == [UNSPELLED]]
        for index in unspelled:
            # At the edge of a clip, what it took may be someone else's, so no pause may set it apart.
            start = found.last[index - 1] if before < index == after - 1 else found.first[index]
            stop = found.first[index + 1] if before == index < after - 1 else found.last[index]
            pauses = self._hearing.pauses.between(times[start], times[stop])
            if any(pause.is_clear for pause in pauses):
                return False
            if not self._holds_speech(slice(found.first[index], found.last[index] + 1)):
                return False
        return len(unspelled) < after - before

    def _holds_speech(self, frames: slice) -> bool:
        return len(self._hearing.alphabet.heard(self._hearing.costs[frames])[0]) >= _SPEECH_LETTERS
