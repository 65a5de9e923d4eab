"""The weights that `tune` chose, kept beside the language model for each model and head."""

from pathlib import Path
from typing import Any

from newaconf import settings
from newaconf.decode.search_settings import SearchSettings
from newaconf.files import file_sha256, read_json, to_json, write_atomically
from newaconf.model.config import Head
from newaconf.model.network import Model

_TUNED = ("beam", "lm_weight", "word_bonus", "unseen_cost")


def tuning_path(lm: Path) -> Path:
    return lm.with_name(f"{lm.name}.tuned.json")


def store_settings(lm: Path, model: Model, head: Head, chosen: SearchSettings) -> None:
    values = {name: getattr(chosen, name) for name in _TUNED}
    write_atomically(tuning_path(lm), to_json(_stored(lm) | {_key(lm, model, head): values}))


def recall_settings(lm: Path, model: Model, head: Head) -> SearchSettings | None:
    """None unless this very language model was tuned for these very weights."""
    stored = _stored(lm)
    values = stored and stored.get(_key(lm, model, head))
    return settings.build(SearchSettings, values, tuning_path(lm)) if values else None


def _stored(lm: Path) -> dict[str, Any]:
    return read_json(tuning_path(lm)) if tuning_path(lm).is_file() else {}


def _key(lm: Path, model: Model, head: Head) -> str:
    return f"{head} head, weights {model.fingerprint()[:16]}, language model {file_sha256(lm)[:16]}"
