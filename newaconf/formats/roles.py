"""What a tier holds and who speaks on it, as far as its name and its settings tell."""

from enum import Enum, auto

import regex

from newaconf.formats.draft import TRANSCRIPTION_TIER
from newaconf.formats.tiers import Tier

_TRANSCRIPTION = regex.compile(r"transcri\w*|tx|txt|orth|ortho\w*", regex.IGNORECASE)
_OTHER = regex.compile(
    r"(?i:transl\w*|english|eng|gloss\w*|morph\w*|lemmas?|words?|syll\w*|phones?|phone[mt]\w*|ipa|roman\w+"
    r"|notes?|comments?|remarks?|gest\w*|gaze|noises?|events?|silences?|tones?|confidence|refs?|references?"
    r"|segnum|अनुवाद|टिप्पणी|शब्द)"
    # Toolbox's and FLEx's markers. In capitals they are more likely somebody's initials.
    r"|en|ft[a-z]?|ge|gl|gls|gn|id|lit|mb|nt|pos|ps|tr|trans"
)
_WORDS = regex.compile(r"words?|wd|tokens?|शब्द", regex.IGNORECASE)
_NO_NAME = regex.compile(
    r"default|tier|text|speech|utterances?|sentences?|phrases?|unknown", regex.IGNORECASE
)
_PLACEHOLDER = regex.compile(r"(speaker|spk|sp|s|participant|वक्ता)? ?[a-z\d]?", regex.IGNORECASE)

_WORD = regex.compile(r"\p{Lu}?\p{Ll}+|[\p{L}\p{M}]+")  # Also the halves of freeTranslation.
_PART = regex.compile(r"[\p{L}\p{M}\p{N}]+")


class Role(Enum):
    TRANSCRIPTION = auto()
    OTHER = auto()
    UNKNOWN = auto()


def role_of(tier: Tier) -> Role:
    """OTHER is a translation, glosses, words, notes or the like."""
    words = _WORD.findall(tier.name.partition("@")[0])
    if tier.is_subdivision or tier.has_vocabulary or any(map(_OTHER.fullmatch, words)):
        return Role.OTHER
    if any(map(_TRANSCRIPTION.fullmatch, words)):
        return Role.TRANSCRIPTION
    # A type can only rule a tier out: people give one type to all of their tiers.
    return Role.OTHER if any(map(_OTHER.fullmatch, _WORD.findall(tier.kind))) else Role.UNKNOWN


def holds_words(tier: Tier) -> bool:
    """Whether it divides phrases into their own words, and not into glosses or morphemes."""
    for words in (_WORD.findall(tier.name.partition("@")[0]), _WORD.findall(tier.kind)):
        if any(_OTHER.fullmatch(word) and not _WORDS.fullmatch(word) for word in words):
            return False
        if any(_WORDS.fullmatch(word) or _TRANSCRIPTION.fullmatch(word) for word in words):
            return bool(tier.phrases) and not tier.has_vocabulary
    return False


def stated_speaker(tier: Tier) -> str:
    """The participant, or the speaker in the name of a draft's tier. Empty if there is neither."""
    if tier.participant and not _NO_NAME.fullmatch(tier.participant):
        return tier.participant
    draft = TRANSCRIPTION_TIER.fullmatch(tier.name)
    return (draft and draft["speaker"]) or ""


def stated_channel(tier: Tier) -> int | None:
    """The one channel that a draft's tier was heard from."""
    draft = TRANSCRIPTION_TIER.fullmatch(tier.name)
    return int(draft["channel"]) if draft and draft["channel"] else None


def speaker_in_name(tier: Tier) -> str:
    """`Ram` for `tx@Ram`, `Ram transcription` or `Ram`. Empty for `default` or `transcription`."""
    if TRANSCRIPTION_TIER.fullmatch(tier.name):
        return ""
    own = tier.root if tier.root and tier.is_subdivision and "@" not in tier.name else tier.name
    name = own.rpartition("@")[2].strip()
    parts = _PART.findall(name)
    kept = [part for part in parts if not any(p.fullmatch(part) for p in (_TRANSCRIPTION, _OTHER, _NO_NAME))]
    return name if kept == parts else " ".join(kept)


def is_placeholder(speaker: str) -> bool:
    """Whether a name such as `A` or `Speaker 2` tells people apart only within its own recording."""
    return _PLACEHOLDER.fullmatch(" ".join(_PART.findall(speaker))) is not None
