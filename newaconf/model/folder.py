"""Loading and saving a model folder, and the table of the families that one may hold."""

import logging
from pathlib import Path
from typing import Any

from newaconf.card import Card, read_card
from newaconf.model.base import CONFIG_FILE, TRAINED_ON_FILE, AcousticModel
from newaconf.model.conformer_model import ConformerModel
from newaconf.model.hub_ctc import HubCtc
from newaconf.model.migration import FORMAT_VERSION
from newaconf.model.w2v_bert import W2vBert
from newaconf.model.whisper import Whisper
from newaconf.utils.errors import UserError
from newaconf.utils.files import StrPath, read_json

logger = logging.getLogger(__name__)

# To add a family, subclass `CtcModel` and list it here. The first that recognises a folder loads it.
FAMILIES: list[type[AcousticModel]] = [
    ConformerModel,
    W2vBert,
    Whisper,
    HubCtc,
]

_MAX_TRAINED_ON_BYTES = 512 << 20  # A clip takes up to about 50 bytes, so this holds ten million.


def load_model(folder: StrPath, language: str | None = None) -> AcousticModel:
    """Load the model in a folder, whatever its family. `language` matters only to one that knows several."""
    folder = Path(folder)
    family = family_of(folder)
    if family is None:
        raise UserError(f"{folder} has no {CONFIG_FILE} of a known model. Copy the whole model folder.")
    model = family.load(folder, language)
    if (folder / TRAINED_ON_FILE).is_file():
        model.trained_on = _read_trained_on(folder / TRAINED_ON_FILE)
    model.card = _read_card(folder, model)
    return model


def save_model(model: AcousticModel, folder: StrPath, *, overwrite: bool = False) -> None:
    """Write a model folder. Another model there is replaced only with `overwrite`.

    A model that would not load again, such as one whose head has been swapped, is refused.
    """
    model.save(folder, overwrite=overwrite)


def family_of(folder: StrPath) -> type[AcousticModel] | None:
    """The family of the model in a folder, or None if the folder holds no model of a known kind."""
    path = Path(folder, CONFIG_FILE)
    if not path.is_file():
        return None
    config = read_json(path)
    for family in FAMILIES:
        if family.recognises(config):
            return family
    if "format_version" in config:
        raise UserError(f"{path} names a 'family' that this release does not have. Upgrade newaconf.")
    return None


def holds_in_earlier_format(folder: StrPath, model: AcousticModel) -> bool:
    """Whether an earlier release wrote this same model in `folder`, so that only the files' bytes differ."""
    if not (isinstance(model, ConformerModel) and family_of(folder) is ConformerModel):
        return False
    if read_json(Path(folder, CONFIG_FILE))["format_version"] == FORMAT_VERSION:
        return False
    stored = ConformerModel.load(folder)
    same_tokenizer = stored.tokenizer.serialised == model.tokenizer.serialised
    return same_tokenizer and stored.fingerprint() == model.fingerprint()


def _read_card(folder: Path, model: AcousticModel) -> Card:
    card = read_card(folder)
    if card.lm and not (folder / card.lm.file).is_file():
        logger.warning("%s has lost its language model, %s, so it decodes greedily.", folder, card.lm.file)
        return card.with_lm(None)
    # Hashing the weights takes a while, so scores alone are checked only when they are written again.
    return card.for_weights(model.fingerprint) if card.lm else card


def _read_trained_on(path: Path) -> dict[str, Any]:
    advice = (
        "It lists the clips that the model was trained on. Copy it again, or delete it and take care "
        "not to score the model on those clips."
    )
    try:
        recordings = read_json(path, _MAX_TRAINED_ON_BYTES)
    except UserError as error:
        raise UserError(f"{error} {advice}") from None
    for clips in recordings.values():
        if not (isinstance(clips, list) and all(map(_is_clip_entry, clips))):
            raise UserError(f"{path} is damaged. {advice}")
    return recordings


def _is_clip_entry(entry: object) -> bool:
    """Whether `entry` is an offset, a duration and a channel. The last two may be null."""
    match entry:
        case [int() | float(), int() | float() | None, int() | None]:
            return True
    return False
