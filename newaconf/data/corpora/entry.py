"""What every layout is read into."""

import math
import re
from dataclasses import dataclass, field

from newaconf.audio.read import Clip
from newaconf.errors import UserError

SPLITS = ("train", "dev", "test")

_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("dev", "development", "val", "valid", "validation"), "dev"),
    **dict.fromkeys(("test", "testing", "eval"), "test"),
}


@dataclass(frozen=True)
class Entry:
    """An utterance as its corpus lists it, at `where` (`file:line`).

    `split` is the official one, if there is any. `embedded` is audio that the listing itself holds;
    `clip.path` is then the name to store it under. `fault` is why the listing itself makes it unusable.
    """

    where: str
    clip: Clip
    text: str
    speaker: str | None = None
    split: str | None = None
    embedded: bytes | None = field(default=None, repr=False)
    language: str | None = None
    fault: str | None = None


def parse_label(value: object) -> str | None:
    """A speaker or a language, which a listing may give as a number or leave empty."""
    return None if value in (None, "") else str(value)


def split_named_by(name: str) -> str | None:
    """The split that a name such as `nemo_val` or `train-00000-of-00004` stands for."""
    splits = {_SPLIT_WORDS[word] for word in re.findall("[a-z]+", name.lower()) if word in _SPLIT_WORDS}
    return splits.pop() if len(splits) == 1 else None


def parse_split(value: str, where: str) -> str:
    split = split_named_by(value)
    if split is None:
        raise UserError(f"{where}: {value!r} is not a split. Write train, dev or test.")
    return split


def parse_seconds(value: str, where: str) -> float:
    try:
        seconds = float(value)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < 1e9:
        raise UserError(f"{where}: {value!r} is not a time. Write it in seconds, such as 63.25.")
    return seconds


def seconds_between(start: float, end: float, where: str) -> float:
    if end <= start:
        raise UserError(f"{where}: the end, {end:g} s, is not after the start, {start:g} s. Mend the times.")
    return round(end - start, 6)
