"""Sharing a draft's words among the speakers of its corrected file, so that only changes to words count.

Each tier of the reference is compared, as one text, with the draft's words for it. Boundaries then cost
nothing, even where speech overlaps. A word may have been moved to another tier, so each is given to the
speaker with whom the fewest edits are left. Where speakers only take turns, the whole is one text.
"""

from collections import Counter
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

import jiwer
from rapidfuzz.distance import Levenshtein

from newaconf.formats import Segment
from newaconf.scoring.word_alignment import align_tokens
from newaconf.text import raw

# The edits that a word of the draft saves, compared with deleting it and typing one of the reference.
_SAVINGS = {"equal": 2, "substitute": 1, "insert": 0}


class SpeakerTexts(NamedTuple):
    """Texts that pair up in order. `moved_words` were right in the draft, but on another speaker's tier."""

    references: list[str]
    hypotheses: list[str]
    moved_words: int


class _Word(NamedTuple):
    text: str
    speaker: str
    segment: int


class _Sharing(NamedTuple):
    """A speaker of the reference for each word of the draft, and how well the words then match."""

    speakers: list[str]
    savings: list[int]
    matched: set[int]  # The indices of the reference's words that the draft has right.
    character_edits: int


def speaker_texts(draft: Sequence[Segment], reference: Sequence[Segment]) -> SpeakerTexts:
    """Return one pair of texts, or one for each speaker of the `reference`. Their names need not agree."""
    drafted, correct = _in_order(draft), _in_order(reference)
    whole = SpeakerTexts([_joined(correct)], [_joined(drafted)], 0)
    correct_texts = _texts_by_speaker(correct)
    if len(correct_texts) < 2:
        return whole

    partners = {
        speaker: _most_alike(speaker, text, correct_texts)
        for speaker, text in _texts_by_speaker(drafted).items()
    }
    by_tier = best = _measure([partners[word.speaker] for word in drafted], drafted, correct)
    # Pairing by time finds what was moved. Where speech overlaps, it may work only on the words left over.
    for only_left_over in (False, True):
        if len(best.matched) == len(drafted):
            break
        by_time = _measure(_speakers_by_time(best, drafted, correct, only_left_over), drafted, correct)
        mixed = _measure(_better_for_each_segment(best, by_time, drafted), drafted, correct)
        # Characters decide, since any two wrong words make a pair, however unlike they are.
        best = min(best, mixed, by_time, key=attrgetter("character_edits"))

    moved = sum(
        before != after and saving == _SAVINGS["equal"]
        for before, after, saving in zip(by_tier.speakers, best.speakers, best.savings, strict=True)
    )
    if _character_edits(_joined(correct), _joined(drafted)) <= best.character_edits:
        return whole._replace(moved_words=moved)
    shared = [word._replace(speaker=speaker) for word, speaker in zip(drafted, best.speakers, strict=True)]
    hypotheses = _texts_by_speaker(shared)
    return SpeakerTexts(
        [*correct_texts.values()], [hypotheses.get(each, "") for each in correct_texts], moved
    )


def _in_order(segments: Sequence[Segment]) -> list[_Word]:
    return [
        _Word(text, segment.speaker or "", number)
        for number, segment in enumerate(sorted(segments, key=attrgetter("start")))
        for text in raw(segment.text).split()
    ]


def _joined(words: Sequence[_Word]) -> str:
    return " ".join(word.text for word in words)


def _character_edits(reference: str, hypothesis: str) -> int:
    return Levenshtein.distance(reference, hypothesis, score_hint=len(reference) // 10)


def _texts_by_speaker(words: Sequence[_Word]) -> dict[str, str]:
    speakers = dict.fromkeys(word.speaker for word in words)
    return {speaker: _joined([word for word in words if word.speaker == speaker]) for speaker in speakers}


def _most_alike(speaker: str, text: str, others: dict[str, str]) -> str:
    """Return the speaker among `others` whose words are most like those of `text`."""
    own = Counter(text.split())

    def likeness(other: str) -> tuple[float, bool, bool]:
        theirs = Counter(others[other].split())
        return (own & theirs).total() / (own | theirs).total(), others[other] == text, other == speaker

    return max(others, key=likeness)


def _measure(speakers: list[str], drafted: Sequence[_Word], correct: Sequence[_Word]) -> _Sharing:
    """Align each speaker's words with those of the draft that `speakers` gives to them."""
    savings, matched, character_edits = [0] * len(drafted), set(), 0
    for speaker in {word.speaker for word in correct}:
        own = [index for index, each in enumerate(speakers) if each == speaker]
        theirs = [index for index, word in enumerate(correct) if word.speaker == speaker]
        texts = _joined([correct[index] for index in theirs]), _joined([drafted[index] for index in own])
        character_edits += _character_edits(*texts)
        for chunk in jiwer.process_words(*texts).alignments[0]:
            for index in own[chunk.hyp_start_idx : chunk.hyp_end_idx]:
                savings[index] = _SAVINGS[chunk.type]
            if chunk.type == "equal":
                matched.update(theirs[chunk.ref_start_idx : chunk.ref_end_idx])
    return _Sharing(speakers, savings, matched, character_edits)


def _speakers_by_time(
    sharing: _Sharing, drafted: Sequence[_Word], correct: Sequence[_Word], only_left_over: bool
) -> list[str]:
    """Align the two files' words in order of time, and give each of the draft's its partner's speaker."""
    own = [n for n, saving in enumerate(sharing.savings) if not only_left_over or saving < _SAVINGS["equal"]]
    theirs = [word for n, word in enumerate(correct) if not only_left_over or n not in sharing.matched]
    speakers, indices, partners = list(sharing.speakers), iter(own), iter(theirs)
    for pair in align_tokens([word.text for word in theirs], [drafted[index].text for index in own]):
        partner = next(partners) if pair.reference else None
        if pair.hypothesis:
            index = next(indices)
            if partner:
                speakers[index] = partner.speaker
            elif index and drafted[index - 1].segment == drafted[index].segment:
                speakers[index] = speakers[index - 1]  # It may be the second half of that word.
    return speakers


def _better_for_each_segment(first: _Sharing, second: _Sharing, drafted: Sequence[_Word]) -> list[str]:
    gains: Counter[int] = Counter()
    for word, before, after in zip(drafted, first.savings, second.savings, strict=True):
        gains[word.segment] += after - before
    return [(second if gains[word.segment] > 0 else first).speakers[n] for n, word in enumerate(drafted)]
