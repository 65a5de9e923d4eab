"""The facts that a model's card is written from, as `newaconf.json` stores them.

They are shared with the model, so no field has room for a transcript, a speaker's name or a path.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, TypeAdapter, ValidationError

from newaconf import __version__
from newaconf.utils.errors import UserError, require
from newaconf.utils.files import file_sha256, read_json

logger = logging.getLogger(__name__)

CARD_FILE = "newaconf.json"
README_FILE = "README.md"
LmFile = Literal["language_model.arpa", "language_model.arpa.gz"]
LM_FILES = get_args(LmFile)

# These are the forms that the Hub's metadata takes.
LANGUAGE = r"^[a-z]{2,3}$"
LICENSE = r"^[a-z0-9][a-z0-9.+_-]{0,63}$"
HUB_ID = r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,95}/[A-Za-z0-9_.-]{1,96}$"

Split = Literal["dev", "test"]
_Head = Annotated[str, Field(pattern=r"^[a-z]{1,16}$")]
_License = Annotated[str, Field(pattern=LICENSE)]
_Rate = Annotated[float, Field(ge=0, allow_inf_nan=False)]
_UnstoredPath = Annotated[Path | None, Field(exclude=True)]


@dataclass(frozen=True)
class Score:
    """Error rates in percent, on clips that the model was not trained on. Without an LM, they are greedy."""

    split: Split
    head: _Head
    with_lm: bool
    cer: _Rate
    wer: _Rate | None = None
    clips: int | None = None
    failed_clips: int = 0

    @property
    def method(self) -> str:
        return f"{self.head}, {'with the language model' if self.with_lm else 'greedy'}"


@dataclass(frozen=True)
class BundledLm:
    """The language model that `transcribe` uses by default, with its `head` and each head's tuned `settings`.

    `file` is its name in a model folder, and `path` is where it can be read now.
    """

    file: LmFile
    sha256: str
    head: Literal["ctc", "rnnt"]
    settings: Mapping[str, Mapping[str, int | float]]
    path: _UnstoredPath = None

    @property
    def is_intact(self) -> bool:
        return self.path is not None and self.path.is_file() and file_sha256(self.path) == self.sha256

    def checked_path(self) -> Path:
        assert self.path is not None
        require(
            self.is_intact,
            f"{self.path} is not the language model that was bundled with the model. Copy it again, "
            "give it to `newaconf bundle` as --lm, or do without it by --no-lm.",
        )
        return self.path


@dataclass(frozen=True)
class Card:
    """What is known about a model. Whatever nobody has said, such as its language, stays empty.

    Attributes:
        version: The release of newaconf that made the model.
        based_on: The Hub ids of the models that it comes from, nearest first, with their licences if known.
        weights: The fingerprint of the model for which `scores` and `lm` hold.
        readme: The README.md of the folder that it was loaded from, which may have a user's notes.
    """

    version: Annotated[str, Field(pattern=r"^[0-9][0-9a-z.+]{0,31}$")] = __version__
    languages: Sequence[Annotated[str, Field(pattern=LANGUAGE)]] = field(default_factory=list)
    license: _License | None = None
    based_on: Mapping[Annotated[str, Field(pattern=HUB_ID)], _License | None] = field(default_factory=dict)
    weights: str | None = None
    scores: Sequence[Score] = field(default_factory=list)
    lm: BundledLm | None = None
    readme: _UnstoredPath = None

    def after_training(self) -> "Card":
        """The card of a model that was trained from this one, perhaps for another language."""
        return Card(based_on=self.based_on)

    def for_weights(self, fingerprint: Callable[[], str]) -> "Card":
        """This card if the weights are still those that it describes, or else what is left true of it."""
        if self.weights is None or self.weights == fingerprint():
            return self
        if self.lm:
            logger.warning(
                "The weights have changed since %s was bundled with them, so it is left out. "
                "Run `newaconf tune` and `newaconf bundle` again.",
                self.lm.path,
            )
        return self.after_training()

    def with_lm(self, lm: BundledLm | None) -> Self:
        """The card with another language model, or none. The scores of the earlier one go with it."""
        is_same = lm and self.lm and replace(lm, path=None) == replace(self.lm, path=None)
        return replace(self, lm=lm, scores=[each for each in self.scores if is_same or not each.with_lm])

    def as_dict(self) -> dict[str, Any]:
        return _adapter().dump_python(self, mode="json")


def read_card(folder: Path) -> Card:
    """The card of a model folder. One that an earlier release or another tool wrote has an empty one."""
    path, folder = folder / CARD_FILE, folder.absolute()
    if not path.is_file():
        return Card()
    advice = "Copy it again, or delete it to do without the model's language model and scores."
    try:
        card = _adapter().validate_python(read_json(path))
    except UserError as error:
        raise UserError(f"{error} {advice}") from None
    except ValidationError as error:
        key = ".".join(map(str, error.errors()[0]["loc"]))
        raise UserError(f"{path} is damaged at {key!r}. {advice}") from None
    lm = card.lm and replace(card.lm, path=folder / card.lm.file)
    return replace(card, lm=lm, readme=folder / README_FILE)


@cache
def _adapter() -> TypeAdapter[Card]:
    return TypeAdapter(Card)
