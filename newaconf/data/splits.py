"""Setting dev and test aside so that training does not hear them."""

import hashlib
import logging
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from newaconf.data.manifest import Utterance
from newaconf.errors import UserError
from newaconf.text.normalise import normalise, punctuation_insensitive

logger = logging.getLogger(__name__)

_TRAIN_PARTS = 8  # To one part for each held-out split.


def hold_out(utterances: Sequence[Utterance], splits: Sequence[str]) -> list[str]:
    """The split of each utterance: "train", or one of `splits`, which get an eighth of train's seconds each.

    The result depends neither on the order of the utterances nor on the folder that holds their audio.
    """
    groups = _groups(utterances, splits)
    seconds = [sum(utterances[index].duration or 0.0 for index in group) for group in groups]
    target = sum(seconds) / (_TRAIN_PARTS + len(splits))

    assigned = ["train"] * len(utterances)
    free = dict(enumerate(seconds))
    for position, split in enumerate(splits):
        # A group is left for train, and one for each split still to come.
        for number in _fill(free, target, limit=len(free) - (len(splits) - position)):
            del free[number]
            for index in groups[number]:
                assigned[index] = split
    return assigned


def repeated_share(train_texts: Iterable[str], test_texts: Iterable[str]) -> float:
    """The share, from 0 to 1, of test sentences that also occur in train once both are normalised."""
    heard = {normalise(text) for text in train_texts}
    repeated = [normalise(text) in heard for text in test_texts]
    return sum(repeated) / len(repeated) if repeated else 0.0


def speaker_key(speaker: str | None) -> str | None:
    """What stays of a name however it is typed: `Ram` and `ram.` are one voice."""
    return speaker and punctuation_insensitive(unicodedata.normalize("NFKC", speaker))


def _groups(utterances: Sequence[Utterance], splits: Sequence[str]) -> list[list[int]]:
    """The indexes of the utterances that must stay together, in a shuffled but repeatable order."""
    unit, keys = _keys(utterances, needed=len(splits) + 1)
    logger.info("Setting %s aside by %s.", " and ".join(splits), unit)
    groups = defaultdict(list)
    for index, key in enumerate(keys):
        groups[key].append(index)
    return sorted(groups.values(), key=lambda group: min(_fingerprint(utterances[index]) for index in group))


def _keys(utterances: Sequence[Utterance], needed: int) -> tuple[str, list[tuple[str, str]]]:
    """The largest unit of which there are enough, and the one that each utterance belongs to."""
    sentences = [("sentence", normalise(utterance.text)) for utterance in utterances]
    # A file of one utterance is no recording in this sense: it would let its sentence onto both sides.
    cuts = Counter(utterance.clip.path for utterance in utterances)
    recordings = [
        ("recording", str(utterance.clip.path)) if cuts[utterance.clip.path] > 1 else sentence
        for utterance, sentence in zip(utterances, sentences, strict=True)
    ]
    speakers = [speaker_key(utterance.speaker) for utterance in utterances]
    if len(set(speakers) - {None}) >= needed:
        return "speaker", [
            recording if speaker is None else ("speaker", speaker)
            for speaker, recording in zip(speakers, recordings, strict=True)
        ]
    if recordings != sentences and len(set(recordings)) >= needed:
        return "recording", recordings
    if len(set(sentences)) >= needed:
        return "sentence", sentences
    raise UserError(
        f"Cannot make {needed} splits from {len(set(sentences))} different sentences. Add more speech."
    )


def _fingerprint(utterance: Utterance) -> bytes:
    identity = (utterance.clip.path.name, utterance.clip.offset, utterance.text, utterance.speaker)
    return hashlib.sha256(ascii(identity).encode()).digest()


def _fill(seconds: dict[int, float], target: float, limit: int) -> list[int]:
    """From one to `limit` groups whose seconds come near the target."""
    taken: list[int] = []
    passed: list[int] = []
    room = target
    for number, length in seconds.items():
        if length <= room and len(taken) < limit:
            taken.append(number)
            room -= length
        else:
            passed.append(number)
    smallest = min(passed, key=seconds.__getitem__)
    if not taken or (len(taken) < limit and seconds[smallest] < 2 * room):
        taken.append(smallest)
    return taken
